// Enough of CUDA to run a generated kernel on the host. Blocks run one by one, and each thread is a
// fiber that runs until it must wait, so a missing barrier shows as a wrong result.
#include <math.h>
#include <string.h>
#include <ucontext.h>

#define __device__
#define __global__
#define __launch_bounds__(threads)
#define __shared__ static

namespace host {
constexpr int THREADS = 256, STACK_BYTES = 1 << 17;
static ucontext_t scheduler, fibers[THREADS];
static bool done[THREADS];

struct Barrier {
  int waiting, round;
  void wait(int count);
};
static Barrier of_block, of_warp[THREADS / 32];
}  // namespace host

static struct { unsigned x; } threadIdx, blockIdx, gridDim, blockDim;

inline void host::Barrier::wait(int count) {
  const int own = round;
  if (++waiting == count) waiting = 0, ++round;
  while (round == own) swapcontext(&fibers[threadIdx.x], &scheduler);
}

inline void __syncthreads() { host::of_block.wait(host::THREADS); }
inline void __syncwarp() { host::of_warp[threadIdx.x / 32].wait(32); }

template <typename T>
T __shfl_xor_sync(unsigned, T value, int distance) {
  static T offered[2][host::THREADS];
  T* current = offered[host::of_warp[threadIdx.x / 32].round % 2];
  current[threadIdx.x] = value;
  __syncwarp();
  return current[threadIdx.x ^ distance];
}

template <typename T> T min(T a, T b) { return a < b ? a : b; }
template <typename T> T atomicCAS(T* place, T, T) { return *place; }
inline void atomicAdd(float* total, float value) { *total += value; }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fsub_rn(float a, float b) { return a - b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdividef(float a, float b) { return a / b; }
#define __expf expf
struct int4;
void __stcs(int4*, const int4&);

template <typename Arguments, void (*kernel)(Arguments)>
void launch(const void* given, int blocks) {
  static Arguments arguments;
  static char* stacks = new char[host::THREADS * host::STACK_BYTES];
  memcpy(&arguments, given, sizeof(arguments));
  gridDim.x = blocks;
  for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) {
    for (int thread = 0; thread < host::THREADS; ++thread) {
      ucontext_t& fiber = host::fibers[thread];
      getcontext(&fiber);
      fiber.uc_stack.ss_sp = stacks + thread * host::STACK_BYTES;
      fiber.uc_stack.ss_size = host::STACK_BYTES;
      fiber.uc_link = &host::scheduler;
      makecontext(&fiber, [] { kernel(arguments), host::done[threadIdx.x] = true; }, 0);
      host::done[thread] = false;
    }
    for (bool busy = true; busy;) {
      busy = false;
      for (threadIdx.x = 0; threadIdx.x < host::THREADS; ++threadIdx.x) {
        if (host::done[threadIdx.x]) continue;
        swapcontext(&host::scheduler, &host::fibers[threadIdx.x]);
        busy = true;
      }
    }
  }
}
