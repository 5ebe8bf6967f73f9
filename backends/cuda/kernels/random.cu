// Keys, dropout and random numbers.
#include "random.cuh"

// `state` is the seed and the number of keys drawn.
__global__ void next_key(i64* key, i64* state) {
  const i64 seed = state[0], draws = state[1];
  key[0] = mix(mix(u32(seed) + 0x3C6EF372u) + u32(draws));
  key[1] = mix(mix(mix(u32(seed >> 32) + 0x1E3779B9u) + u32(draws >> 32)) + u32(draws)) ^
           mix(u32(seed));
  state[1] = draws + 1;
}

template <typename T, int PACK>
__global__ void __launch_bounds__(BLOCK)
    dropout(T* y, const T* x, const T* residual, const i64* key_words, i64 threshold, float scale,
            i64 size) {
  const i64 at = global_thread() * PACK;
  if (at >= size) return;
  const Key key(key_words);
  const auto inputs = load<PACK>(x + at);
  auto values = residual != nullptr ? load<PACK>(residual + at) : Pack<T, PACK>{};
#pragma unroll
  for (int i = 0; i < PACK; ++i) {
    values.set(i, values[i] + (key.keeps(at + i, threshold) ? inputs[i] * scale : 0));
  }
  values.store(y + at);
}

template <typename T>
__global__ void __launch_bounds__(BLOCK) uniform(T* out, const i64* key_words, i64 size) {
  const i64 at = global_thread();
  if (at >= size) return;
  const Key key(key_words);
  out[at] = sizeof(T) == 8 ? T(key.fraction(at)) : T((key.bits(at) >> 8) * 0x1p-24f);
}

// By the Box-Muller transform.
template <typename T>
__global__ void __launch_bounds__(BLOCK) normal(T* out, const i64* key_words, i64 size) {
  const i64 at = global_thread();
  if (at >= size) return;
  const Key key(key_words);
  const T radius = sqrt(-2 * log(T(1 - key.fraction(2 * at))));
  out[at] = radius * cospi(T(2 * key.fraction(2 * at + 1)));
}
