// An argsort of each row, by a bitonic sorting network: see Batcher, "Sorting networks and their
// applications", 1968. Each launch is one step of the network, and a thread compares and swaps one
// pair of indices in global memory. fused/sorting.py lists the steps.
//
// In this form of the network, every step puts the lesser of a pair first. Padding past a row's end
// would therefore never move, so none is needed, and the width need not be a power of two.
#include "common.cuh"

// NaN goes last. Ties are broken by index, which makes the sort stable.
template <typename T>
__device__ inline bool precedes(T a, i64 a_index, T b, i64 b_index) {
  if (a != a || b != b) return b != b && (a == a || a_index < b_index);
  return a < b || (a == b && a_index < b_index);
}

// Pairs each position with position ^ partner_bits, and the lower one's thread does the work. The
// first step also initialises `order`.
template <typename T>
__global__ void __launch_bounds__(BLOCK)
    sort_step(i64* order, const T* x, i64 size, i64 width, i64 partner_bits, i64 is_first) {
  wait_for_prior_grids();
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
