// BatchNorm, down the columns of a matrix. `moments` has their means and then their variances.
#include "columns.cuh"

// Sums a and a * (x - centre). With `moments`, a is `grad` and the centre is the mean. Without, a is
// x - centre, and the centre is the first row, so that a large mean does not swamp the spread.
template <typename T, int PACK>
__global__ void __launch_bounds__(BLOCK)
    centred_sums(ColumnSums plain_out, ColumnSums product_out, const T* __restrict__ grad,
                 const T* __restrict__ x, const float* moments, i64 rows, i64 width) {
  ColumnTile<PACK> plain, product;
  if (const i64 column = plain.column(); column < width) {
    float centre[PACK];
#pragma unroll
    for (int i = 0; i < PACK; ++i) {
      centre[i] = moments != nullptr ? moments[column + i] : float(x[column + i]);
    }
#pragma unroll 2
    for (i64 row = plain.first_row(); row < rows; row += plain.row_step()) {
      const auto inputs = load<PACK>(x + row * width + column);
      const auto grads = moments != nullptr ? load<PACK>(grad + row * width + column) : inputs;
#pragma unroll
      for (int i = 0; i < PACK; ++i) {
        const float centred = inputs[i] - centre[i], a = moments != nullptr ? grads[i] : centred;
        plain.sums[i] += a;
        product.sums[i] += a * centred;
      }
    }
  }
  plain.flush(plain_out, width);
  __syncthreads();
  product.flush(product_out, width);
}

// One block. Turns those sums into `moments` in place, and moves the running pair, if there is one
// and every column's moments are finite.
template <typename T>
__global__ void __launch_bounds__(WIDE_BLOCK)
    finish_moments(float* moments, float* running_mean, float* running_var, const T* x, i64 rows,
                   i64 width, float momentum) {
  float *means = moments, *variances = moments + width;
  bool finite = true;
#pragma unroll 1
  for (i64 column = threadIdx.x; column < width; column += WIDE_BLOCK) {
    const float shift = means[column] / rows, spread = variances[column] / rows - shift * shift;
    means[column] = float(x[column]) + shift;
    variances[column] = spread < 0 ? 0 : nan_if_infinite(spread);
    finite = finite && isfinite(spread);
  }
  if (!__syncthreads_and(finite)) return;
  const float bessel = float(rows) / (rows - 1);
#pragma unroll 1
  for (i64 column = threadIdx.x; column < width; column += WIDE_BLOCK) {
    const float mean = means[column], variance = variances[column] * bessel;
    if (running_mean != nullptr) running_mean[column] += momentum * (mean - running_mean[column]);
    if (running_var != nullptr) running_var[column] += momentum * (variance - running_var[column]);
  }
}

template <typename T, int PACK>
__global__ void __launch_bounds__(BLOCK)
    batch_norm(T* y, const T* x, const float* moments, const T* weight, const T* bias, i64 size,
               i64 width, float eps) {
  const i64 at = global_thread() * PACK, column = at % width;
  if (at >= size) return;
  auto values = load<PACK>(x + at);
#pragma unroll
  for (int i = 0; i < PACK; ++i) {
    const float gain = float(weight[column + i]) * rsqrtf(moments[width + column + i] + eps);
    values.set(i, (values[i] - moments[column + i]) * gain + float(bias[column + i]));
  }
  values.store(y + at);
}

// `sums` are those of centred_sums. `share` is 1 / rows, or 0 if the moments are not the batch's.
template <typename T, int PACK>
__global__ void __launch_bounds__(BLOCK)
    batch_norm_backward(T* dx, float* parameter_grads, const T* grad, const T* x,
                        const float* moments, const float* sums, const T* weight, i64 size,
                        i64 width, float eps, float share) {
  const i64 at = global_thread() * PACK, first_column = at % width;
  if (at >= size) return;
  const auto inputs = load<PACK>(x + at);
  auto values = load<PACK>(grad + at);
#pragma unroll
  for (int i = 0; i < PACK; ++i) {
    const i64 column = first_column + i;
    const float inverse = rsqrtf(moments[width + column] + eps);
    const float bias_grad = sums[column], weight_grad = sums[width + column] * inverse;
    const float normal = (inputs[i] - moments[column]) * inverse;
    const float through = share != 0 ? (bias_grad + normal * weight_grad) * share : 0;
    values.set(i, (values[i] - through) * inverse * float(weight[column]));
    if (at < width) {
      parameter_grads[column] = bias_grad;
      parameter_grads[width + column] = weight_grad;
    }
  }
  values.store(dx + at);
}
