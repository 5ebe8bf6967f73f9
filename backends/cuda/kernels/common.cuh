// Types and helpers for every kernel: the 16-bit floats, vectorised loads and stores, reductions
// over a warp or a block, and the report of a bad index. Nothing here needs a CUDA header, so
// compiling is quick.
//
// A warp is 32 threads that run together, and a lane is one thread of a warp. Kernels take integers
// as i64 and reals as float, which is how launch.py passes them.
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

// The 16-bit floats are only for storage: all arithmetic is in float. A `pair` is two adjacent
// values packed into one 32-bit register, as they lie in memory. From sm_80 on, one instruction
// rounds both.
struct bf16 {
  unsigned short bits;

  bf16() = default;

  __device__ explicit bf16(float value) {
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
    // Rounds to the nearest, with ties to even. NaN is kept apart, since the carry could change it.
    const u32 wide = __float_as_uint(value);
    bits = value != value ? 0x7FFF : (wide + 0x7FFF + ((wide >> 16) & 1)) >> 16;
#endif
  }

  __device__ operator float() const { return __uint_as_float(u32(bits) << 16); }

  __device__ static u32 pair(float low, float high) {
#if __CUDA_ARCH__ >= 800
    u32 both;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
    return both;
#else
    return u32(bf16(high).bits) << 16 | bf16(low).bits;
#endif
  }

  __device__ static float from_pair(u32 both, bool is_high) {
    return __uint_as_float(is_high ? both & 0xFFFF0000u : both << 16);
  }

  // Converting a pair is quicker than converting one number. With a low half of zero, the pair's
  // bits are already those of the rounded float.
  __device__ static float round(float value) { return __uint_as_float(pair(0, value)); }
};

// A value too large for it (its largest is 65504) becomes infinity, which is how loss scaling sees
// an overflow. The branches without __CUDA_ARCH__ let the tests run generated kernels on the host.
struct f16 {
  unsigned short bits;

  f16() = default;

#ifdef __CUDA_ARCH__
  __device__ explicit f16(float value) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value)); }

  __device__ operator float() const {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }
#else
  explicit f16(float value) : bits(__builtin_bit_cast(unsigned short, _Float16(value))) {}
  operator float() const { return __builtin_bit_cast(_Float16, bits); }
#endif

  __device__ static u32 pair(float low, float high) {
#if __CUDA_ARCH__ >= 800
    u32 both;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
    return both;
#else
    return u32(f16(high).bits) << 16 | f16(low).bits;
#endif
  }

  __device__ static float from_pair(u32 both, bool is_high) {
    f16 one;
#ifdef __CUDA_ARCH__
    // Unlike a shift, this costs no instruction: the conversion reads either half of a register.
    unsigned short low, high;
    asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(both));
    one.bits = is_high ? high : low;
#else
    one.bits = both >> 16 * is_high;
#endif
    return one;
  }

  __device__ static float round(float value) { return from_pair(pair(value, 0), false); }
};

template <typename T> constexpr bool is_bf16 = false;
template <> constexpr bool is_bf16<bf16> = true;
template <typename T> constexpr bool is_half = is_bf16<T>;
template <> constexpr bool is_half<f16> = true;

// N adjacent elements, aligned so that a vectorised load or store can move them together.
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

  // A streaming store, for a result so large that it would evict data that is still needed.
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

// Programmatic dependent launch (PDL), from sm_90 on. launch.py lets a kernel start before the one
// before it has ended and its writes are visible, which hides part of the launch's latency. So
// every kernel must call this before it touches global memory. None may use `__restrict__` or
// `__ldg`, since the compiler is free to move such a load to before the wait.
//
// Our kernels do not release the next one any earlier (`launch_dependents`): that measured slower.
__device__ inline void wait_for_prior_grids() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ inline i64 global_thread() { return i64(blockIdx.x) * blockDim.x + threadIdx.x; }

struct Sum {
  __device__ float operator()(float a, float b) const { return a + b; }
};

struct Max {
  __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

// An all-reduce of `value` over a warp, or over a whole block of THREADS: every thread must call
// it, and every thread gets the result. Warps reduce by shuffles, and then meet in shared memory.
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

// exp(x), for a result that will be stored as T. The hardware's approximate exponential is more
// than accurate enough when the result is rounded to 16 bits.
template <typename T>
__device__ inline float exp_for(float x) {
  return sizeof(T) == 2 ? __expf(x) : expf(x);
}

// The first out-of-range index that any kernel met. A kernel cannot raise an error, so it records
// the index here, and the host raises at its next read. `what` is 0 until then.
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
