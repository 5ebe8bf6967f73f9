// Softmax over the last axis, with attention's scale and masks, and its backward.
//
// LANES threads share a row, and take its columns in rotation. They are one warp for a short row,
// and a whole block for a long one. Forward reads the row three times: for its maximum, for the sum
// of exponentials, and to write the result. Backward is dx = scale * y * (grad - sum(grad * y)).
#include "common.cuh"

// Scores are [batch, heads, queries, keys]. `allow` may be null, and broadcasts by strides of zero.
struct Mask {
  const bool* allow;
  i64 strides[4];
  i64 heads, queries;
  i64 causal;
};

template <int LANES>
__device__ inline i64 own_row() {
  return i64(blockIdx.x) * (BLOCK / LANES) + threadIdx.x / LANES;
}

// A row in which every key is hidden gives zeros.
template <typename Out, typename In, int LANES>
__global__ void __launch_bounds__(BLOCK)
    softmax(Out* y, const In* x, Mask mask, i64 rows, i64 width, float scale) {
  wait_for_prior_grids();
  const i64 row = own_row<LANES>(), lane = threadIdx.x % LANES;
  if (row >= rows) return;
  const i64 query = row % mask.queries, head = row / mask.queries % mask.heads;
  const i64 batch = row / mask.queries / mask.heads;
  const i64 allow_row = batch * mask.strides[0] + head * mask.strides[1] + query * mask.strides[2];
  const i64 last_seen = mask.causal ? query + width - mask.queries : width;

  // __fmul_rn is never fused with the later subtraction, so all three passes get the same score.
  const auto score = [&](i64 key) {
    const bool hidden = key > last_seen ||
                        (mask.allow != nullptr && !mask.allow[allow_row + key * mask.strides[3]]);
    return hidden ? -infinity() : __fmul_rn(float(x[row * width + key]), scale);
  };

  float row_max = -infinity(), row_sum = 0;
  for (i64 key = lane; key < width; key += LANES) row_max = fmaxf(row_max, score(key));
  row_max = reduce<LANES>(row_max, Max());
  if (row_max == -infinity()) row_max = 0;
  for (i64 key = lane; key < width; key += LANES) row_sum += exp_for<Out>(score(key) - row_max);
  row_sum = reduce<LANES>(row_sum, Sum());
  const float inverse = row_sum == 0 ? 0 : 1 / row_sum;
  for (i64 key = lane; key < width; key += LANES) {
    y[row * width + key] = Out(exp_for<Out>(score(key) - row_max) * inverse);
  }
}

template <typename T, typename Grad, int LANES>
__global__ void __launch_bounds__(BLOCK)
    softmax_backward(T* dx, const Grad* grad, const T* y, i64 rows, i64 width, float scale) {
  wait_for_prior_grids();
  const i64 row = own_row<LANES>();
  if (row >= rows) return;
  const i64 first = row * width + threadIdx.x % LANES, end = (row + 1) * width;
  float dot = 0;
  for (i64 at = first; at < end; at += LANES) dot += float(grad[at]) * float(y[at]);
  dot = reduce<LANES>(dot, Sum());
  for (i64 at = first; at < end; at += LANES) {
    dx[at] = T((float(grad[at]) - dot) * float(y[at]) * scale);
  }
}
