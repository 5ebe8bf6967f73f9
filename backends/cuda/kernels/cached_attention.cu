// Attention over a KV cache, for generation. It also appends the new keys and values to the cache.
// `qkv` is [batch, length, heads + 2 * shared_heads, WIDTH], and each of the caches is
// [batch, shared_heads, capacity, WIDTH]. The cache already holds `*start` tokens.
//
// A block computes one head of one new token. Its threads form teams of LANES. A team takes one key
// at a time, with PACK elements of it in each thread, and the teams take the keys in rotation. Each
// team keeps an online softmax: its highest score (`row_max`), its sum of exponentials (`row_sum`)
// and its weighted sum of values (`output`). At the end, the block rescales those to one maximum
// and adds them up.
#include "common.cuh"

// New keys are read from `qkv` and not from the cache, so no block waits for the one that stores
// them there. A query sees the last `window` keys. The strides of `bias` are 0 where it is
// broadcast.
template <typename T, int WIDTH, int PACK, int LANES, bool HAS_BIAS>
__global__ void __launch_bounds__(BLOCK)
    cached_attention(T* out, const T* qkv, T* keys, T* values, const i64* start, i64 length,
                     i64 heads, i64 shared_heads, i64 capacity, i64 window, float scale,
                     const float* bias, i64 bias_batch_stride, i64 bias_head_stride,
                     i64 bias_token_stride) {
  wait_for_prior_grids();
  constexpr int TEAMS = BLOCK / LANES;
  const int team = threadIdx.x / LANES, column = threadIdx.x % LANES * PACK;
  const bool holds = column < WIDTH;
  const i64 head = blockIdx.x % heads, token = blockIdx.x / heads % length;
  const i64 batch = blockIdx.x / heads / length, group = heads / shared_heads;
  const i64 first = *start, last = first + token, pitch = (heads + 2 * shared_heads) * WIDTH;

  qkv += batch * length * pitch + column;
  const T* new_keys = qkv + (heads + head / group) * WIDTH;
  const T* new_values = new_keys + shared_heads * WIDTH;
  const i64 cached = (batch * shared_heads + head / group) * capacity * WIDTH + column;
  const auto query = holds ? load<PACK>(qkv + token * pitch + head * WIDTH) : Pack<T, PACK>{};
  if constexpr (HAS_BIAS) {
    bias += batch * bias_batch_stride + head * bias_head_stride + token * bias_token_stride;
  }

  float row_max = LOWEST, row_sum = 0, output[PACK] = {};
  // Every team runs every round, even past the last key, so that all lanes reach each shuffle.
#pragma unroll 4
  for (i64 round = last < window ? 0 : last - window + 1; round <= last; round += TEAMS) {
    const i64 position = round + team;
    Pack<T, PACK> key{}, value{};
    if (holds && position <= last) {
      const i64 old_at = cached + position * WIDTH, new_at = (position - first) * pitch;
      key = load<PACK>(position < first ? keys + old_at : new_keys + new_at);
      value = load<PACK>(position < first ? values + old_at : new_values + new_at);
    }
    float score = 0;
#pragma unroll
    for (int i = 0; i < PACK; ++i) score += query[i] * key[i];
#pragma unroll
    for (int distance = LANES / 2; distance > 0; distance /= 2) {
      score += __shfl_xor_sync(ALL_LANES, score, distance);
    }
    score = position <= last ? score * scale : -infinity();
    if constexpr (HAS_BIAS) score += position <= last ? bias[position] : 0;
    const float new_max = fmaxf(row_max, score);
    const float rescale = exp_for<T>(row_max - new_max), weight = exp_for<T>(score - new_max);
    row_max = new_max;
    row_sum = row_sum * rescale + weight;
#pragma unroll
    for (int i = 0; i < PACK; ++i) output[i] = output[i] * rescale + weight * value[i];
  }

  // Of the query heads that share a head of keys and values, the first appends it to the cache.
  if (holds && team == 0 && head % group == 0) {
    load<PACK>(new_keys + token * pitch).store(keys + cached + last * WIDTH);
    load<PACK>(new_values + token * pitch).store(values + cached + last * WIDTH);
  }

  // Merges the teams. All lanes of a team have the same total, so only the first counts it.
  const float rescale = exp_for<T>(row_max - reduce<BLOCK>(row_max, Max()));
  row_sum = reduce<BLOCK>(column == 0 ? row_sum * rescale : 0, Sum());
  __shared__ float staged[TEAMS][LANES * PACK];
#pragma unroll
  for (int i = 0; i < PACK; ++i) staged[team][column + i] = output[i] * rescale;
  __syncthreads();
  if (threadIdx.x >= WIDTH) return;
  float sum = 0;
  for (int other = 0; other < TEAMS; ++other) sum += staged[other][threadIdx.x];
  // The total is 0 if the bias hides every key.
  out[i64(blockIdx.x) * WIDTH + threadIdx.x] = T(row_sum == 0 ? 0 : sum / row_sum);
}
