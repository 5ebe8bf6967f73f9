// Chains of narrow Linears (chain.cuh) in 16-bit floats, on the tensor cores by mma.sync.
//
// The kernels are persistent. A block copies every weight to shared memory once, and then takes one
// tile of 128 rows after another. Each of its eight warps takes 16 of those rows through every
// Linear, as a row of the fragments of fragments.cuh. An accumulator has the layout of the next
// product's left operand, so the hidden values never leave the warp's registers in forward.
//
// The weights' gradients are sums over all 128 rows. So in backward the warps stage each Linear's
// inputs and output gradients in shared memory, and then divide the fragments of x.T @ grad among
// themselves.
#include "chain.cuh"
#include "fragments.cuh"

constexpr int WARPS = BLOCK / WARP, TILE_ROWS = WARPS * SIDE;

// One Linear's parameters in shared memory, padded with zeros to whole fragments. `shared_bytes` in
// chains.py must agree with this size.
template <typename T, typename L>
struct alignas(16) Weights {
  using In = Rows<T, L::IN>;
  using Out = Rows<T, L::OUT>;
  T matrix[In::PADDED][Out::PITCH];
  float bias[Out::PADDED];

  __device__ void fill(const Link& link) {
    constexpr int PACK = L::OUT % 8 == 0 ? 8 : 1, PER_ROW = Out::PADDED / PACK;
#pragma unroll 4
    for (int at = threadIdx.x; at < In::PADDED * PER_ROW; at += BLOCK) {
      const int i = at / PER_ROW, j = at % PER_ROW * PACK;
      const T* source = static_cast<const T*>(link.weight) + i * L::OUT + j;
      (i < L::IN && j < L::OUT ? load<PACK>(source) : Pack<T, PACK>{}).store(&matrix[i][j]);
    }
    if (const int j = threadIdx.x; j < Out::PADDED) {
      bias[j] = L::HAS_BIAS && j < L::OUT ? float(static_cast<const T*>(link.bias)[j]) : 0;
    }
  }

  // x @ weight + bias. The accumulators start from the bias.
  __device__ Out affine(const In& x) const {
    Out y;
#pragma unroll
    for (int j = 0; j < Out::FRAGMENTS; ++j) {
      WarpAccumulator accumulator;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        accumulator.values[i] = L::HAS_BIAS ? bias[j * SIDE + column_of(i / 2) + i % 2] : 0;
      }
#pragma unroll
      for (int i = 0; i < In::FRAGMENTS; ++i) {
        const T* corner = &matrix[i * SIDE][j * SIDE];
        accumulator.add_product(x.fragments[i],
                                Fragment<T>::transposed_from_shared(corner, Out::PITCH));
      }
      y.fragments[j] = accumulator.rounded<T>();
    }
    return y;
  }

  // grad @ weight.T
  __device__ In input_grad(const Out& grad) const {
    In dx;
#pragma unroll
    for (int i = 0; i < In::FRAGMENTS; ++i) {
      WarpAccumulator accumulator = {};
#pragma unroll
      for (int j = 0; j < Out::FRAGMENTS; ++j) {
        accumulator.add_product(grad.fragments[j],
                                Fragment<T>::from_shared(&matrix[i * SIDE][j * SIDE], Out::PITCH));
      }
      dx.fragments[i] = accumulator.rounded<T>();
    }
    return dx;
  }
};

template <typename T, typename L>
__device__ inline Rows<T, L::OUT> transformed(Rows<T, L::OUT> z) {
#pragma unroll
  for (Fragment<T>& fragment : z.fragments) {
    fragment =
        Fragment<T>::of([&](int i) { return L::Activation::template forward<T>(fragment[i]); });
  }
  return z;
}

// Copies the parameters of every Linear to shared memory, and returns the first byte after them.
template <typename T, typename L, typename... Rest>
__device__ inline void* fill_from(void* memory, const Link* links) {
  auto* own = static_cast<Weights<T, L>*>(memory);
  own->fill(*links);
  if constexpr (sizeof...(Rest) > 0) {
    return fill_from<T, Rest...>(own + 1, links + 1);
  } else {
    return own + 1;
  }
}

template <typename T, typename L, typename... Rest>
__device__ inline auto forward_from(const Rows<T, L::IN>& x, const void* memory) {
  const auto* own = static_cast<const Weights<T, L>*>(memory);
  const auto y = transformed<T, L>(own->affine(x));
  if constexpr (sizeof...(Rest) > 0) {
    return forward_from<T, Rest...>(y, own + 1);
  } else {
    return y;
  }
}

extern __shared__ __align__(16) u8 shared_memory[];

__device__ inline int warp_top() { return threadIdx.x / WARP * SIDE; }

template <typename T, typename First, typename... Rest>
__global__ void __launch_bounds__(BLOCK)
    mma_chain(T* y, const T* x, i64 rows, const __grid_constant__ Chain chain) {
  wait_for_prior_grids();
  fill_from<T, First, Rest...>(shared_memory, chain.links);
  __syncthreads();
  const i64 step = i64(gridDim.x) * TILE_ROWS;
  for (i64 top = i64(blockIdx.x) * TILE_ROWS + warp_top(); top < rows; top += step) {
    const auto inputs = Rows<T, First::IN>::of(x, top, rows);
    forward_from<T, First, Rest...>(inputs, shared_memory).store(y, top, rows);
  }
}

// Adds x.T @ grad over the block's rows to its partial sums. The warps that take the top fragments
// of that product also compute the bias's gradient, as ones.T @ grad.
template <typename T, typename L>
__device__ inline void sum_gradients(float* partials, bool is_first_tile, const Rows<T, L::IN>& x,
                                     const Rows<T, L::OUT>& grad, T* staged) {
  using In = Rows<T, L::IN>;
  using Out = Rows<T, L::OUT>;
  constexpr u32 ONES = is_bf16<T> ? 0x3F803F80u : 0x3C003C00u;
  const Fragment<T> ones{{ONES, ONES, ONES, ONES}};
  T *inputs = staged, *grads = staged + TILE_ROWS * In::PITCH;
  __syncthreads();
  x.to_shared(inputs, warp_top());
  grad.to_shared(grads, warp_top());
  __syncthreads();

#pragma unroll 1
  for (int fragment = threadIdx.x / WARP; fragment < In::FRAGMENTS * Out::FRAGMENTS;
       fragment += WARPS) {
    const int top = fragment / Out::FRAGMENTS * SIDE, left = fragment % Out::FRAGMENTS * SIDE;
    const bool sums_bias = L::HAS_BIAS && top == 0;
    // The earlier sums are loaded before the products and added after, which hides the latency.
    Pack<float, 2> earlier[4] = {}, earlier_bias[4] = {};
    const auto place = [&](int row, int pair) {
      return partials + row * Out::PADDED + left + column_of(pair);
    };
    const auto holds_bias = [&](int pair) { return sums_bias && pair % 2 == 0 && row_of(0) == 0; };
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      if (!is_first_tile) earlier[pair] = load<2>(place(1 + top + row_of(pair), pair));
      if (!is_first_tile && holds_bias(pair)) earlier_bias[pair] = load<2>(place(0, pair));
    }

    WarpAccumulator accumulator = {}, bias_accumulator = {};
#pragma unroll
    for (int row = 0; row < TILE_ROWS; row += SIDE) {
      const Fragment<T> right =
          Fragment<T>::transposed_from_shared(grads + row * Out::PITCH + left, Out::PITCH);
      accumulator.add_product(
          Fragment<T>::transposed_from_shared(inputs + row * In::PITCH + top, In::PITCH), right);
      if (sums_bias) bias_accumulator.add_product(ones, right);
    }

#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        earlier[pair].values[i] += accumulator.values[2 * pair + i];
        earlier_bias[pair].values[i] += bias_accumulator.values[2 * pair + i];
      }
      earlier[pair].store(place(1 + top + row_of(pair), pair));
      if (holds_bias(pair)) earlier_bias[pair].store(place(0, pair));
    }
  }
}

// Recurses along the chain: it recomputes forward on the way in, and runs backward on the way out.
// Returns the gradient of x. Rows past the end have gradients of zero, so they add nothing.
template <typename T, bool WANTS_DX, typename L, typename... Rest>
__device__ inline Rows<T, L::IN> backward_from(const Rows<T, L::IN>& x, const void* memory,
                                               const Link* links, i64 top, const Pass<T>& pass,
                                               T* staged) {
  using Activation = typename L::Activation;
  const auto* own = static_cast<const Weights<T, L>*>(memory);
  const auto z = own->affine(x), y = transformed<T, L>(z);
  Rows<T, L::OUT> grad;
  if constexpr (sizeof...(Rest) > 0) {
    grad = backward_from<T, true, Rest...>(y, own + 1, links + 1, top, pass, staged);
  } else {
    grad = Rows<T, L::OUT>::of(pass.grad, top, pass.rows);
  }
#pragma unroll
  for (int j = 0; j < Rows<T, L::OUT>::FRAGMENTS; ++j) {
    // ReLU's output serves as well as its input, and is in registers anyway.
    const Fragment<T> kept = is_relu<Activation> ? y.fragments[j] : z.fragments[j].opaque();
    const Fragment<T> given = grad.fragments[j];
    grad.fragments[j] =
        Fragment<T>::of([&](int i) { return Activation::template backward<T>(given[i], kept[i]); });
  }
  const bool is_first_tile = top < i64(gridDim.x) * TILE_ROWS;
  sum_gradients<T, L>(pass.own_partials() + links->offset, is_first_tile, x, grad, staged);
  return WANTS_DX ? own->input_grad(grad) : Rows<T, L::IN>{};
}

template <typename T, bool WANTS_DX, typename First, typename... Rest>
__global__ void __launch_bounds__(BLOCK)
    mma_chain_backward(const __grid_constant__ Pass<T> pass, const __grid_constant__ Chain chain) {
  wait_for_prior_grids();
  auto* staged = static_cast<T*>(fill_from<T, First, Rest...>(shared_memory, chain.links));
  __syncthreads();
  const i64 step = i64(gridDim.x) * TILE_ROWS;
  // Unlike in forward, a warp with no rows left must still reach the block's barriers.
  for (i64 start = i64(blockIdx.x) * TILE_ROWS; start < pass.rows; start += step) {
    const i64 top = start + warp_top();
    const auto x = Rows<T, First::IN>::of(pass.x, top, pass.rows);
    const auto dx = backward_from<T, WANTS_DX, First, Rest...>(x, shared_memory, chain.links, top,
                                                               pass, staged);
    if (WANTS_DX) dx.store(pass.dx, top, pass.rows);
  }
}
