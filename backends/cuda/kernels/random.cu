// Kernels that draw keys, and uniform and normal numbers, from the counter-based generator of
// random.cuh. In `uniform` and `normal`, each thread computes one element from the key and its
// index.
#include "random.cuh"

// Draws `count` keys of two words each, as one warp. `state` is the seed and the number of keys
// drawn so far. It advances on the device, so each replay of a CUDA graph gets new keys.
__global__ void next_keys(i64* keys, i64* state, i64 count) {
  wait_for_prior_grids();
  const i64 seed = state[0], first = state[1];
  for (i64 i = threadIdx.x; i < count; i += WARP) {
    const i64 draws = first + i;
    keys[2 * i] = mix(mix(u32(seed) + 0x3C6EF372u) + u32(draws));
    keys[2 * i + 1] = mix(mix(mix(u32(seed >> 32) + 0x1E3779B9u) + u32(draws >> 32)) + u32(draws)) ^
                      mix(u32(seed));
  }
  __syncwarp();
  if (threadIdx.x == 0) state[1] = first + count;
}

template <typename T>
__global__ void __launch_bounds__(BLOCK) uniform(T* out, const i64* key_words, i64 size) {
  wait_for_prior_grids();
  const i64 at = global_thread();
  if (at >= size) return;
  const Key key(key_words);
  out[at] = sizeof(T) == 8 ? T(key.fraction(at)) : T((key.bits(at) >> 8) * 0x1p-24f);
}

// See Box and Muller, "A Note on the Generation of Random Normal Deviates", 1958.
template <typename T>
__global__ void __launch_bounds__(BLOCK) normal(T* out, const i64* key_words, i64 size) {
  wait_for_prior_grids();
  const i64 at = global_thread();
  if (at >= size) return;
  const Key key(key_words);
  const T radius = sqrt(-2 * log(T(1 - key.fraction(2 * at))));
  out[at] = radius * cospi(T(2 * key.fraction(2 * at + 1)));
}
