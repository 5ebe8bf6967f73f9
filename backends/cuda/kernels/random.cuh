// Random bits as a hash of a key and an index. composite/random.py defines keys and masks.
#pragma once
#include "common.cuh"

__device__ inline u32 mix(u32 bits) {
  bits = (bits ^ (bits >> 16)) * 0x21F0AAADu;
  bits = (bits ^ (bits >> 15)) * 0x735A2D97u;
  return bits ^ (bits >> 15);
}

struct Key {
  u32 first, second;

  __device__ explicit Key(const i64* words) : first(u32(words[0])), second(u32(words[1])) {}

  __device__ u32 bits(i64 index) const {
    return mix(mix(u32(index) + first) ^ (u32(index >> 32) + second));
  }

  __device__ bool keeps(i64 index, u32 threshold) const { return bits(index) >> 8 >= threshold; }

  // 53 bits on [0, 1).
  __device__ double fraction(i64 index) const {
    return (i64(bits(2 * index)) << 21 | bits(2 * index + 1) >> 11) * 0x1p-53;
  }
};
