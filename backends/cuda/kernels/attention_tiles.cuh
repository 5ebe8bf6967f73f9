// The arithmetic on 64 x 64 tiles that the attention kernels share: their products, the softmax's
// backward, and the epilogue that stores a result. flash_attention.cu has the formulas.
#pragma once
#include "attention_stages.cuh"

constexpr float LOG2_E = 1.4426950409f;

__device__ inline float quick_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// A score as an exponent of 2. With DENSE masks the score is already scaled, and the row's maximum
// is subtracted before the change of base, which a huge bias could overflow. Otherwise `row_max` is
// unused.
template <int MASKING>
__device__ inline float exponent(const Problem& problem, float score, float row_max) {
  return MASKING == DENSE ? (score - row_max) * LOG2_E : score * (problem.scale * LOG2_E);
}

// Reduces over the four lanes that share a row of the accumulator.
template <typename Combine>
__device__ inline float along_row(float value, Combine combine) {
  value = combine(value, __shfl_xor_sync(ALL_LANES, value, 1));
  return combine(value, __shfl_xor_sync(ALL_LANES, value, 2));
}

// Starts `result = a @ b.T`, which `wgmma_wait` waits for.
template <typename T, int BOXES>
__device__ inline void start_product(Tile& result, const Panel<BOXES>& a, const Panel<BOXES>& b) {
  wgmma_fence();
#pragma unroll
  for (int i = 0; i < BOXES; ++i) result.multiply<true, T>(a.boxes[i], &b.boxes[i], i > 0);
  wgmma_commit();
}

// RoPE's backward, in place in shared memory. Each warp rotates its own rows, of the first `rows`.
// A row of `table` has a token's cosines and then its sines, and `width` is a multiple of 16.
template <typename T, int BOXES>
__device__ inline void rope_backward(Panel<BOXES>& panel, const float* table, int rows, int width) {
  const auto eight_at = [&](int row, int column) {
    return static_cast<T*>(panel.boxes[column / BOX].at(row, column % BOX));
  };
  __syncwarp();
#pragma unroll
  for (int pass = 0; pass < 2 * BOXES; ++pass) {
    const int chunk = pass * WARP + threadIdx.x % WARP, column = chunk % (4 * BOXES) * 8;
    const int row = warp_in_warpgroup() * SIDE + chunk / (4 * BOXES);
    if (row >= rows || column >= width / 2) continue;
    T *const first = eight_at(row, column), *const second = eight_at(row, column + width / 2);
    const auto a = load<8>(first), b = load<8>(second);
    float firsts[8], seconds[8];
#pragma unroll
    for (int start = 0; start < 8; start += 4) {
      const float* angles = table + row * width + column + start;
      const auto cosines = load<4>(angles), sines = load<4>(angles + width / 2);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        firsts[start + i] = a[start + i] * cosines[i] + b[start + i] * sines[i];
        seconds[start + i] = b[start + i] * cosines[i] - a[start + i] * sines[i];
      }
    }
    Pack<T, 8>::of(firsts).store(first);
    Pack<T, 8>::of(seconds).store(second);
  }
}

// The accumulators for 64 rows of one head's O, dQ, dK or dV.
template <typename T, int BOXES>
struct PanelAccumulator {
  Tile tiles[BOXES];

  // Starts adding `a @ b`.
  __device__ void add_product(const Tile& a, const Panel<BOXES>& b) {
#pragma unroll
    for (int i = 0; i < BOXES; ++i) tiles[i].template add_product<T>(a, b.boxes[i]);
  }

  __device__ void pin() {
#pragma unroll
    for (Tile& tile : tiles) tile.pin();
  }

  // Multiplies each of the thread's two rows by its own factor.
  __device__ void scale(float upper, float lower) {
#pragma unroll
    for (Tile& tile : tiles) {
#pragma unroll
      for (int i = 0; i < Tile::SIZE; ++i) tile[i] *= Tile::half(i) ? lower : upper;
    }
  }

  // The epilogue: rounds the result into `panel`, and stores it from there. Given a `table`, it
  // first applies RoPE's backward. Given `column_sums`, it adds the column sums to this head's part
  // of them, which is the gradient of the bias of the Linear that made q, k and v.
  __device__ void store(Panel<BOXES>& panel, const TensorMap& map, Corner at,
                        const Problem& problem, const float* table = nullptr,
                        float* column_sums = nullptr) {
    const int width = problem.width;
#pragma unroll
    for (int i = 0; i < BOXES; ++i) tiles[i].template write_to<T>(&panel.boxes[i]);
    if (table) rope_backward<T>(panel, table + i64(at.row) * width, problem.keys - at.row, width);
    fence_proxy_async();
    __syncthreads();
#pragma unroll
    for (int i = 0; i < BOXES; ++i) {
      Box& box = panel.boxes[i];
      if (copies_boxes()) box.store(map, {at.row, i * BOX, at.head, at.batch});
      if (column_sums) {
        box.add_columns_to<T>(column_sums + at.head * width + i * BOX, width - i * BOX);
      }
    }
  }
};

// D = rowsum(dO * O) for the thread's two rows. It is the mean of dO @ V.T, weighted by P.
template <typename T, int BOXES>
__device__ inline Pack<float, 2> deltas_of(const Panel<BOXES>& grads, const Panel<BOXES>& outputs) {
  float sums[2] = {};
#pragma unroll
  for (int part = 0; part < 4 * BOXES; ++part) {
    const Box &given = grads.boxes[part / 4], &output = outputs.boxes[part / 4];
    const Fragment<T> a = given.read<T>(part % 4), b = output.read<T>(part % 4);
#pragma unroll
    for (int i = 0; i < 8; ++i) sums[Tile::half(i)] += a[i] * b[i];
  }
  return {along_row(sums[0], Sum()), along_row(sums[1], Sum())};
}

// For tiles with a row for each key, and the queries at `from`. It turns K @ Q.T in `weights` into
// P.T after dropout, and V @ dO.T in `score_grads` into dS.T.
template <bool DROPS, int MASKING>
__device__ inline void softmax_backward(Tile& weights, Tile& score_grads,
                                        const Strip<MASKING, true>& strip, u32 visible,
                                        const QueryStats<MASKING>& stats, Corner from) {
  strip.apply(weights, visible, from.head, from.row);
#pragma unroll
  for (int i = 0; i < Tile::SIZE; ++i) {
    const int query = Tile::column(i);
    float row_max = 0;
    if constexpr (MASKING == DENSE) row_max = stats.of[ROW_MAX][query];
    const float weight =
        quick_exp2(exponent<MASKING>(strip.problem, weights[i], row_max) - stats.of[LSE][query]);
    const float factor = DROPS ? strip.dropout(i, from.head, from.row) : 1;
    weights[i] = weight * factor;
    score_grads[i] = weight * (score_grads[i] * factor - stats.of[DELTA][query]);
  }
}
