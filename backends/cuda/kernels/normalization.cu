// LayerNorm; without CENTRES, RMSNorm.
// LANES threads (a warp, or a block) hold one row in registers, so it is read once.
#include "columns.cuh"

template <int WIDTH, int PACK, int LANES>
struct Row {
  static constexpr int PER_BLOCK = BLOCK / LANES;
  static constexpr int PACKS = (WIDTH / PACK + LANES - 1) / LANES;

  // From the end: the matmul before this wrote those rows last, so they are still in the cache.
  __device__ static i64 first(i64 rows) {
    return rows - 1 - i64(blockIdx.x) * PER_BLOCK - threadIdx.x / LANES;
  }

  __device__ static float mean(float sum) { return reduce<LANES>(sum, Sum()) / WIDTH; }

  // Calls visit(pack, column) for each of this thread's packs.
  template <typename Visit>
  __device__ static void each(Visit visit) {
#pragma unroll
    for (int pack = 0; pack < PACKS; ++pack) {
      const int column = (pack * LANES + threadIdx.x % LANES) * PACK;
      if (column < WIDTH) visit(pack, column);
    }
  }

  // Adds up what the block's rows have summed, and hands that on.
  __device__ static void flush(ColumnSums out, const float (&sums)[PACKS][PACK]) {
    if (!out.wanted()) return;
    __shared__ float staged[PER_BLOCK][WIDTH];
    each([&](int pack, int column) {
#pragma unroll
      for (int i = 0; i < PACK; ++i) staged[threadIdx.x / LANES][column + i] = sums[pack][i];
    });
    __syncthreads();
    for (int column = threadIdx.x; column < WIDTH; column += BLOCK) {
      float sum = 0;
#pragma unroll
      for (int row = 0; row < PER_BLOCK; ++row) sum += staged[row][column];
      out.add(blockIdx.x, WIDTH, column, sum);
    }
    __syncthreads();
  }
};

// `stats` gets each row's mean and inverse deviation.
template <typename T, int WIDTH, int PACK, int LANES, bool CENTRES>
__global__ void __launch_bounds__(BLOCK)
    layer_norm(T* __restrict__ y, float* __restrict__ stats, const T* __restrict__ x,
               const T* __restrict__ weight, const T* __restrict__ bias, i64 rows, float eps) {
  using R = Row<WIDTH, PACK, LANES>;
  const i64 row = R::first(rows);
  if (row < 0) return;

  Pack<T, PACK> inputs[R::PACKS];
  R::each([&](int pack, int column) { inputs[pack] = load<PACK>(x + row * WIDTH + column); });
  const auto mean_from = [&](float centre) {
    float sum = 0;
    R::each([&](int pack, int) {
#pragma unroll
      for (int i = 0; i < PACK; ++i) sum += inputs[pack][i] - centre;
    });
    return R::mean(sum);
  };
  float mean = CENTRES ? mean_from(0) : 0, spread = 0;
  // Corrects the sum's rounding, which would show in a small spread around a large mean. bfloat16
  // cannot hold such a spread.
  if (CENTRES && sizeof(T) == 4) mean += mean_from(mean);
  R::each([&](int pack, int) {
#pragma unroll
    for (int i = 0; i < PACK; ++i) spread += (inputs[pack][i] - mean) * (inputs[pack][i] - mean);
  });
  const float inverse = rsqrtf(nan_if_infinite(R::mean(spread)) + eps);

  R::each([&](int pack, int column) {
    const auto gains = load<PACK>(weight + column);
    auto values = bias != nullptr ? load<PACK>(bias + column) : Pack<T, PACK>{};
#pragma unroll
    for (int i = 0; i < PACK; ++i) {
      values.set(i, (inputs[pack][i] - mean) * inverse * gains[i] + values[i]);
    }
    values.store(y + row * WIDTH + column);
  });
  if (threadIdx.x % LANES == 0) Pack<float, 2>{{mean, inverse}}.store(stats + 2 * row);
}

// dx also takes in `residual_grad`, the gradient that went around the layer, if there is one.
// With SUMS_DX, its rows are added to `dx_total`: the gradient of the bias before the layer.
template <typename T, int WIDTH, int PACK, int LANES, bool CENTRES, bool SUMS_DX = false>
__global__ void __launch_bounds__(BLOCK)
    layer_norm_backward(ColumnSums weight_grad, ColumnSums bias_grad, ColumnSums dx_total,
                        T* __restrict__ dx, const T* __restrict__ grad, const T* __restrict__ x,
                        const T* __restrict__ weight, const float* __restrict__ stats,
                        const T* __restrict__ residual_grad, i64 rows) {
  using R = Row<WIDTH, PACK, LANES>;
  float weight_sums[R::PACKS][PACK] = {}, bias_sums[R::PACKS][PACK] = {};
  float dx_sums[R::PACKS][PACK] = {};

  for (i64 row = R::first(rows); row >= 0; row -= i64(gridDim.x) * R::PER_BLOCK) {
    const float mean = stats[2 * row], inverse = stats[2 * row + 1];
    Pack<T, PACK> inputs[R::PACKS], grads[R::PACKS], results[R::PACKS];
    R::each([&](int pack, int column) {
      const i64 at = row * WIDTH + column;
      inputs[pack] = load<PACK>(x + at);
      grads[pack] = load<PACK>(grad + at);
      results[pack] = residual_grad != nullptr ? load<PACK>(residual_grad + at) : Pack<T, PACK>{};
    });

    float total = 0, along_normal = 0;
    R::each([&](int pack, int column) {
      const auto gains = load<PACK>(weight + column);
#pragma unroll
      for (int i = 0; i < PACK; ++i) {
        const float normal = (inputs[pack][i] - mean) * inverse, g = grads[pack][i];
        weight_sums[pack][i] += g * normal;
        bias_sums[pack][i] += g;
        total += g * gains[i];
        along_normal += g * gains[i] * normal;
      }
    });
    total = CENTRES ? R::mean(total) : 0;
    along_normal = R::mean(along_normal);

    R::each([&](int pack, int column) {
      const auto gains = load<PACK>(weight + column);
#pragma unroll
      for (int i = 0; i < PACK; ++i) {
        const float normal = (inputs[pack][i] - mean) * inverse;
        const float own = (grads[pack][i] * gains[i] - total - normal * along_normal) * inverse;
        results[pack].set(i, results[pack][i] + own);
        if (SUMS_DX) dx_sums[pack][i] += results[pack][i];
      }
      results[pack].store(dx + row * WIDTH + column);
    });
  }
  R::flush(weight_grad, weight_sums);
  R::flush(bias_grad, bias_sums);
  if (SUMS_DX) R::flush(dx_total, dx_sums);
}
