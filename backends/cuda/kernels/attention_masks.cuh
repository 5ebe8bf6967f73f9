// The masks of flash_attention.cu: which scores are hidden, and which whole 64 x 64 tiles of them
// need not be computed.
//
// Masking has two levels. `Strip::boxes` gives the range of tiles that a block must visit. Within a
// tile, `Strip::visible` gives each thread a 32-bit mask, with a bit for each score that it holds.
// It builds that from ranges and warp votes, without a test for each score. Only DENSE masks and
// biases are read from memory score by score.
#pragma once
#if __CUDA_ARCH__ == 900
#include "hopper.cuh"
#else
#include "ampere.cuh"
#endif
#include "random.cuh"

// A warpgroup's 64 x 64 accumulator. A thread holds 32 of its values.
using Tile = WarpgroupAccumulator<1>;

// The masks that a kernel is compiled for. Each level also supports those before it.
enum Masking {
  CAUSAL,  // or none
  SPARSE,  // a window, lengths, documents, and an `allow` that varies only by batch and key
  DENSE,   // any `allow`, and a bias
};

// A range that includes both its ends. `&` intersects two.
struct Span {
  int first, last;

  __device__ Span operator&(Span other) const {
    return {max(first, other.first), min(last, other.last)};
  }
};

// An optional array that broadcasts to [batch, heads, queries, keys], by strides of zero.
template <typename T>
struct PerScore {
  T* start;
  i64 strides[4];

  __device__ explicit operator bool() const { return start != nullptr; }
  __device__ T* at(int batch, int head, int query, int key) const {
    return start + batch * strides[0] + head * strides[1] + query * strides[2] + key * strides[3];
  }
};

__device__ inline int boxes_in(int length) { return (length + BOX - 1) / BOX; }

// The three kernels' common argument, as flash_attention.py packs it. Any pointer may be null.
struct Problem {
  TensorMap q, k, v;
  PerScore<const u8> allow;
  PerScore<const float> bias;
  PerScore<float> bias_grad;
  const i64* dropout_key;
  const int* key_lengths;
  // Each token's document, as [batch, keys], and what the kernel `document_spans` found in them.
  const i64* documents;
  const Span* document_spans;
  // Grouped-query attention: `group` query heads share each of the `shared_heads` of k and v.
  int heads, shared_heads, group, queries, keys, width;
  // Query i sees the keys from i - lookbehind to i + lookahead.
  int lookbehind, lookahead, dropout_threshold;
  // How many heads `own_corner` interleaves at the end of the queries' grid, and of the keys'.
  int query_tail, key_tail;
  float scale, dropout_scale;

  __device__ i64 head_index(Corner at) const { return i64(at.batch) * heads + at.head; }
  __device__ i64 box_index(Corner at) const {
    return head_index(at) * boxes_in(queries) + at.row / BOX;
  }
};

// A block's 64 rows of scores, from row `top` on. Rows are queries and columns are keys; or if
// BY_KEY, the other way round. A tile of the strip is named by its first column, `left`.
template <int MASKING, bool BY_KEY>
struct Strip {
  const Problem& problem;
  int batch, top;
  // The number of keys that are not padding.
  int length = MASKING > CAUSAL && problem.key_lengths ? problem.key_lengths[batch] : problem.keys;

  // The tiles that may have a visible score: the index of the first, and how many there are.
  __device__ int2 boxes() const {
    Span seen = {seen_by(top).first, seen_by(top + BOX - 1).last};
    seen = seen & Span{0, (BY_KEY ? problem.queries : length) - 1};
    if (MASKING > CAUSAL && problem.documents) seen = seen & of_own_documents();
    if (MASKING > CAUSAL && (seen.last < seen.first || (BY_KEY && top >= length))) return {0, 0};
    return {seen.first / BOX, seen.last / BOX - seen.first / BOX + 1};
  }

  // The mask that `apply` takes, with a bit set for each of this thread's scores that is visible.
  // It uses warp votes, so a whole warp must call it together.
  __device__ u32 visible(int left) const {
    const bool has_documents = MASKING > CAUSAL && problem.documents;
    const bool has_key_mask = MASKING == SPARSE && problem.allow;
    const bool is_whole = seen_by(top + BOX - 1).first <= left &&
                          left + BOX - 1 <= seen_by(top).last && (!BY_KEY || top + BOX <= length);
    // ALL_LANES serves here as a mask of 32 ones: nothing in this tile is hidden.
    if (is_whole && !has_documents && !has_key_mask) return ALL_LANES;

    // A bit for each column, in each of the thread's two rows.
    u64 rows[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = top + Tile::row(half);
      const Span seen = seen_by(row);
      rows[half] = bits_from(seen.first - left) & ~bits_from(seen.last + 1 - left);
      if (BY_KEY && (row >= length || (has_key_mask && !allows(row)))) rows[half] = 0;
    }
    if (!BY_KEY && has_key_mask) {
      const u64 allowed = ballots(allows(left + lane()), allows(left + WARP + lane()));
      for (u64& bits : rows) bits &= allowed;
    }
    if (has_documents) keep_own_documents(rows, left);
    // The thread holds two columns of every eight. Those 16 bits of each row are interleaved into
    // one word, in the order that `apply` reads them.
    constexpr u64 PAIRS = 0x0303030303030303;
    const u64 own = (rows[0] >> column_of(0) & PAIRS) | (rows[1] >> column_of(0) & PAIRS) << 2;
    return u32(own) | u32(own >> 32) << 4;
  }

  // Sets hidden scores to minus infinity. With DENSE masks it also scales them and adds the bias.
  __device__ void apply(Tile& scores, u32 visible, int head, int left) const {
    if constexpr (MASKING == DENSE) {
#pragma unroll
      for (float& score : scores.values) score *= problem.scale;
      each_of(problem.bias, head, left,
              [&](int i, const float* bias) { scores[i] += *bias; });
      each_of(problem.allow, head, left, [&](int i, const u8* allow) {
        if (!*allow) scores[i] = -infinity();
      });
    }
    if (visible == ALL_LANES) return;
#pragma unroll
    for (int i = 0; i < Tile::SIZE; ++i) {
      if (!(visible >> (i / 4 % 4 * 8 + i / 16 * 4 + i % 4) & 1)) scores[i] = -infinity();
    }
  }

  // Calls `visit(i, address)` for each of this thread's scores, if there is an `array`. Scores past
  // the edges have no weight, so they are given the nearest address inside it.
  template <typename T, typename Visit>
  __device__ void each_of(const PerScore<T>& array, int head, int left, Visit visit) const {
    if (!array) return;
#pragma unroll
    for (int i = 0; i < Tile::SIZE; ++i) {
      const int2 at = query_and_key(i, left);
      visit(i, array.at(batch, head, min(at.x, problem.queries - 1), min(at.y, problem.keys - 1)));
    }
  }

  // Dropout's factor for weight i, from the same hash as the unfused op's mask. The index has 32
  // bits, so flash_attention.py does not send a larger problem here.
  __device__ float dropout(int i, int head, int left) const {
    const int2 at = query_and_key(i, left);
    const u32 query = (u32(batch) * problem.heads + head) * problem.queries + at.x;
    const u32 index = query * problem.keys + at.y;
    const bool is_kept = Key(problem.dropout_key).keeps(index, problem.dropout_threshold);
    return is_kept ? problem.dropout_scale : 0;
  }

  __device__ static int lane() { return threadIdx.x % WARP; }
  __device__ static u64 bits_from(int first) { return first >= BOX ? 0 : ~0ull << max(first, 0); }

  // A bit for each of 64 columns, from each lane's votes on columns `lane` and `32 + lane`.
  __device__ static u64 ballots(bool low, bool high) {
    return __ballot_sync(ALL_LANES, low) | u64(__ballot_sync(ALL_LANES, high)) << WARP;
  }

  __device__ int2 query_and_key(int i, int left) const {
    const int row = top + Tile::row(Tile::half(i)), column = left + Tile::column(i);
    return BY_KEY ? int2{column, row} : int2{row, column};
  }

  // The columns of a row that the causal mask and the window leave visible.
  __device__ Span seen_by(int row) const {
    const bool has_window = MASKING > CAUSAL;
    if (BY_KEY) return {row - problem.lookahead, has_window ? row + problem.lookbehind : 1 << 30};
    return {has_window ? row - problem.lookbehind : 0, min(row + problem.lookahead, length - 1)};
  }

  __device__ bool allows(int key) const {
    return *problem.allow.at(batch, 0, 0, min(key, problem.keys - 1));
  }

  // The position of a query or a key in its sequence. With fewer queries than keys, the queries are
  // the last tokens.
  __device__ int token(int index, bool is_key) const {
    return min(is_key ? index : index + problem.keys - problem.queries, problem.keys - 1);
  }

  __device__ i64 document(int index, bool is_key) const {
    return problem.documents[i64(batch) * problem.keys + token(index, is_key)];
  }

  // The range of columns that holds every token of these rows' documents.
  __device__ Span of_own_documents() const {
    const Span* spans = problem.document_spans + batch * boxes_in(problem.keys);
    const Span a = spans[token(top, BY_KEY) / BOX], b = spans[token(top + BOX - 1, BY_KEY) / BOX];
    const int first_token = token(0, !BY_KEY);
    return {min(a.first, b.first) - first_token, max(a.last, b.last) - first_token};
  }

  // Clears the bits of the columns that belong to another document than their row. The warp votes
  // once for each distinct document among its rows, and there is usually only one.
  __device__ void keep_own_documents(u64 (&rows)[2], int left) const {
    const i64 low = document(left + lane(), !BY_KEY),
              high = document(left + WARP + lane(), !BY_KEY);
    const i64 own[2] = {document(top + Tile::row(0), BY_KEY), document(top + Tile::row(1), BY_KEY)};
    bool is_done[2] = {};
    for (u32 waiting = ALL_LANES; waiting;
         waiting = __ballot_sync(ALL_LANES, !(is_done[0] && is_done[1]))) {
      const i64 number = __shfl_sync(ALL_LANES, is_done[0] ? own[1] : own[0], __ffs(waiting) - 1);
      const u64 same = ballots(low == number, high == number);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (own[half] != number) continue;
        rows[half] &= same;
        is_done[half] = true;
      }
    }
  }
};
