// Flash attention's shared memory, and the software pipeline that loads tiles ahead of their use.
//
// A panel is 64 rows of one head. A block keeps its `own` panels throughout, and the others stream
// through a ring of STAGES buffers, so that one stage loads while another is multiplied:
//
//     kernel            own      each stage
//     attention         Q        K, V
//     query_gradients   Q, dO    K, V
//     key_gradients     K, V     Q, dO, and on Hopper their QueryStats
//
// On Hopper, one thread issues TMA loads, and each stage has an mbarrier that completes a phase
// when the stage is full. Elsewhere every thread loads, and each step is one batch of cp.async.
#pragma once
#include "attention_masks.cuh"

// Turing has no cp.async, and hides its loads better with a second block than with a second stage.
constexpr int STAGES = __CUDA_ARCH__ >= 800 ? 2 : 1;

// What `key_gradients` needs to know of each query: its log-sum-exp L in base 2, and
// `D = rowsum(dO * O)`, or delta. A bias may be so large that adding the maximum score would round
// the logarithm away, so with DENSE masks the maximum is left out of L and kept as ROW_MAX.
enum { LSE, DELTA, ROW_MAX };

template <int MASKING>
struct alignas(16) QueryStats {
  float of[MASKING == DENSE ? 3 : 2][BOX];
};

// 64 rows of one head, BOXES boxes wide.
template <int BOXES>
struct Panel {
  Box boxes[BOXES];

  // On Hopper, `options` are the mbarrier and perhaps a cache policy.
  template <typename... Options>
  __device__ void load(const TensorMap& map, Corner at, Options&&... options) {
#pragma unroll
    for (int i = 0; i < BOXES; ++i) {
      boxes[i].load(map, {at.row, i * BOX, at.head, at.batch}, options...);
    }
  }
};

// Every thread calls each method. `stream` starts the loads of a step, and is called for each step
// in order, STAGES ahead of its use. It loads nothing past the last step.
template <int BOXES, typename Stats>
struct Stages {
  Panel<BOXES> own[2], streamed[STAGES][2];

  // `query_gradients` also needs O at its start. That third panel borrows the last stage.
  __device__ Panel<BOXES>& own_panel(int i) { return i < 2 ? own[i] : streamed[STAGES - 1][0]; }

#if __CUDA_ARCH__ == 900
  Stats staged_stats[STAGES];
  MBarrier own_loaded, full[STAGES];

  template <typename... Maps>
  __device__ void load_own(Corner at, const Maps&... maps) {
    if (leads_warpgroup()) {
      own_loaded.init(1);
      for (MBarrier& barrier : full) barrier.init(1);
      // TMA must see the mbarriers initialised before it signals them.
      fence_proxy_async();
      own_loaded.arrive_expect_tx(sizeof...(maps) * sizeof(own[0]));
      int i = 0;
      (own_panel(i++).load(maps, at, own_loaded), ...);
    }
    __syncthreads();
  }

  __device__ void stream(int step, int steps, const TensorMap& a, const TensorMap& b, Corner at,
                         const Stats* stats = nullptr) {
    if (!leads_warpgroup() || step >= steps) return;
    MBarrier& barrier = full[step % STAGES];
    barrier.arrive_expect_tx(sizeof(streamed[0]) + (stats ? sizeof(Stats) : 0));
    streamed[step % STAGES][0].load(a, at, barrier);
    streamed[step % STAGES][1].load(b, at, barrier);
    if (stats) bulk_load(staged_stats[step % STAGES], *stats, barrier);
  }

  __device__ void wait_for_own() { own_loaded.wait(0); }
  __device__ void wait_for(int step) { full[step % STAGES].wait(step / STAGES); }
  __device__ const Stats& stats_of(int step, const Stats*) const {
    return staged_stats[step % STAGES];
  }
#else
  template <typename... Maps>
  __device__ void load_own(Corner at, const Maps&... maps) {
    int i = 0;
    (own_panel(i++).load(maps, at), ...);
    cp_async_commit();
  }

  __device__ void stream(int step, int steps, const TensorMap& a, const TensorMap& b, Corner at,
                         const Stats* = nullptr) {
    if (step < steps) {
      streamed[step % STAGES][0].load(a, at);
      streamed[step % STAGES][1].load(b, at);
    }
    // Even an empty batch is committed, so that the number to leave pending is always the same.
    cp_async_commit();
  }

  __device__ void wait_for_own() { cp_async_wait<STAGES - 1>(); }
  __device__ void wait_for(int) { cp_async_wait<STAGES - 1>(); }
  // The statistics stay in global memory, since the panels alone fill Turing's shared memory.
  __device__ const Stats& stats_of(int, const Stats* stats) const { return *stats; }
#endif
};
