// Attention for heads up to 64 wide, whose scores never leave the registers. A block is one group.
// It keeps 64 queries and streams the keys past them; or, for their gradients, 64 keys. So backward
// works the scores out twice, but needs no atomics, and every run gives the same bits.
#include "hopper.cuh"
#include "random.cuh"

using Square = GroupSums<1>;
constexpr int STAGES = 2;
constexpr float LOG2_E = 1.4426950409f;

using KeyBits = unsigned long long;
constexpr KeyBits ALL_KEYS = ~0ull;

struct Problem {
  TensorMap q, k, v;
  const i64* dropout_key;
  // A mask that is the same for all heads and queries, as padding is.
  const bool* key_mask;
  i64 mask_batch_stride, mask_key_stride;
  // `group` query heads share each head of keys and values.
  int heads, shared_heads, group, queries, keys, width;
  // Query i sees the keys up to i + lookahead.
  int lookahead, dropout_threshold;
  float scale, dropout_scale;

  __device__ int last_key(int query) const { return min(query + lookahead, keys - 1); }
  __device__ int first_query(int key) const { return key < keys ? max(key - lookahead, 0) : 1 << 30; }
  __device__ i64 head_index(Corner at) const { return i64(at.batch) * heads + at.head; }

  // A bit for each key of a box that the mask allows. All lanes of a warp must ask together.
  template <bool MASKED>
  __device__ KeyBits allowed(int batch, int first_key) const {
    if constexpr (!MASKED) return ALL_KEYS;
    const auto ballot = [&](int start) -> KeyBits {
      const int key = min(start + int(threadIdx.x % WARP), keys - 1);
      return __ballot_sync(ALL_LANES, key_mask[batch * mask_batch_stride + key * mask_key_stride]);
    };
    return ballot(first_key) | ballot(first_key + WARP) << WARP;
  }
};

// What the keys' gradients need to know of each query in a box: log2 of its softmax's denominator,
// and the mean of its weights' gradients.
struct alignas(16) QueryStats {
  float log_totals[BOX], mean_grads[BOX];
};

struct Shared {
  Box own[2];
  Box streamed[STAGES][2];
  QueryStats stats[STAGES];
  Barrier own_loaded, filled[STAGES];

  __device__ static Shared& ready() {
    Shared& shared = shared_memory_as<Shared>();
    if (threadIdx.x < STAGES) shared.filled[threadIdx.x].init(1);
    if (threadIdx.x == 0) shared.own_loaded.init(1);
    __syncthreads();
    return shared;
  }

  // Starts loading the keys and values of one `step` of a block of queries, if it has that many.
  __device__ void stream_keys(const Problem& problem, Corner queries, int step, int steps) {
    if (!leads_group() || step >= steps) return;
    const Corner at{step * BOX, 0, queries.head / problem.group, queries.batch};
    Barrier& barrier = filled[step % STAGES];
    barrier.announce(2 * sizeof(Box));
    streamed[step % STAGES][0].load(problem.k, at, barrier);
    streamed[step % STAGES][1].load(problem.v, at, barrier);
  }
};

__device__ inline int boxes_in(int length) { return (length + BOX - 1) / BOX; }

// A head's blocks are neighbours, so that they share the cache.
__device__ inline Corner corner_of(int block, int length, int heads) {
  const int boxes = boxes_in(length);
  return {block % boxes * BOX, 0, block / boxes % heads, block / boxes / heads};
}

__device__ inline float quick_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// `a @ b.T`.
__device__ inline void start_product(Square& result, const Box& a, const Box& b) {
  begin_products();
  result.multiply<true>(a, &b, false);
  commit_products();
}

// Over the four lanes that share a row.
template <typename Combine>
__device__ inline float along_row(float value, Combine combine) {
  value = combine(value, __shfl_xor_sync(ALL_LANES, value, 1));
  return combine(value, __shfl_xor_sync(ALL_LANES, value, 2));
}

// Where the scores of 64 queries and 64 keys lie. Their rows are the keys if BY_KEY.
template <bool BY_KEY>
struct Scores {
  const Problem& problem;
  Corner queries;
  int first_key;
  KeyBits allowed;

  __device__ void hide(Square& scores) const {
    if (allowed != ALL_KEYS) {
      const KeyBits own = allowed >> (BY_KEY ? Square::row(0) : column_of(0));
#pragma unroll
      for (int i = 0; i < Square::SIZE; ++i) {
        const int distance = BY_KEY ? Square::row(Square::half(i)) - Square::row(0)
                                    : Square::column(i) - column_of(0);
        if (!(own >> distance & 1)) scores[i] = -infinity();
      }
    }
    if (first_key + BOX - 1 <= problem.last_key(queries.row)) return;
#pragma unroll
    for (int i = 0; i < Square::SIZE; ++i) {
      // Against the column's distance from the thread's first, which is a constant.
      const int row = Square::row(Square::half(i)), distance = Square::column(i) - column_of(0);
      const bool hidden =
          BY_KEY ? distance < problem.first_query(first_key + row) - queries.row - column_of(0)
                 : distance > problem.last_key(queries.row + row) - first_key - column_of(0);
      if (hidden) scores[i] = -infinity();
    }
  }

  // By the same mask as the unfused op's. There are fewer than 2^32 weights.
  __device__ float dropout(int i) const {
    const u32 row = Square::row(Square::half(i)), column = Square::column(i);
    const u32 first_query = problem.head_index(queries) * problem.queries + queries.row;
    const u32 query = first_query + (BY_KEY ? column : row);
    const u32 key = first_key + (BY_KEY ? row : column);
    const u32 index = query * problem.keys + key;
    const bool kept = Key(problem.dropout_key).keeps(index, problem.dropout_threshold);
    return kept ? problem.dropout_scale : 0;
  }
};

// Stores `scale * sums` by way of `box`, and adds its rows to this head's part of `totals`.
__device__ inline void store_gradient(const Problem& problem, Square& sums, float scale, Box& box,
                                      const TensorMap& map, Corner at, float* totals) {
#pragma unroll
  for (float& value : sums.values) value *= scale;
  sums.write_to(&box);
  show_to_copy_engine();
  __syncthreads();
  if (leads_group()) box.store(map, at);
  if (totals != nullptr) box.add_columns_to(totals + at.head * problem.width, problem.width);
}

template <bool DROPS, bool MASKED = false>
__global__ void __launch_bounds__(GROUP, 4)
    attention(const __grid_constant__ Problem problem, const __grid_constant__ TensorMap out,
              float* log_totals) {
  Shared& shared = Shared::ready();
  // The last queries see the most keys, so they start first.
  const Corner at = corner_of(gridDim.x - 1 - blockIdx.x, problem.queries, problem.heads);
  const int steps = problem.last_key(at.row + BOX - 1) / BOX + 1;
  if (leads_group()) {
    shared.own_loaded.announce(sizeof(Box));
    shared.own[0].load(problem.q, at, shared.own_loaded);
  }
  for (int step = 0; step < STAGES; ++step) shared.stream_keys(problem, at, step, steps);
  shared.own_loaded.wait(0);

  const float scale = problem.scale * LOG2_E;
  // A finite start keeps NaN away while a query has yet to see a key.
  const float start = MASKED ? LOWEST : -infinity();
  float peaks[2] = {start, start}, totals[2] = {};
  Square mixed = {};
  for (int step = 0; step < steps; ++step) {
    const auto& [keys, values] = shared.streamed[step % STAGES];
    const Scores<false> place{problem, at, step * BOX,
                              problem.allowed<MASKED>(at.batch, step * BOX)};
    shared.filled[step % STAGES].wait(step / STAGES);
    Square weights;
    start_product(weights, shared.own[0], keys);
    finish_products(weights);
    place.hide(weights);

    float highest[2] = {-infinity(), -infinity()}, fades[2];
#pragma unroll
    for (int i = 0; i < Square::SIZE; ++i) {
      highest[Square::half(i)] = fmaxf(highest[Square::half(i)], weights[i]);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float peak = fmaxf(peaks[half], along_row(highest[half], Max()) * scale);
      fades[half] = quick_exp2(peaks[half] - peak);
      peaks[half] = peak;
      totals[half] *= fades[half];
    }
#pragma unroll
    for (int i = 0; i < Square::SIZE; ++i) {
      const int half = Square::half(i);
      weights[i] = quick_exp2(weights[i] * scale - peaks[half]);
      totals[half] += weights[i];
      if (DROPS) weights[i] *= place.dropout(i);
      mixed[i] *= fades[half];
    }
    mixed.add_product(weights, values);
    finish_products(mixed);
    __syncthreads();
    shared.stream_keys(problem, at, step + STAGES, steps);
  }

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float total = along_row(totals[half], Sum());
    const int query = at.row + Square::row(half);
    // A query that sees no key gives zeros, and infinity gives it weights of zero in backward.
    const bool is_blind = MASKED && total == 0;
    if (query < problem.queries && column_of(0) == 0) {
      const i64 index = problem.head_index(at) * problem.queries + query;
      log_totals[index] = is_blind ? infinity() : peaks[half] + log2f(total);
    }
    totals[half] = is_blind ? 0 : 1 / total;
  }
#pragma unroll
  for (int i = 0; i < Square::SIZE; ++i) mixed[i] *= totals[Square::half(i)];
  mixed.write_to(shared.own);
  show_to_copy_engine();
  __syncthreads();
  if (!leads_group()) return;
  shared.own[0].store(out, at);
  finish_stores();
}

// Also fills `all_stats`, by batch, head and box of queries.
template <bool DROPS, bool MASKED = false>
__global__ void __launch_bounds__(GROUP, DROPS ? 3 : 4)
    query_gradients(const __grid_constant__ Problem problem, const __grid_constant__ TensorMap grad,
                    const __grid_constant__ TensorMap out, const __grid_constant__ TensorMap dq,
                    const float* log_totals, QueryStats* all_stats, float* dq_totals) {
  Shared& shared = Shared::ready();
  const Corner at = corner_of(gridDim.x - 1 - blockIdx.x, problem.queries, problem.heads);
  const int steps = problem.last_key(at.row + BOX - 1) / BOX + 1;
  auto& [queries, grads] = shared.own;
  // The outputs are needed only at first, so they borrow the second stage.
  Box& outputs = shared.streamed[1][0];
  if (leads_group()) {
    shared.own_loaded.announce(3 * sizeof(Box));
    queries.load(problem.q, at, shared.own_loaded);
    grads.load(grad, at, shared.own_loaded);
    outputs.load(out, at, shared.own_loaded);
  }
  shared.stream_keys(problem, at, 0, steps);

  float own_log_totals[2], mean_grads[2] = {};
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int query = at.row + Square::row(half);
    const i64 index = problem.head_index(at) * problem.queries + query;
    // Infinity gives a query past the end weights of zero.
    own_log_totals[half] = query < problem.queries ? log_totals[index] : infinity();
  }
  shared.own_loaded.wait(0);
#pragma unroll
  for (int part = 0; part < 4; ++part) {
    const Tile a = grads.read(part), b = outputs.read(part);
#pragma unroll
    for (int i = 0; i < 8; ++i) mean_grads[Square::half(i)] += a[i] * b[i];
  }
  QueryStats& stats = all_stats[gridDim.x - 1 - blockIdx.x];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    mean_grads[half] = along_row(mean_grads[half], Sum());
    if (column_of(0) != 0) continue;
    stats.log_totals[Square::row(half)] = own_log_totals[half];
    stats.mean_grads[Square::row(half)] = mean_grads[half];
  }
  __syncthreads();
  shared.stream_keys(problem, at, 1, steps);

  const float scale = problem.scale * LOG2_E;
  Square result = {};
  for (int step = 0; step < steps; ++step) {
    const auto& [keys, values] = shared.streamed[step % STAGES];
    const Scores<false> place{problem, at, step * BOX,
                              problem.allowed<MASKED>(at.batch, step * BOX)};
    shared.filled[step % STAGES].wait(step / STAGES);
    Square weights, score_grads;
    start_product(weights, queries, keys);
    start_product(score_grads, grads, values);
    finish_products<1>(weights);
    place.hide(weights);
#pragma unroll
    for (int i = 0; i < Square::SIZE; ++i) {
      weights[i] = quick_exp2(weights[i] * scale - own_log_totals[Square::half(i)]);
    }
    finish_products(weights, score_grads);
#pragma unroll
    for (int i = 0; i < Square::SIZE; ++i) {
      const float factor = DROPS ? place.dropout(i) : 1;
      score_grads[i] = weights[i] * (score_grads[i] * factor - mean_grads[Square::half(i)]);
    }
    result.add_product(score_grads, keys);
    finish_products(result);
    __syncthreads();
    shared.stream_keys(problem, at, step + STAGES, steps);
  }
  store_gradient(problem, result, problem.scale, queries, dq, at, dq_totals);
  if (leads_group()) finish_stores();
}

// It streams the queries of every head that shares its keys.
template <bool DROPS, bool MASKED = false>
__global__ void __launch_bounds__(GROUP, DROPS ? 2 : 3)
    key_gradients(const __grid_constant__ Problem problem, const __grid_constant__ TensorMap grad,
                  const __grid_constant__ TensorMap dk, const __grid_constant__ TensorMap dv,
                  const QueryStats* all_stats, float* dk_totals, float* dv_totals) {
  Shared& shared = Shared::ready();
  const Corner at = corner_of(blockIdx.x, problem.keys, problem.shared_heads);
  const int query_boxes = boxes_in(problem.queries), first = problem.first_query(at.row) / BOX;
  const int steps_per_head = query_boxes - first, steps = steps_per_head * problem.group;
  const auto queries_of = [&](int step) {
    const int head = problem.group == 1 ? 0 : step / steps_per_head;
    const int box = first + step - head * steps_per_head;
    return Corner{box * BOX, 0, at.head * problem.group + head, at.batch};
  };
  const auto stream_queries = [&](int step) {
    if (!leads_group() || step >= steps) return;
    const Corner from = queries_of(step);
    Barrier& barrier = shared.filled[step % STAGES];
    auto& stats = shared.stats[step % STAGES];
    barrier.announce(2 * sizeof(Box) + sizeof(stats));
    shared.streamed[step % STAGES][0].load(problem.q, from, barrier);
    shared.streamed[step % STAGES][1].load(grad, from, barrier);
    load_struct(stats, all_stats[problem.head_index(from) * query_boxes + from.row / BOX], barrier);
  };
  auto& [keys, values] = shared.own;
  if (leads_group()) {
    shared.own_loaded.announce(2 * sizeof(Box));
    keys.load(problem.k, at, shared.own_loaded);
    values.load(problem.v, at, shared.own_loaded);
  }
  for (int step = 0; step < STAGES; ++step) stream_queries(step);
  shared.own_loaded.wait(0);

  const float scale = problem.scale * LOG2_E;
  const KeyBits allowed = problem.allowed<MASKED>(at.batch, at.row);
  Square key_grads = {}, value_grads = {};
  for (int step = 0; step < steps; ++step) {
    const auto& [queries, grads] = shared.streamed[step % STAGES];
    const QueryStats& stats = shared.stats[step % STAGES];
    const Scores<true> place{problem, queries_of(step), at.row, allowed};
    shared.filled[step % STAGES].wait(step / STAGES);
    Square weights, score_grads;
    start_product(weights, keys, queries);
    start_product(score_grads, values, grads);
    finish_products(weights, score_grads);
    place.hide(weights);
#pragma unroll
    for (int i = 0; i < Square::SIZE; ++i) {
      const int query = Square::column(i);
      const float weight = quick_exp2(weights[i] * scale - stats.log_totals[query]);
      const float factor = DROPS ? place.dropout(i) : 1;
      weights[i] = weight * factor;
      score_grads[i] = weight * (score_grads[i] * factor - stats.mean_grads[query]);
    }
    value_grads.add_product(weights, grads);
    key_grads.add_product(score_grads, queries);
    finish_products(value_grads, key_grads);
    __syncthreads();
    stream_queries(step + STAGES);
  }
  store_gradient(problem, key_grads, problem.scale, keys, dk, at, dk_totals);
  store_gradient(problem, value_grads, 1, values, dv, at, dv_totals);
  if (leads_group()) finish_stores();
}
