// The activations, on one float at a time. Each has `forward(x)` and `backward(grad, x)`, where x
// is the activation's input. T is the type that the result will be stored as, and a 16-bit T allows
// the hardware's approximate tanh, exp and division.
//
// All are right for every finite input. SiLU and the GELUs, which multiply x by a gate, may give
// NaN for an infinite one: a clamp would slow the matmuls whose epilogues they are.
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

// The name `tanh` is taken by the math library.
struct tanh_unit {
  template <typename T>
  __device__ static float forward(float x) { return tanhf(x); }

  template <typename T>
  __device__ static float backward(float grad, float x) {
    // This equals 1 - tanh(x)^2, because tanh(x) = 2 sigmoid(2x) - 1.
    return 4 * sigmoid::backward<T>(grad, 2 * x);
  }
};

// GELU's tanh approximation. See Hendrycks and Gimpel, "Gaussian Error Linear Units (GELUs)", 2016.
struct gelu {
  static constexpr float SCALE = 0.7978845608f, CUBIC = 0.044715f;

  template <typename T>
  __device__ static float swing(float x) {
    return tanh_for<T>(x * (SCALE + SCALE * CUBIC * (x * x)));
  }

  template <typename T>
  __device__ static float forward(float x) { return x * (0.5f + 0.5f * swing<T>(x)); }

  template <typename T>
  __device__ static float backward(float grad, float x) {
    // The tanh is flat well before x = 10, so clamping the square changes nothing. Without the
    // clamp, a square that overflowed would be multiplied by 0 and give NaN.
    const float t = swing<T>(x), square = fminf(x * x, 100);
    const float slope = (1 - t * t) * (SCALE / 2 + 1.5f * SCALE * CUBIC * square);
    return grad * (0.5f + 0.5f * t + x * slope);
  }
};

// x times the standard normal distribution function of x.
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
