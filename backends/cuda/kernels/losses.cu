// Cross-entropy and squared error. Each kernel computes the loss together with its gradient, and
// leaves partial losses for `mean_loss` to add up in a fixed order.
//
// Cross-entropy gives each row of logits a block, whose threads take PACK adjacent logits at a
// time. A first pass finds the log-sum-exp by an online softmax: see Milakov and Gimelshein,
// "Online normalizer calculation for softmax", 2018. A second pass writes the gradient, which may
// overwrite the logits. Without label smoothing:
//
//     loss = logsumexp(logits) - logits[target]
//     grad = (softmax(logits) - onehot(target)) / denominator
#include "common.cuh"

// Counts the targets that are not ignored, and gives at least `least`. It runs as one block.
template <typename Id>
__global__ void __launch_bounds__(WIDE_BLOCK)
    count_targets(float* denominator, const Id* targets, i64 rows, i64 ignored, float least) {
  wait_for_prior_grids();
  float count = 0;
  for (i64 row = threadIdx.x; row < rows; row += WIDE_BLOCK) count += targets[row] != ignored;
  count = reduce<WIDE_BLOCK>(count, Sum());
  if (threadIdx.x == 0) *denominator = fmaxf(count, least);
}

// One thread's online softmax: the maximum so far, and the sum of exp(x - maximum). The plain sum
// of x is for label smoothing.
template <typename T>
struct RunningSoftmax {
  // The maximum starts finite, so that a run of -inf logits makes no NaN.
  float row_max = LOWEST, row_sum = 0, sum = 0;

  template <int N>
  __device__ void add(const Pack<T, N>& logits) {
    float new_max = row_max;
#pragma unroll
    for (int i = 0; i < N; ++i) new_max = fmaxf(new_max, logits[i]);
    row_sum *= exp_for<T>(row_max - new_max);
    row_max = new_max;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      row_sum += exp_for<T>(logits[i] - row_max);
      sum += logits[i];
    }
  }
};

// It reads the row twice, the second time from the cache. An ignored row has a loss and a gradient
// of zero. A target that is out of range gives NaN, so that the optimizer skips the step.
template <typename T, int PACK, int THREADS, typename Id, bool SMOOTHS>
__global__ void __launch_bounds__(THREADS)
    cross_entropy(float* losses, T* grad, i64 grad_pitch, const T* logits, i64 pitch,
                  const Id* targets, const float* denominator, i64 classes, i64 ignored,
                  float smoothing, Fault* fault, i64 what) {
  wait_for_prior_grids();
  const i64 row = blockIdx.x, target = targets[row];
  const bool counted = target != ignored, valid = target >= 0 && target < classes;
  const int packed_end = classes / PACK * PACK, leftover = packed_end + threadIdx.x;
  logits += row * pitch;
  grad += row * grad_pitch;

  float row_max = 0, row_sum = 1, loss = 0;
  if (counted) {
    const float chosen = valid ? float(logits[target]) : not_a_number();
    RunningSoftmax<T> running;
#pragma unroll 2
    for (int at = threadIdx.x * PACK; at < packed_end; at += THREADS * PACK) {
      running.add(load<PACK>(logits + at));
    }
    if (leftover < classes) running.add(load<1>(logits + leftover));
    row_max = reduce<THREADS>(running.row_max, Max());
    row_sum = reduce<THREADS>(running.row_sum * exp_for<T>(running.row_max - row_max), Sum());
    loss = logf(row_sum) - (chosen - row_max);
    if (SMOOTHS) loss += smoothing * (chosen - reduce<THREADS>(running.sum, Sum()) / classes);
    // Every thread must have read the target's logit before any overwrites it.
    __syncthreads();
  }
  if (threadIdx.x == 0) {
    losses[row] = loss;
    if (counted && !valid) fault->report(what, target, classes);
  }

  const float share = valid ? 1 / *denominator : not_a_number(), scale = share / row_sum;
  const float spread = SMOOTHS ? share * smoothing / classes : 0;
  const float on_target = SMOOTHS ? share * (1 - smoothing) + spread : share;
  const int target_at = int(target);
  const auto gradient = [&](float logit, int at) {
    return counted ? exp_for<T>(logit - row_max) * scale - (at == target_at ? on_target : spread)
                   : 0;
  };
#pragma unroll 2
  for (int at = threadIdx.x * PACK; at < packed_end; at += THREADS * PACK) {
    auto values = load<PACK>(logits + at);
#pragma unroll
    for (int i = 0; i < PACK; ++i) values.set(i, gradient(values[i], at + i));
    THREADS == WIDE_BLOCK ? values.store_past_cache(grad + at) : values.store(grad + at);
  }
  if (leftover < classes) grad[leftover] = T(gradient(float(logits[leftover]), leftover));
}

// A grid-stride loop, which writes the gradient 2 (x - y) / denominator. Each block leaves its sum
// of squared errors in `losses`.
template <typename T, typename Target, int PACK>
__global__ void __launch_bounds__(BLOCK)
    squared_error(float* losses, T* grad, const T* x, const Target* y, const float* denominator,
                  i64 size) {
  wait_for_prior_grids();
  const float scale = 2 / (denominator != nullptr ? *denominator : float(size));
  float sum = 0;
  for (i64 at = global_thread() * PACK; at < size; at += i64(gridDim.x) * BLOCK * PACK) {
    auto values = load<PACK>(x + at);
    const auto targets = load<PACK>(y + at);
#pragma unroll
    for (int i = 0; i < PACK; ++i) {
      const float error = values[i] - targets[i];
      sum += error * error;
      values.set(i, error * scale);
    }
    values.store(grad + at);
  }
  sum = reduce<BLOCK>(sum, Sum());
  if (threadIdx.x == 0) losses[blockIdx.x] = sum;
}

// Adds up the partial losses, and divides by the denominator or else by `count`. It is one block.
__global__ void __launch_bounds__(WIDE_BLOCK)
    mean_loss(float* mean, const float* losses, const float* denominator, i64 rows, i64 count) {
  wait_for_prior_grids();
  // With a loss for each pixel of a batch, a thread's share is too long a sum for float.
  double own = 0;
  for (i64 row = threadIdx.x; row < rows; row += WIDE_BLOCK) own += losses[row];
  const float sum = reduce<WIDE_BLOCK>(float(own), Sum());
  if (threadIdx.x == 0) *mean = sum / (denominator != nullptr ? *denominator : float(count));
}
