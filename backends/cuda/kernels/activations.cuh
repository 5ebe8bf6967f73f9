// Each activation and its derivative, for a result that will be stored as T. All are right for
// every finite input. Those that are x times a gate may give NaN for an infinite one, since a clamp
// would slow the matmuls that they end.
#pragma once
#include "common.cuh"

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
  return sizeof(T) == 2 ? __fdividef(1, 1 + __expf(-x)) : 1 / (1 + expf(-x));
}

struct unchanged {
  template <typename T>
  __device__ static float forward(float x) { return x; }

  template <typename T>
  __device__ static float backward(float grad, float) { return grad; }
};

struct relu {
  // fmaxf would turn NaN into 0, and hide it.
  template <typename T>
  __device__ static float forward(float x) {
#if __CUDA_ARCH__ >= 800
    asm("max.NaN.f32 %0, %0, 0f00000000;" : "+f"(x));
    return x;
#else
    return x < 0 ? 0 : x;
#endif
  }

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
  __device__ static float swing(float x) { return tanh_for<T>(x * (SCALE + SCALE * CUBIC * (x * x))); }

  template <typename T>
  __device__ static float forward(float x) { return x * (0.5f + 0.5f * swing<T>(x)); }

  template <typename T>
  __device__ static float backward(float grad, float x) {
    // The swing is flat well before 10, and a square that had overflowed, times 0, would be NaN.
    const float t = swing<T>(x), square = fminf(x * x, 100);
    const float slope = (1 - t * t) * (SCALE / 2 + 1.5f * SCALE * CUBIC * square);
    return grad * (0.5f + 0.5f * t + x * slope);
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
