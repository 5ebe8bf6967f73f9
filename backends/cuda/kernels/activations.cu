// The activations.
#include "columns.cuh"

template <typename T>
__device__ inline float tanh_for(float x) {
#if __CUDA_ARCH__ >= 750
  if constexpr (sizeof(T) == 2) {
    asm("tanh.approx.f32 %0, %0;" : "+f"(x));
    return x;
  }
#endif
  return tanhf(x);
}

template <typename T>
__device__ inline float sigmoid_for(float x) {
  return sizeof(T) == 2 ? __frcp_rn(1 + __expf(-x)) : 1 / (1 + expf(-x));
}

struct unchanged {
  template <typename T>
  __device__ static float forward(float x) { return x; }
};

struct relu {
  template <typename T>
  __device__ static float forward(float x) { return x < 0 ? 0 : x; }

  template <typename T>
  __device__ static float backward(float grad, float x) { return x <= 0 ? 0 : grad; }
};

struct sigmoid {
  template <typename T>
  __device__ static float forward(float x) { return sigmoid_for<T>(x); }

  template <typename T>
  __device__ static float backward(float grad, float x) {
    const float open = sigmoid_for<T>(x);
    return grad * open * (1 - open);
  }
};

struct silu {
  template <typename T>
  __device__ static float forward(float x) { return x * sigmoid_for<T>(x); }

  template <typename T>
  __device__ static float backward(float grad, float x) {
    const float open = sigmoid_for<T>(x);
    return grad * open * (1 + x * (1 - open));
  }
};

// The name `tanh` is the library's.
struct tanh_unit {
  template <typename T>
  __device__ static float forward(float x) { return tanhf(x); }

  template <typename T>
  __device__ static float backward(float grad, float x) {
    return 4 * sigmoid::backward<T>(grad, 2 * x);
  }
};

struct gelu {
  static constexpr float SCALE = 0.7978845608f, CUBIC = 0.044715f;

  template <typename T>
  __device__ static float gate(float x) {
    return 0.5f + 0.5f * tanh_for<T>(x * (SCALE + SCALE * CUBIC * x * x));
  }

  template <typename T>
  __device__ static float forward(float x) { return x * gate<T>(x); }

  template <typename T>
  __device__ static float backward(float grad, float x) {
    const float open = gate<T>(x);
    const float slope = open * (1 - open) * (2 * SCALE + 6 * SCALE * CUBIC * x * x);
    return grad * (open + x * slope);
  }
};

struct gelu_exact {
  static constexpr float ROOT_HALF = 0.7071067812f, NORMAL_PEAK = 0.3989422804f;

  template <typename T>
  __device__ static float forward(float x) { return x * (0.5f + 0.5f * erff(x * ROOT_HALF)); }

  template <typename T>
  __device__ static float backward(float grad, float x) {
    const float slope = NORMAL_PEAK * exp_for<T>(-0.5f * x * x);
    return grad * (0.5f + 0.5f * erff(x * ROOT_HALF) + x * slope);
  }
};

template <typename T, int PACK, typename Activation>
__global__ void __launch_bounds__(BLOCK) activation(T* y, const T* x, i64 size) {
  const i64 at = global_thread() * PACK;
  if (at >= size) return;
  auto values = load<PACK>(x + at);
#pragma unroll
  for (int i = 0; i < PACK; ++i) values.set(i, Activation::template forward<T>(values[i]));
  values.store(y + at);
}

// In place, along rows of `width`.
template <typename T, int PACK, typename Activation>
__global__ void __launch_bounds__(BLOCK) add_bias(T* y, const T* bias, i64 size, i64 width) {
  const i64 at = global_thread() * PACK;
  if (at >= size) return;
  const auto biases = load<PACK>(bias + at % width);
  auto values = load<PACK>(y + at);
#pragma unroll
  for (int i = 0; i < PACK; ++i) {
    values.set(i, Activation::template forward<T>(values[i] + biases[i]));
  }
  values.store(y + at);
}

// Also sums the result's rows into the gradient of the bias before the activation.
template <typename T, int PACK, typename Activation>
__global__ void __launch_bounds__(BLOCK)
    activation_backward(ColumnSums bias_grad, T* __restrict__ dx, const T* __restrict__ grad,
                        const T* __restrict__ x, i64 rows, i64 width) {
  ColumnTile<PACK> tile;
  if (tile.column() < width) {
#pragma unroll 2
    for (i64 row = tile.first_row(); row < rows; row += tile.row_step()) {
      const i64 at = row * width + tile.column();
      const auto inputs = load<PACK>(x + at);
      auto values = load<PACK>(grad + at);
#pragma unroll
      for (int i = 0; i < PACK; ++i) {
        const float value = Activation::template backward<T>(values[i], inputs[i]);
        values.set(i, value);
        tile.sums[i] += value;
      }
      values.store(dx + at);
    }
  }
  if (bias_grad.wanted()) tile.flush(bias_grad, width);
}

// Each row of x is `half` gates and then `half` values. `size` counts the outputs.
template <typename T, int PACK>
__global__ void __launch_bounds__(BLOCK) swiglu(T* y, const T* x, i64 size, i64 half) {
  const i64 at = global_thread() * PACK;
  if (at >= size) return;
  const i64 gate_at = 2 * at - at % half;
  const auto gates = load<PACK>(x + gate_at);
  auto values = load<PACK>(x + gate_at + half);
#pragma unroll
  for (int i = 0; i < PACK; ++i) values.set(i, gates[i] * sigmoid_for<T>(gates[i]) * values[i]);
  values.store(y + at);
}

template <typename T, int PACK>
__global__ void __launch_bounds__(BLOCK)
    swiglu_backward(T* dx, const T* grad, const T* x, i64 size, i64 half) {
  const i64 at = global_thread() * PACK;
  if (at >= size) return;
  const i64 gate_at = 2 * at - at % half;
  const auto grads = load<PACK>(grad + at);
  auto gates = load<PACK>(x + gate_at), values = load<PACK>(x + gate_at + half);
#pragma unroll
  for (int i = 0; i < PACK; ++i) {
    const float gate = gates[i], open = sigmoid_for<T>(gate);
    gates.set(i, grads[i] * values[i] * open * (1 + gate * (1 - open)));
    values.set(i, grads[i] * gate * open);
  }
  gates.store(dx + gate_at);
  values.store(dx + gate_at + half);
}
