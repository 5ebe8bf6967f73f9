// Chains of narrow Linears (chain.cuh) in float32, by fused multiply-add (FMA) instructions.
//
// A block takes a tile of 128 rows, and each thread takes one row through every Linear in its own
// registers. All threads read the same weights, from global memory through the cache. Backward is
// persistent: a block takes one tile after another. The weights' gradients are sums over rows, so
// for those the threads exchange their rows through shared memory.
#include "chain.cuh"

// The inspector defines this, to show what a loop costs when its length is not known.
#ifndef RUNTIME_WIDTHS
#define RUNTIME_WIDTHS false
#endif

constexpr int TILE_ROWS = 128;
constexpr int WIDEST = 16;

// One row of a matrix N wide, in a thread's registers.
template <int N>
struct Row {
  static constexpr int PACK = N % 4 == 0 ? 4 : N % 2 == 0 ? 2 : 1;
  float values[N];

  __device__ float& operator[](int i) { return values[i]; }
  __device__ float operator[](int i) const { return values[i]; }

  __device__ static Row of(const void* matrix, i64 index) {
    Row row;
#pragma unroll
    for (int start = 0; start < N; start += PACK) {
      const auto part = load<PACK>(static_cast<const float*>(matrix) + index * N + start);
#pragma unroll
      for (int i = 0; i < PACK; ++i) row[start + i] = part[i];
    }
    return row;
  }

  __device__ void store(float* matrix, i64 index) const {
#pragma unroll
    for (int start = 0; start < N; start += PACK) {
      Pack<float, PACK> part;
#pragma unroll
      for (int i = 0; i < PACK; ++i) part.set(i, values[start + i]);
      part.store(matrix + index * N + start);
    }
  }
};

// x @ weight + bias. The sums start from the bias, or without one from the first product.
template <typename L>
__device__ inline Row<L::OUT> affine(const Row<L::IN>& x, const Link& link) {
  auto sums = Row<L::OUT>::of(L::HAS_BIAS ? link.bias : link.weight, 0);
  if constexpr (!L::HAS_BIAS) {
#pragma unroll
    for (int j = 0; j < L::OUT; ++j) sums[j] *= x[0];
  }
#pragma unroll
  for (int i = L::HAS_BIAS ? 0 : 1; i < (RUNTIME_WIDTHS ? link.inputs : L::IN); ++i) {
    const auto weights = Row<L::OUT>::of(link.weight, i);
#pragma unroll
    for (int j = 0; j < L::OUT; ++j) sums[j] = fmaf(x[i], weights[j], sums[j]);
  }
  return sums;
}

template <typename L>
__device__ inline Row<L::OUT> transformed(Row<L::OUT> sums) {
#pragma unroll
  for (int j = 0; j < L::OUT; ++j) sums[j] = L::Activation::template forward<float>(sums[j]);
  return sums;
}

template <typename L, typename... Rest>
__device__ inline auto forward_from(const Row<L::IN>& x, const Link* links) {
  const auto y = transformed<L>(affine<L>(x, *links));
  if constexpr (sizeof...(Rest) > 0) {
    return forward_from<Rest...>(y, links + 1);
  } else {
    return y;
  }
}

template <typename First, typename... Rest>
__global__ void __launch_bounds__(TILE_ROWS)
    fma_chain(float* y, const float* x, i64 rows, const __grid_constant__ Chain chain) {
  wait_for_prior_grids();
  const i64 row = global_thread();
  if (row >= rows) return;
  forward_from<First, Rest...>(Row<First::IN>::of(x, row), chain.links).store(y, row);
}

// One Linear's inputs and output gradients for a tile, transposed to [feature][row]. The first
// input is all ones, which gives the bias's gradient. The four spare floats avoid bank conflicts.
struct alignas(16) Staged {
  float inputs[1 + WIDEST][TILE_ROWS + 4], grads[WIDEST][TILE_ROWS + 4];
};

// Adds x.T @ grad over the tile to the block's partial `sums`. After staging its row, each thread
// takes some of the weights, and sums over all the rows for each.
template <typename L>
__device__ inline void sum_gradients(float* sums, bool is_first_tile, const Row<L::IN>& x,
                                     const Row<L::OUT>& grad, Staged& staged) {
  __syncthreads();
  staged.inputs[0][threadIdx.x] = 1;
#pragma unroll
  for (int i = 0; i < L::IN; ++i) staged.inputs[1 + i][threadIdx.x] = x[i];
#pragma unroll
  for (int j = 0; j < L::OUT; ++j) staged.grads[j][threadIdx.x] = grad[j];
  __syncthreads();
  for (int at = threadIdx.x; at < (1 + L::IN) * L::OUT; at += TILE_ROWS) {
    float parts[4] = {is_first_tile ? 0 : sums[at]};
#pragma unroll 8
    for (int row = 0; row < TILE_ROWS; row += 4) {
      const auto inputs = load<4>(&staged.inputs[at / L::OUT][row]);
      const auto grads = load<4>(&staged.grads[at % L::OUT][row]);
#pragma unroll
      for (int i = 0; i < 4; ++i) parts[i] = fmaf(inputs[i], grads[i], parts[i]);
    }
    sums[at] = (parts[0] + parts[1]) + (parts[2] + parts[3]);
  }
}

// An optimisation barrier. The compiler would keep each erf from forward and spill registers, and
// this makes it recompute them.
template <typename Activation>
__device__ inline float opaque(float x) { return x; }

template <>
__device__ inline float opaque<gelu_exact>(float x) {
  asm volatile("" : "+f"(x));
  return x;
}

// Recurses along the chain: it recomputes forward on the way in, and runs backward on the way out.
// Returns the gradient of x. A row past the end has a gradient of zero, so it adds nothing.
template <typename L, typename... Rest>
__device__ inline Row<L::IN> backward_from(const Row<L::IN>& x, const Link* links, i64 row,
                                           const Pass<float>& pass, Staged& staged) {
  const auto sums = affine<L>(x, *links), y = transformed<L>(sums);
  Row<L::OUT> grad = {};
  if constexpr (sizeof...(Rest) > 0) {
    grad = backward_from<Rest...>(y, links + 1, row, pass, staged);
  } else if (row < pass.rows) {
    grad = Row<L::OUT>::of(pass.grad, row);
  }
#pragma unroll
  for (int j = 0; j < L::OUT; ++j) {
    using Activation = typename L::Activation;
    // ReLU's output serves as well as its input, and is in registers anyway.
    const float kept = is_relu<Activation> ? y[j] : opaque<Activation>(sums[j]);
    grad[j] = Activation::template backward<float>(grad[j], kept);
  }
  const bool is_first_tile = row < i64(gridDim.x) * TILE_ROWS;
  sum_gradients<L>(pass.own_partials() + links->offset, is_first_tile, x, grad, staged);

  Row<L::IN> dx = {};
#pragma unroll
  for (int i = 0; i < L::IN; ++i) {
    const auto weights = Row<L::OUT>::of(links->weight, i);
#pragma unroll
    for (int j = 0; j < L::OUT; ++j) dx[i] = fmaf(grad[j], weights[j], dx[i]);
  }
  return dx;
}

template <bool WANTS_DX, typename First, typename... Rest>
__global__ void __launch_bounds__(TILE_ROWS)
    fma_chain_backward(const __grid_constant__ Pass<float> pass,
                       const __grid_constant__ Chain chain) {
  wait_for_prior_grids();
  __shared__ Staged staged;
  for (i64 top = i64(blockIdx.x) * TILE_ROWS; top < pass.rows; top += i64(gridDim.x) * TILE_ROWS) {
    const i64 row = top + threadIdx.x;
    const auto x = row < pass.rows ? Row<First::IN>::of(pass.x, row) : Row<First::IN>{};
    const auto dx = backward_from<First, Rest...>(x, chain.links, row, pass, staged);
    if (WANTS_DX && row < pass.rows) dx.store(pass.dx, row);
  }
}
