// The activations.
#include "activations.cuh"
#include "columns.cuh"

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
    gates.set(i, grads[i] * open * (1 + gate * (1 - open)) * values[i]);
    values.set(i, grads[i] * (gate * open));
  }
  gates.store(dx + gate_at);
  values.store(dx + gate_at + half);
}
