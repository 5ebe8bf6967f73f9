// A bitonic sort of each row's indices, one step to a launch. Every step puts the lesser of a pair
// first, so the missing elements past a row's end would never move, and any width works.
#include "common.cuh"

// NaN goes last, and equal values keep their order.
template <typename T>
__device__ inline bool precedes(T a, i64 a_index, T b, i64 b_index) {
  if (a != a || b != b) return b != b && (a == a || a_index < b_index);
  return a < b || (a == b && a_index < b_index);
}

// Pairs each position with position ^ partner_bits. The first step also fills `order`.
template <typename T>
__global__ void __launch_bounds__(BLOCK)
    sort_step(i64* order, const T* x, i64 size, i64 width, i64 partner_bits, i64 is_first) {
  const i64 at = global_thread(), low = at % width, high = low ^ partner_bits;
  if (at >= size || high < low) return;
  order += at - low;
  x += at - low;
  const i64 a = is_first ? low : order[low];
  if (high >= width) {
    order[low] = a;
    return;
  }
  const i64 b = is_first ? high : order[high];
  const bool in_order = precedes(x[a], a, x[b], b);
  order[low] = in_order ? a : b;
  order[high] = in_order ? b : a;
}
