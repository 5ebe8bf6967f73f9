// A chain of narrow Linears in one kernel. chains.py writes its template arguments, such as
// <Linear<4, 2, true, relu>, Linear<2, 4, true, unchanged>>.
//
// Each Linear is four parts: a seed for its sums, a chain of multiply-adds, a transform, and a
// store, which only the last one has. Backward computes the hidden values again.
#pragma once
#include "activations.cuh"

constexpr int MAX_LINKS = 8;

template <int INPUTS, int OUTPUTS, bool BIASED, typename Transform>
struct Linear {
  static constexpr int IN = INPUTS, OUT = OUTPUTS;
  static constexpr bool HAS_BIAS = BIASED;
  using Activation = Transform;
};

struct Link {
  const void *weight, *bias;
  float *weight_grad, *bias_grad;
  int inputs, outputs;
  // Where a block sums this Linear's gradients, among its partials: a row `pitch` long for the
  // bias, and then one for each input.
  int offset, pitch;
};

struct Chain {
  Link links[MAX_LINKS];
};

// What backward moves along a chain. `dx` may be absent.
template <typename T>
struct Pass {
  T* dx;
  const T *grad, *x;
  i64 rows;
  // Each block has `partial_size` of them, and overwrites them at its first tile of rows.
  float* partials;
  i64 partial_size;

  __device__ float* own_partials() const { return partials + blockIdx.x * partial_size; }
};

template <typename Activation> constexpr bool is_relu = false;
template <> constexpr bool is_relu<relu> = true;
