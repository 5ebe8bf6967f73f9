// Flash attention's backward in one pass, for short sequences on Hopper. flash_attention.cu has the
// formulas, and the two kernels that serve any length. With few tiles to a head, those are bound by
// memory, since both read Q, K, V and dO.
//
// Here one warpgroup takes a whole head, and computes P only once. As `key_gradients` does, it
// keeps 64 keys and values and streams Q and dO past them, in tiles with a row for each key. Then
// it goes on to the next 64 keys, and turns back to meet first what is still in the cache:
//
//                 queries
//             +---+---+---+      The numbers are the steps, under a causal mask.
//             | 0 | 1 | 2 |
//             +---+---+---+      dK and dV sum along a row, in registers.
//        keys |   | 4 | 3 |
//             +---+---+---+      dQ sums down a column. Between those steps, each thread keeps its
//             |   |   | 5 |      share in global memory.
//             +---+---+---+
//
// No sum is shared between threads, so every run gives the same bits.
#include "attention_tiles.cuh"

// The most tiles along a sequence. flash_attention.py must agree.
constexpr int MAX_BOXES = 4;

// One step: its number, and the first key and the first query of its tile.
struct Step {
  int number, key, query;

  __device__ static bool is_causal(const Problem& problem) { return problem.lookahead == 0; }
  __device__ bool goes_left() const { return key & BOX; }

  __device__ bool ends_row(const Problem& problem) const {
    return goes_left() ? query == (is_causal(problem) ? key : 0) : query + BOX >= problem.queries;
  }

  __device__ bool ends_column(const Problem& problem) const {
    return is_causal(problem) ? key == query : key + BOX >= problem.keys;
  }

  __device__ Step next(const Problem& problem) const {
    if (!ends_row(problem)) return {number + 1, key, goes_left() ? query - BOX : query + BOX};
    return {number + 1, key + BOX, goes_left() && is_causal(problem) ? key + BOX : query};
  }
};

// The block's shared memory. In the first row of steps, a stage's `spare` holds O until D is known.
// Then it holds dS.T, which wgmma can transpose only there. Results leave through a used stage.
template <int MASKING>
struct HeadStages {
  struct Stage {
    Panel<1> queries, grads, spare;
  };

  Panel<1> keys, values;
  Stage stages[STAGES];
  QueryStats<MASKING> stats[MAX_BOXES];
  MBarrier keys_loaded, full[STAGES];

  __device__ void init_barriers() {
    if (!leads_warpgroup()) return;
    keys_loaded.init(1);
    for (MBarrier& barrier : full) barrier.init(1);
    fence_proxy_async();
  }

  __device__ void load_keys(const Problem& problem, Corner at) {
    if (!leads_warpgroup() || at.row >= problem.keys) return;
    keys_loaded.arrive_expect_tx(sizeof(keys) + sizeof(values));
    keys.load(problem.k, at, keys_loaded, EVICT_FIRST);
    values.load(problem.v, at, keys_loaded, EVICT_FIRST);
  }

  // Starts the loads of a step, unless it is past the last one.
  __device__ void stream(const Problem& problem, Step step, const TensorMap& grad,
                         const TensorMap& out, Corner at) {
    if (!leads_warpgroup() || step.key >= problem.keys) return;
    Stage& stage = stages[step.number % STAGES];
    MBarrier& barrier = full[step.number % STAGES];
    const Eviction eviction = step.ends_column(problem) ? EVICT_FIRST : EVICT_NORMAL;
    barrier.arrive_expect_tx((step.key == 0 ? 3 : 2) * sizeof(Box));
    stage.queries.load(problem.q, at, barrier, eviction);
    stage.grads.load(grad, at, barrier, eviction);
    if (step.key == 0) stage.spare.load(out, at, barrier, EVICT_FIRST);
  }
};

// An accumulator at rest in global memory, laid out so that a warp's accesses are coalesced.
struct PartialSums {
  Pack<float, 4> fours[Tile::SIZE / 4][WARPGROUP];

  __device__ void load_into(Tile& tile) const {
#pragma unroll
    for (int i = 0; i < Tile::SIZE; i += 4) {
      const Pack<float, 4> four = fours[i / 4][threadIdx.x];
#pragma unroll
      for (int j = 0; j < 4; ++j) tile[i + j] = four[j];
    }
  }

  __device__ void store_from(Tile& tile) {
#pragma unroll
    for (int i = 0; i < Tile::SIZE; i += 4) {
      fours[i / 4][threadIdx.x] = {tile[i], tile[i + 1], tile[i + 2], tile[i + 3]};
    }
  }
};

// Queries and keys have the same length and heads, up to 64 wide, and MASKING is not DENSE.
// `partials` has room for every tile of dQ, if a head has several. The other arguments are as in
// flash_attention.cu.
template <bool DROPS, int MASKING, typename T>
__global__ void __launch_bounds__(WARPGROUP, 3)
    head_gradients(const __grid_constant__ Problem problem, const __grid_constant__ TensorMap grad,
                   const __grid_constant__ TensorMap out, const __grid_constant__ TensorMap dq,
                   const __grid_constant__ TensorMap dk, const __grid_constant__ TensorMap dv,
                   const float* lse, PartialSums* partials, const float* table, i64 table_stride,
                   float* dq_sums, float* dk_sums, float* dv_sums) {
  auto& shared = shared_memory_as<HeadStages<MASKING>>();
  const int head = blockIdx.x % problem.heads, batch = blockIdx.x / problem.heads;
  const auto corner = [&](int row) { return Corner{row, 0, head, batch}; };
  const auto stream = [&](Step step) {
    shared.stream(problem, step, grad, out, corner(step.query));
  };
  shared.init_barriers();
  wait_for_prior_grids();
  shared.load_keys(problem, corner(0));
  stream(Step{});
  stream(Step{}.next(problem));
  for (int query = threadIdx.x; query < boxes_in(problem.queries) * BOX; query += WARPGROUP) {
    // Infinity gives a query past the end weights of zero.
    shared.stats[query / BOX].of[LSE][query % BOX] =
        query < problem.queries ? lse[i64(blockIdx.x) * problem.queries + query] : infinity();
  }
  __syncthreads();

  table += batch * table_stride;
  PanelAccumulator<T, 1> key_grads = {}, value_grads = {};
  for (Step step = {}; step.key < problem.keys; step = step.next(problem)) {
    auto& [queries, grads, spare] = shared.stages[step.number % STAGES];
    auto& stats = shared.stats[step.query / BOX];
    const Strip<MASKING, true> strip = {problem, batch, step.key};
    const Corner from = corner(step.query);
    shared.keys_loaded.wait(step.key / BOX);
    shared.full[step.number % STAGES].wait(step.number / STAGES);
    Tile weights, score_grads;
    start_product<T>(weights, shared.keys, queries);
    start_product<T>(score_grads, shared.values, grads);
    if (step.key == 0) {
      const auto deltas = deltas_of<T>(grads, spare);
      if (column_of(0) == 0) {
        for (int half = 0; half < 2; ++half) stats.of[DELTA][Tile::row(half)] = deltas[half];
      }
      __syncthreads();
    }
    const u32 visible = strip.visible(step.query);
    wgmma_wait(weights, score_grads);
    softmax_backward<DROPS>(weights, score_grads, strip, visible, stats, from);
    score_grads.write_to<T>(spare.boxes);
    value_grads.add_product(weights, grads);

    PanelAccumulator<T, 1> query_grads = {};
    PartialSums& partial = partials[problem.box_index(from)];
    if (step.key > 0) partial.load_into(query_grads.tiles[0]);
    fence_proxy_async();
    __syncthreads();
    // dK also reads dS.T from shared memory, since there are too few registers to hold it.
    key_grads.tiles[0].template add_product<false, T>(spare.boxes[0], queries.boxes[0]);
    query_grads.tiles[0].template add_product<true, T>(spare.boxes[0], shared.keys.boxes[0]);
    wgmma_wait(value_grads, key_grads, query_grads);
    const bool ends_column = step.ends_column(problem), ends_row = step.ends_row(problem);
    if (!ends_column) partial.store_from(query_grads.tiles[0]);
    // Every warp must be done with the stage and the keys before they are overwritten.
    __syncthreads();

    if (ends_row) shared.load_keys(problem, corner(step.key + BOX));
    if (ends_column) {
      query_grads.scale(problem.scale, problem.scale);
      query_grads.store(spare, dq, from, problem, table, dq_sums);
    }
    if (ends_row) {
      key_grads.scale(problem.scale, problem.scale);
      key_grads.store(queries, dk, corner(step.key), problem, table, dk_sums);
      value_grads.store(grads, dv, corner(step.key), problem, nullptr, dv_sums);
      key_grads = value_grads = {};
    }
    if (ends_row || ends_column) {
      __syncthreads();
      if (copies_boxes()) tma_store_wait();
    }
    stream(step.next(problem).next(problem));
  }
}
