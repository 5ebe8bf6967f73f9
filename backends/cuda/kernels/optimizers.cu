// The global gradient norm, SGD and AdamW, as multi-tensor kernels. One launch covers up to 64
// parameters, which are listed in its argument. A block takes a chunk of 4,096 elements of one
// parameter, and a thread four adjacent elements at a time.
//
// A step is `square_sums`, `begin_step`, and then `sgd` or `adamw`. That last kernel makes one pass
// that unscales and clips the gradient, updates the float32 master weight, rounds it to 16 bits and
// zeroes the gradient. If the norm is not finite, it only zeroes the gradient.
#include "common.cuh"

constexpr int MAX_TENSORS = 64;
constexpr int CHUNK = 4096;

struct Tensor {
  float* grad;
  float* weight;
  // The weight's 16-bit copy. This and the two moments may be null; SGD's velocity is in `mean`.
  unsigned short* rounded;
  float* mean;
  float* square;
  i64 size;
  // The first block that works on this parameter, and its index among the step counts.
  int first_block, position;
};

// Unused entries have a first_block past the grid's end.
struct Tensors {
  Tensor entries[MAX_TENSORS];

  // A binary search for the last entry that starts at or before this block.
  __device__ Tensor of_this_block() const {
    int found = 0;
#pragma unroll
    for (int step = MAX_TENSORS / 2; step > 0; step /= 2) {
      if (entries[found + step].first_block <= int(blockIdx.x)) found += step;
    }
    return entries[found];
  }
};

// Calls visit(at, Pack<float, N>{}) over this block's chunk. N is 4, or 1 at the end of the tensor.
template <typename Visit>
__device__ inline void each_in_chunk(const Tensor& tensor, Visit visit) {
  const i64 start = i64(blockIdx.x - tensor.first_block) * CHUNK;
#pragma unroll
  for (int offset = 0; offset < CHUNK; offset += 4 * BLOCK) {
    i64 at = start + offset + 4 * threadIdx.x;
    if (at + 4 <= tensor.size) {
      visit(at, Pack<float, 4>{});
    } else {
#pragma unroll 1
      for (; at < tensor.size; ++at) visit(at, Pack<float, 1>{});
    }
  }
}

// The L2 norm of a block's values. `square_sum(scale)` gives a thread's sum of (value * scale)^2.
// The squares overflow long before the norm does, and in that case they are summed again, scaled
// down.
template <int THREADS, typename SquareSum>
__device__ inline float block_norm(SquareSum square_sum) {
  constexpr float SHRINK = 0x1p-80f;
  const float plain = reduce<THREADS>(square_sum(1.0f), Sum());
  if (plain != infinity()) return sqrtf(plain);
  return sqrtf(reduce<THREADS>(square_sum(SHRINK), Sum())) * (1 / SHRINK);
}

// Each block leaves the norm of its chunk in `partials`.
__global__ void __launch_bounds__(BLOCK)
    square_sums(float* partials, const __grid_constant__ Tensors tensors) {
  wait_for_prior_grids();
  const Tensor tensor = tensors.of_this_block();
  const float norm = block_norm<BLOCK>([&](float scale) {
    float sum = 0;
    each_in_chunk(tensor, [&](i64 at, auto zeros) {
      constexpr int N = sizeof(zeros) / sizeof(float);
      const auto grads = load<N>(tensor.grad + at);
#pragma unroll
      for (int i = 0; i < N; ++i) sum += (grads[i] * scale) * (grads[i] * scale);
    });
    return sum;
  });
  if (threadIdx.x == 0) partials[blockIdx.x] = norm;
}

// Combines the chunks' norms into the global norm, as one block. `counts` has each parameter's
// number of steps, and last the number of steps skipped. A finite norm advances the counts of the
// `active` parameters, and any other advances the last.
__global__ void __launch_bounds__(WIDE_BLOCK)
    begin_step(float* norm, i64* counts, const i64* active, i64 count_size, const float* partials,
               i64 partial_size) {
  wait_for_prior_grids();
  const float whole = block_norm<WIDE_BLOCK>([&](float scale) {
    float sum = 0;
    for (i64 at = threadIdx.x; at < partial_size; at += WIDE_BLOCK) {
      sum += (partials[at] * scale) * (partials[at] * scale);
    }
    return sum;
  });
  for (i64 at = threadIdx.x; at < count_size; at += WIDE_BLOCK) {
    counts[at] += isfinite(whole) ? active[at] : at == count_size - 1;
  }
  if (threadIdx.x == 0) *norm = whole;
}

// The pass that both optimizers share. `rule(weight, grad, mean, square)` updates one element's
// moments in place, and returns its new weight. If SCALED, the gradients and their norm are still
// multiplied by the loss scale.
template <typename Rounded, bool SCALED, typename Rule>
__device__ inline void update(const Tensor& tensor, float norm, const float* scale, float clip_norm,
                              float clip_value, Rule rule) {
  const float unscale = SCALED ? 1 / *scale : 1;
  const float clip = fminf(clip_norm / (norm * unscale + 1e-6f), 1) * unscale;
  each_in_chunk(tensor, [&](i64 at, auto zeros) {
    constexpr int N = sizeof(zeros) / sizeof(float);
    if (isfinite(norm)) {
      const auto grads = load<N>(tensor.grad + at);
      auto weights = load<N>(tensor.weight + at);
      auto means = tensor.mean != nullptr ? load<N>(tensor.mean + at) : zeros;
      auto squares = tensor.square != nullptr ? load<N>(tensor.square + at) : zeros;
      Pack<Rounded, N> rounded;
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const float grad = fminf(fmaxf(grads[i] * clip, -clip_value), clip_value);
        weights.set(i, rule(weights[i], grad, means.values[i], squares.values[i]));
        rounded.set(i, weights[i]);
      }
      weights.store(tensor.weight + at);
      if (tensor.rounded != nullptr) rounded.store(reinterpret_cast<Rounded*>(tensor.rounded + at));
      if (tensor.mean != nullptr) means.store(tensor.mean + at);
      if (tensor.square != nullptr) squares.store(tensor.square + at);
    }
    zeros.store(tensor.grad + at);
  });
}

template <typename Rounded, bool SCALED>
__global__ void __launch_bounds__(BLOCK)
    sgd(const __grid_constant__ Tensors tensors, const float* lr, const float* norm, float lr_scale,
        float clip_norm, float clip_value, float momentum, float decay, float nesterov,
        const float* scale) {
  wait_for_prior_grids();
  const float rate = *lr * lr_scale;
  const auto rule = [&](float weight, float grad, float& velocity, float&) {
    grad += decay * weight;
    velocity = momentum * velocity + grad;
    return weight - rate * (nesterov != 0 ? grad + momentum * velocity : velocity);
  };
  update<Rounded, SCALED>(tensors.of_this_block(), *norm, scale, clip_norm, clip_value, rule);
}

// See Loshchilov and Hutter, "Decoupled Weight Decay Regularization", 2019. `decay` is that
// decoupled decay, and `penalty` is Adam's L2 term. The gains are 1 - beta, which float holds more
// exactly than it does beta.
template <typename Rounded, bool SCALED>
__global__ void __launch_bounds__(BLOCK)
    adamw(const __grid_constant__ Tensors tensors, const i64* counts, const float* lr,
          const float* norm, float lr_scale, float clip_norm, float clip_value, float mean_gain,
          float square_gain, float eps, float decay, float penalty, const float* scale) {
  wait_for_prior_grids();
  const Tensor tensor = tensors.of_this_block();
  const float rate = *lr * lr_scale, step = counts[tensor.position];
  // The bias corrections 1 / (1 - beta^step), in a form that stays accurate for beta near 1.
  const float mean_unbias = -1 / expm1f(step * log1pf(-mean_gain));
  const float square_unbias = -1 / expm1f(step * log1pf(-square_gain));
  const auto rule = [&](float weight, float grad, float& mean, float& square) {
    grad += penalty * weight;
    mean += mean_gain * (grad - mean);
    square += square_gain * (grad * grad - square);
    const float change = mean * mean_unbias / (sqrtf(square * square_unbias) + eps);
    return weight - rate * (change + decay * weight);
  };
  update<Rounded, SCALED>(tensor, *norm, scale, clip_norm, clip_value, rule);
}
