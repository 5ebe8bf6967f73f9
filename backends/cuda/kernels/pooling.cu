// Max and average pooling, forward and backward, on [batch, height, width, channels] (NHWC).
//
// A thread takes PACK adjacent channels of one pixel of its result, and loops over the window. A
// tap is one position within the window, numbered row by row. Max pooling saves each winning tap in
// `taps` for backward. If `taps` is null, the kernels average instead, and padding counts as zeros.
#include "common.cuh"

// How the windows slide along one axis. `length` is the input's, and `out` the number of windows.
struct Axis {
  int length, kernel, stride, padding, dilation, out;

  // The input position under a tap of a window, which may be in the padding.
  __device__ int under(int window, int tap) const {
    return window * stride - padding + tap * dilation;
  }
  __device__ bool holds(int position) const { return position >= 0 && position < length; }

  // The window that has this tap on `position`, or -1.
  __device__ int window_of(int position, int tap) const {
    const int start = position + padding - tap * dilation;
    return start >= 0 && start % stride == 0 && start / stride < out ? start / stride : -1;
  }
};

struct Sliding {
  Axis down, across;
  int channels;

  __device__ float share() const { return 1.0f / (down.kernel * across.kernel); }
};

struct Pixel {
  int image, row, column, channel;

  __device__ static Pixel of(u32 at, int height, int width, int channels) {
    const u32 place = at / channels, line = place / width;
    return {int(line / height), int(line % height), int(place % width), int(at % channels)};
  }

  __device__ i64 offset(int height, int width, int channels) const {
    return ((i64(image) * height + row) * width + column) * channels + channel;
  }
};

// A float sum of more taps than this would lose precision.
constexpr int LONGEST_FLOAT_SUM = 256;

// Calls visit(tap, offset) for each tap of the window of `own` that falls inside the image.
template <typename Visit>
__device__ inline void each_tap(const Sliding& all, Pixel own, Visit visit) {
  for (int down = 0; down < all.down.kernel; ++down) {
    for (int across = 0; across < all.across.kernel; ++across) {
      const Pixel under = {own.image, all.down.under(own.row, down),
                           all.across.under(own.column, across), own.channel};
      if (!all.down.holds(under.row) || !all.across.holds(under.column)) continue;
      visit(down * all.across.kernel + across,
            under.offset(all.down.length, all.across.length, all.channels));
    }
  }
}

template <typename Total, int PACK, typename T>
__device__ inline Pack<T, PACK> average(const T* x, const Sliding& all, Pixel own) {
  Total sums[PACK] = {};
  const float share = all.share();
  each_tap(all, own, [&](int, i64 offset) {
    const auto values = load<PACK>(x + offset);
#pragma unroll
    for (int i = 0; i < PACK; ++i) sums[i] += values[i] * share;
  });
  Pack<T, PACK> means;
#pragma unroll
  for (int i = 0; i < PACK; ++i) means.set(i, sums[i]);
  return means;
}

// `taps` gets the first tap that has the maximum. NaN counts as the greatest, so it is passed on.
template <typename T, int PACK>
__global__ void __launch_bounds__(BLOCK)
    pooling(T* y, int* taps, const T* x, Sliding all, i64 size) {
  wait_for_prior_grids();
  const i64 at = global_thread() * PACK;
  if (at >= size) return;
  const Pixel own = Pixel::of(at, all.down.out, all.across.out, all.channels);
  if (taps == nullptr) {
    const bool is_long = all.down.kernel * all.across.kernel > LONGEST_FLOAT_SUM;
    auto means = is_long ? average<double, PACK>(x, all, own) : average<float, PACK>(x, all, own);
    means.store(y + at);
    return;
  }
  float results[PACK];
  Pack<int, PACK> chosen{};
#pragma unroll
  for (int i = 0; i < PACK; ++i) results[i] = -infinity();
  each_tap(all, own, [&](int tap, i64 offset) {
    const auto values = load<PACK>(x + offset);
#pragma unroll
    for (int i = 0; i < PACK; ++i) {
      if (!(values[i] <= results[i]) && results[i] == results[i]) {
        results[i] = values[i];
        chosen.values[i] = tap;
      }
    }
  });
  Pack<T, PACK>::of(results).store(y + at);
  chosen.store(taps + at);
}

// Each input pixel gathers from the windows that cover it, so no atomics are needed.
template <typename T, int PACK>
__global__ void __launch_bounds__(BLOCK)
    pooling_backward(T* dx, const T* grad, const int* taps, Sliding all, i64 size) {
  wait_for_prior_grids();
  const i64 at = global_thread() * PACK;
  if (at >= size) return;
  const Pixel own = Pixel::of(at, all.down.length, all.across.length, all.channels);
  float sums[PACK] = {};

  for (int down = 0; down < all.down.kernel; ++down) {
    const int row = all.down.window_of(own.row, down);
    for (int across = 0; row >= 0 && across < all.across.kernel; ++across) {
      const Pixel window = {own.image, row, all.across.window_of(own.column, across), own.channel};
      if (window.column < 0) continue;
      const i64 from = window.offset(all.down.out, all.across.out, all.channels);
      const auto grads = load<PACK>(grad + from);
      const auto chosen = taps != nullptr ? load<PACK>(taps + from) : Pack<int, PACK>{};
#pragma unroll
      for (int i = 0; i < PACK; ++i) {
        if (taps == nullptr) {
          sums[i] += grads[i] * all.share();
        } else if (chosen.values[i] == down * all.across.kernel + across) {
          sums[i] += grads[i];
        }
      }
    }
  }
  Pack<T, PACK>::of(sums).store(dx + at);
}
