// Flash attention, forward and backward, for 16-bit heads up to BOXES * 64 wide. See Dao,
// "FlashAttention-2: Faster Attention with Better Parallelism and Work Partitioning", 2023.
//
// The scores never reach memory. A block is one warpgroup. It keeps 64 queries of one head in
// shared memory and streams the keys and values past them, 64 at a time, skipping the tiles that a
// causal mask, a window, padding or documents hide. Each 64 x 64 tile of scores stays in registers.
// A warp holds 16 of its rows, and a thread 16 scores in each of two rows (boxes.cuh).
//
//                  keys
//             +---+---+---+      `attention` and `query_gradients` give each block
//             | x |   |   |      a row of tiles, and `key_gradients` a column.
//             +---+---+---+
//     queries | x | x |   |      x marks the tiles that a causal mask leaves.
//             +---+---+---+
//             | x | x | x |
//             +---+---+---+
//
// Forward uses an online softmax. Each query keeps its highest score so far (`row_maxes`), its sum
// of exponentials (`row_sums`) and its weighted sum of values (`output`), and both sums are
// rescaled when the maximum rises. It saves each query's log-sum-exp L in `lse`, from which
// backward recomputes the weights P. Leaving out masks and dropout:
//
//     P  = exp(scale * Q @ K.T - L)        O  = P @ V              D  = rowsum(dO * O)
//     dS = P * (dO @ V.T - D)              dV = P.T @ dO
//     dQ = scale * dS @ K                  dK = scale * dS.T @ Q
//
// Backward is two kernels, one for dQ and one for dK and dV. Both recompute P, but then each result
// has one writer and needs no atomics, so every run gives the same bits. Only the optional
// gradients of biases are summed atomically. The code works in base 2, as the hardware does.
// short_attention.cu has a backward of one kernel, for short sequences.
#include "attention_tiles.cuh"

// How many blocks should fit on one multiprocessor, which sets the limit on each thread's
// registers. `most` is the number for Hopper with heads up to 64 wide.
constexpr int blocks_for(int boxes, int most) {
  return boxes > 1 || __CUDA_ARCH__ < 800 ? 2 : __CUDA_ARCH__ == 900 || most < 3 ? most : most - 1;
}

// Chooses this block's batch, head and 64 rows. Under a causal mask, the first keys and the last
// queries have the most work, so their blocks start first. The blocks of one head are consecutive,
// so that they share the L2 cache. Only the last `tail` heads are interleaved, or the longest block
// of the last head would be left running alone.
__device__ inline Corner own_corner(bool of_queries, int length, int heads, int tail) {
  const int boxes = boxes_in(length), all_heads = gridDim.x / boxes;
  const int in_tail = blockIdx.x - (all_heads - tail) * boxes;
  int head = in_tail < 0 ? blockIdx.x / boxes : all_heads - tail + in_tail % tail;
  int box = in_tail < 0 ? blockIdx.x % boxes : in_tail / tail;
  // Queries take the heads in reverse, so `key_gradients` begins with those that are still cached.
  if (of_queries) head = all_heads - 1 - head, box = boxes - 1 - box;
  return {box * BOX, 0, head % heads, head / heads};
}

// A block's 64 queries, and the range of tiles of keys and values that it must visit.
template <int BOXES, int MASKING>
struct QueryBlock {
  const Problem& problem;
  Stages<BOXES, QueryStats<MASKING>>& shared =
      shared_memory_as<Stages<BOXES, QueryStats<MASKING>>>();
  Corner at = own_corner(true, problem.queries, problem.heads, problem.query_tail);
  Strip<MASKING, false> strip = {problem, at.batch, at.row};
  int2 boxes = strip.boxes();

  __device__ int steps() const { return boxes.y; }
  __device__ int left(int step) const { return (boxes.x + step) * BOX; }

  __device__ void stream(int step) {
    shared.stream(step, steps(), problem.k, problem.v,
                  {left(step), 0, at.head / problem.group, at.batch});
  }

  // The entry of `lse` for one of the thread's two rows, or null past the last query. It holds the
  // log-sum-exp; or with DENSE masks, the logarithm of the sum and then the maximum.
  __device__ float* lse_of(float* lse, int half) const {
    const int query = at.row + Tile::row(half);
    const i64 row = problem.head_index(at) * problem.queries + query;
    return query < problem.queries ? lse + row * (MASKING == DENSE ? 2 : 1) : nullptr;
  }
};

// Forward: writes O to `out`, and what backward needs to `lse`. DROPS is whether there is dropout.
template <bool DROPS, int MASKING = CAUSAL, typename T = bf16, int BOXES = 1>
__global__ void __launch_bounds__(WARPGROUP, blocks_for(BOXES, MASKING == DENSE ? 3 : 4))
    attention(const __grid_constant__ Problem problem, const __grid_constant__ TensorMap out,
              float* lse) {
  wait_for_prior_grids();
  QueryBlock<BOXES, MASKING> block = {problem};
  auto& shared = block.shared;
  shared.load_own(block.at, problem.q);
  for (int step = 0; step < STAGES; ++step) block.stream(step);
  shared.wait_for_own();

  // Until a query has seen a key, a maximum of minus infinity would make `score - row_max` NaN.
  // With only a causal mask, every query sees a key in its first tile.
  const float start = MASKING == CAUSAL ? -infinity() : LOWEST;
  float row_maxes[2] = {start, start}, row_sums[2] = {};
  PanelAccumulator<T, BOXES> output = {};
  for (int step = 0; step < block.steps(); ++step) {
    const auto& [keys, values] = shared.streamed[step % STAGES];
    const int left = block.left(step);
    shared.wait_for(step);
    Tile weights;
    start_product<T>(weights, shared.own[0], keys);
    // The mask is worked out while the tensor cores are busy.
    const u32 visible = block.strip.visible(left);
    wgmma_wait(weights);
    block.strip.apply(weights, visible, block.at.head, left);

    // The online softmax. `rescales` rescales what was summed under the old maximum.
    float tile_maxes[2] = {-infinity(), -infinity()}, rescales[2];
#pragma unroll
    for (int i = 0; i < Tile::SIZE; ++i) {
      tile_maxes[Tile::half(i)] = fmaxf(tile_maxes[Tile::half(i)], weights[i]);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float score = along_row(tile_maxes[half], Max());
      const float new_max =
          fmaxf(row_maxes[half], MASKING == DENSE ? score : exponent<MASKING>(problem, score, 0));
      rescales[half] = quick_exp2((row_maxes[half] - new_max) * (MASKING == DENSE ? LOG2_E : 1));
      row_maxes[half] = new_max;
      row_sums[half] *= rescales[half];
    }
#pragma unroll
    for (int i = 0; i < Tile::SIZE; ++i) {
      const float row_max = row_maxes[Tile::half(i)];
      weights[i] = quick_exp2(exponent<MASKING>(problem, weights[i], row_max) -
                              (MASKING == DENSE ? 0 : row_max));
      row_sums[Tile::half(i)] += weights[i];
      // Dropout comes after the sum, since it does not change the softmax's denominator.
      if (DROPS) weights[i] *= block.strip.dropout(i, block.at.head, left);
    }
    output.scale(rescales[0], rescales[1]);
    output.add_product(weights, values);
    wgmma_wait(output);
    // Every warp must be done with this stage before it is refilled.
    __syncthreads();
    block.stream(step + STAGES);
  }

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float row_sum = along_row(row_sums[half], Sum());
    // A query that sees no key gives zeros. Its log-sum-exp is saved as infinity, which makes its
    // weights zero in backward.
    const bool is_blind = MASKING > CAUSAL && row_sum == 0;
    if (float* own = block.lse_of(lse, half); own && column_of(0) == 0) {
      own[0] = is_blind ? infinity() : log2f(row_sum) + (MASKING == DENSE ? 0 : row_maxes[half]);
      if (MASKING == DENSE) own[1] = row_maxes[half];
    }
    row_sums[half] = is_blind ? 0 : 1 / row_sum;
  }
  output.scale(row_sums[0], row_sums[1]);
  output.store(shared.own[0], out, block.at, problem);
  if (copies_boxes()) tma_store_wait();
}

// The first half of backward: computes dQ, and adds dS to the gradient of the scores' bias. It also
// fills `all_stats` for `key_gradients`, by batch, head and tile of queries.
template <bool DROPS, int MASKING = CAUSAL, typename T = bf16, int BOXES = 1>
__global__ void __launch_bounds__(WARPGROUP, blocks_for(BOXES, MASKING == DENSE ? 2 : 4 - DROPS))
    query_gradients(const __grid_constant__ Problem problem, const __grid_constant__ TensorMap grad,
                    const __grid_constant__ TensorMap out, const __grid_constant__ TensorMap dq,
                    float* lse, QueryStats<MASKING>* all_stats, const float* table,
                    i64 table_stride, float* dq_sums) {
  wait_for_prior_grids();
  QueryBlock<BOXES, MASKING> block = {problem};
  auto& shared = block.shared;
  auto& [queries, grads] = shared.own;
  shared.load_own(block.at, problem.q, grad, out);
  // O borrows the last stage, so that stage is first filled once D has been computed.
  for (int step = 0; step < STAGES - 1; ++step) block.stream(step);

  float row_lses[2], row_maxes[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float* own = block.lse_of(lse, half);
    // Infinity gives a query past the end weights of zero.
    row_lses[half] = own ? own[0] : infinity();
    row_maxes[half] = own && MASKING == DENSE ? own[1] : 0;
  }
  shared.wait_for_own();
  const auto deltas = deltas_of<T>(grads, shared.own_panel(2));
  auto& stats = all_stats[problem.box_index(block.at)].of;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (column_of(0) != 0) continue;
    stats[LSE][Tile::row(half)] = row_lses[half];
    stats[DELTA][Tile::row(half)] = deltas[half];
    if constexpr (MASKING == DENSE) stats[ROW_MAX][Tile::row(half)] = row_maxes[half];
  }
  __syncthreads();
  block.stream(STAGES - 1);

  PanelAccumulator<T, BOXES> result = {};
  for (int step = 0; step < block.steps(); ++step) {
    const auto& [keys, values] = shared.streamed[step % STAGES];
    const int left = block.left(step), head = block.at.head;
    shared.wait_for(step);
    Tile weights, score_grads;
    start_product<T>(weights, queries, keys);
    start_product<T>(score_grads, grads, values);
    const u32 visible = block.strip.visible(left);
    wgmma_wait<1>(weights);
    block.strip.apply(weights, visible, head, left);
#pragma unroll
    for (int i = 0; i < Tile::SIZE; ++i) {
      const int half = Tile::half(i);
      weights[i] =
          quick_exp2(exponent<MASKING>(problem, weights[i], row_maxes[half]) - row_lses[half]);
    }
    wgmma_wait(weights, score_grads);
#pragma unroll
    for (int i = 0; i < Tile::SIZE; ++i) {
      const float factor = DROPS ? block.strip.dropout(i, head, left) : 1;
      score_grads[i] = weights[i] * (score_grads[i] * factor - deltas[Tile::half(i)]);
    }
    if constexpr (MASKING == DENSE) {
      block.strip.each_of(problem.bias_grad, head, left, [&](int i, float* bias_grad) {
        if (weights[i] != 0) atomicAdd(bias_grad, score_grads[i]);
      });
    }
    result.add_product(score_grads, keys);
    wgmma_wait(result);
    __syncthreads();
    block.stream(step + STAGES);
  }
  result.scale(problem.scale, problem.scale);
  result.store(queries, dq, block.at, problem, table + block.at.batch * table_stride, dq_sums);
  if (copies_boxes()) tma_store_wait();
}

// The second half of backward: computes dK and dV. A block keeps 64 keys and values and streams Q
// and dO past them, so its tiles are transposed, with a row for each key. With grouped-query
// attention, it streams the queries of every head that shares those keys.
template <bool DROPS, int MASKING = CAUSAL, typename T = bf16, int BOXES = 1>
__global__ void __launch_bounds__(WARPGROUP, blocks_for(BOXES, DROPS || MASKING == DENSE ? 2 : 3))
    key_gradients(const __grid_constant__ Problem problem, const __grid_constant__ TensorMap grad,
                  const __grid_constant__ TensorMap dk, const __grid_constant__ TensorMap dv,
                  const QueryStats<MASKING>* all_stats, const float* table, i64 table_stride,
                  float* dk_sums, float* dv_sums) {
  wait_for_prior_grids();
  auto& shared = shared_memory_as<Stages<BOXES, QueryStats<MASKING>>>();
  const Corner at = own_corner(false, problem.keys, problem.shared_heads, problem.key_tail);
  shared.load_own(at, problem.k, problem.v);
  const Strip<MASKING, true> strip = {problem, at.batch, at.row};
  const int2 boxes = strip.boxes();
  const int steps = boxes.y * problem.group;
  const auto queries_of = [&](int step) {
    const int head = problem.group == 1 ? 0 : step / max(boxes.y, 1);
    return Corner{(boxes.x + step - head * boxes.y) * BOX, 0, at.head * problem.group + head,
                  at.batch};
  };
  const auto stream = [&](int step) {
    if (!copies_boxes()) return;
    const Corner from = queries_of(step);
    shared.stream(step, steps, problem.q, grad, from, all_stats + problem.box_index(from));
  };
  for (int step = 0; step < STAGES; ++step) stream(step);
  shared.wait_for_own();

  auto& [keys, values] = shared.own;
  PanelAccumulator<T, BOXES> key_grads = {}, value_grads = {};
  for (int step = 0; step < steps; ++step) {
    const auto& [queries, grads] = shared.streamed[step % STAGES];
    const Corner from = queries_of(step);
    const auto& stats = shared.stats_of(step, all_stats + problem.box_index(from));
    shared.wait_for(step);
    Tile weights, score_grads;
    start_product<T>(weights, keys, queries);
    start_product<T>(score_grads, values, grads);
    const u32 visible = strip.visible(from.row);
    wgmma_wait(weights, score_grads);
    softmax_backward<DROPS>(weights, score_grads, strip, visible, stats, from);
    value_grads.add_product(weights, grads);
    key_grads.add_product(score_grads, queries);
    wgmma_wait(value_grads, key_grads);
    __syncthreads();
    stream(step + STAGES);
  }
  key_grads.scale(problem.scale, problem.scale);
  key_grads.store(keys, dk, at, problem, table + at.batch * table_stride, dk_sums);
  value_grads.store(values, dv, at, problem, nullptr, dv_sums);
  if (copies_boxes()) tma_store_wait();
}

// For packed documents. For each 64 tokens of each sequence, a block finds the first and the last
// token that shares a document with any of them, so that attention can skip the tiles outside.
// Document numbers may come in any order, so the block searches its whole sequence.
template <typename Number>
__global__ void __launch_bounds__(BLOCK)
    document_spans(Span* spans, const Number* documents, i64 length) {
  wait_for_prior_grids();
  __shared__ Number numbers[BOX];
  __shared__ int count;
  __shared__ Span span;
  const int top = blockIdx.x % boxes_in(length) * BOX, own = top + threadIdx.x;
  documents += blockIdx.x / boxes_in(length) * length;
  if (threadIdx.x == 0) count = 0, span = {top, top};
  __syncthreads();
  // Lists the block's own documents, once for each run of equal numbers.
  if (threadIdx.x < BOX && own < length && (own == top || documents[own] != documents[own - 1])) {
    numbers[atomicAdd(&count, 1)] = documents[own];
  }
  __syncthreads();
  Span found = {top, top};
  for (int token = threadIdx.x; token < length; token += BLOCK) {
    const Number number = documents[token];
    for (int i = 0; i < count; ++i) {
      if (numbers[i] == number) found = {min(found.first, token), max(found.last, token)};
    }
  }
  atomicMin(&span.first, found.first);
  atomicMax(&span.last, found.last);
  __syncthreads();
  if (threadIdx.x == 0) spans[blockIdx.x] = span;
}
