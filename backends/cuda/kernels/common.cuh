// Types and helpers for every kernel. Nothing here needs a CUDA header, so compiling is quick.
//
// Kernels take integers as i64 and reals as float, which is how launch.py passes them.
#pragma once

using i64 = long long;
using u32 = unsigned int;
using u8 = unsigned char;

constexpr int WARP = 32;
constexpr int BLOCK = 256, WIDE_BLOCK = 1024;
constexpr u32 ALL_LANES = 0xFFFFFFFFu;
constexpr float LOWEST = -0x1.fffffep127f;

__device__ inline float infinity() { return __uint_as_float(0x7F800000u); }
__device__ inline float not_a_number() { return __uint_as_float(0x7FFFFFFFu); }

// Only stores: all arithmetic is in float.
struct bf16 {
  unsigned short bits;

  bf16() = default;

  __device__ explicit bf16(float value) {
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
    const u32 wide = __float_as_uint(value);
    bits = value != value ? 0x7FFF : (wide + 0x7FFF + ((wide >> 16) & 1)) >> 16;
#endif
  }

  __device__ operator float() const { return __uint_as_float(u32(bits) << 16); }
};

// N neighbours, moved by one load or store.
template <typename T, int N>
struct alignas(sizeof(T) * N) Pack {
  T values[N];

  __device__ static Pack of(const float (&wide)[N]) {
    Pack rounded;
#pragma unroll
    for (int i = 0; i < N; ++i) rounded.set(i, wide[i]);
    return rounded;
  }

  __device__ float operator[](int i) const { return float(values[i]); }
  __device__ void set(int i, float value) { values[i] = T(value); }
  __device__ void store(T* address) const { *reinterpret_cast<Pack*>(address) = *this; }

  // For a result too large for the cache, where it would push out what is still needed.
  __device__ void store_past_cache(T* address) const {
    if constexpr (sizeof(Pack) == 16) {
      __stcs(reinterpret_cast<int4*>(address), *reinterpret_cast<const int4*>(this));
    } else {
      store(address);
    }
  }
};

template <int N, typename T>
__device__ inline Pack<T, N> load(const T* address) {
  return *reinterpret_cast<const Pack<T, N>*>(address);
}

__device__ inline i64 global_thread() { return i64(blockIdx.x) * blockDim.x + threadIdx.x; }

struct Sum {
  __device__ float operator()(float a, float b) const { return a + b; }
};

struct Max {
  __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

// Combines `value` over a warp, or over a whole block of THREADS. Every thread gets the result.
template <int THREADS, typename Combine>
__device__ inline float reduce(float value, Combine combine) {
#pragma unroll
  for (int distance = WARP / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
  }
  if constexpr (THREADS > WARP) {
    __shared__ float of_warp[THREADS / WARP];
    if (threadIdx.x % WARP == 0) of_warp[threadIdx.x / WARP] = value;
    __syncthreads();
    value = of_warp[0];
#pragma unroll
    for (int warp = 1; warp < THREADS / WARP; ++warp) value = combine(value, of_warp[warp]);
    __syncthreads();
  }
  return value;
}

// For a variance that has overflowed: dividing by infinity would quietly give zeros.
__device__ inline float nan_if_infinite(float x) { return x == infinity() ? not_a_number() : x; }

// The hardware's quick exponential is more than enough when the result is rounded to bfloat16.
template <typename T>
__device__ inline float exp_for(float x) {
  return sizeof(T) == 2 ? __expf(x) : expf(x);
}

// The first bad index that any kernel met. The host raises it at its next read.
struct Fault {
  unsigned long long what;
  i64 value, count;

  __device__ void report(i64 what_code, i64 bad_value, i64 valid_count) {
    if (atomicCAS(&what, 0ull, (unsigned long long)what_code) == 0) {
      value = bad_value;
      count = valid_count;
    }
  }
};
