// A 16-bit matmul for products so small that their time is latency and not arithmetic. It computes
// out = a @ b + addend + bias, and may then apply GELU.
//
// A block makes one 32 x 32 tile of the result, and its warps split the inner axis (split-K). Each
// lane loads its operands from global memory straight into registers, and the block has so many
// warps that each waits for memory only once or twice. Their sums then meet in shared memory.
//
// mma.sync wants each lane to hold pairs of values that lie apart (see fragments.cuh). But a sum
// may take its terms in any order, if both operands agree. So a lane takes 8 adjacent places of the
// inner axis, which is one 16-byte load. With lane = 4 * quad + member:
//
//     of a,        rows     quad + 0, 8, 16, 24      at the places 8 * member + 0 to 7
//     of b,        columns  4 * quad + 0, 1, 2, 3    at the same places
//     of the tile, rows     quad + 0, 8, 16, 24      in the columns 8 * member + 0 to 7
#include "activations.cuh"
#include "fragments.cuh"

// A warp advances along the inner axis by one tile's side at each step.
constexpr int TILE = 32;

// `inner`, `width` and the pitches are multiples of 8. The addend and GELU's input are laid out as
// `out` is.
struct Sizes {
  int height, inner, width, out_pitch, a_pitch, b_pitch;
};

// The values stay in pairs, since unpacking them would make the warp wait for the load.
template <int N, typename T>
__device__ inline Pack<u32, N> load_pairs(const T* address) {
  return load<N>(reinterpret_cast<const u32*>(address));
}

// A lane's operand for one step: four rows of a or four columns of b, each of 8 values in 4 pairs.
struct Lines {
  Pack<u32, 4> lines[4];

  // Lines past the last one repeat it. Their results are never stored.
  template <typename T>
  __device__ static Lines of(const T* start, i64 pitch, int first, int step, int count) {
    Lines found;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      found.lines[i] = load_pairs<4>(start + min(first + i * step, count - 1) * pitch);
    }
    return found;
  }

  // Two of the lines, at half of the places.
  template <typename T>
  __device__ Fragment<T> fragment(int two, int half) const {
    const u32 *even = lines[2 * two].values + 2 * half, *odd = lines[2 * two + 1].values + 2 * half;
    return {even[0], odd[0], even[1], odd[1]};
  }
};

// The same values of a row-major b, as they lie there: 8 rows of 4 columns.
struct Strip {
  Pack<u32, 2> rows[8];

  template <typename T>
  __device__ static Strip of(const T* start, i64 pitch) {
    Strip found;
#pragma unroll
    for (int i = 0; i < 8; ++i) found.rows[i] = load_pairs<2>(start + i * pitch);
    return found;
  }

  // __byte_perm joins the low halves of two registers, or their high halves.
  __device__ Lines transposed() const {
    Lines columns;
#pragma unroll
    for (int column = 0; column < 4; ++column) {
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        columns.lines[column].values[pair] =
            __byte_perm(rows[2 * pair].values[column / 2], rows[2 * pair + 1].values[column / 2],
                        column % 2 ? 0x7632 : 0x5410);
      }
    }
    return columns;
  }
};

// One warp's share of a tile.
struct TileSums {
  WarpAccumulator quarters[2][2];

  template <typename T>
  __device__ void add_product(const Lines& a, const Lines& b) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int half = i / 4, down = i / 2 % 2, across = i % 2;
      quarters[down][across].add_product(a.fragment<T>(down, half), b.fragment<T>(across, half));
    }
  }

  // Half of the 8 columns that this lane has of one of its four rows.
  __device__ Pack<float, 4> four(int row, int half) const {
    const int at = row % 2 * 2 + half;
    const float *left = quarters[row / 2][0].values + at, *right = quarters[row / 2][1].values + at;
    return {left[0], left[4], right[0], right[4]};
  }
};

// This warp's sums for the tile at (top, left). The block's warps take the steps in turn.
template <typename T, bool COLUMN_MAJOR, int WARPS>
__device__ inline TileSums multiply(const T* a, const T* b, const Sizes& sizes, int top, int left) {
  const int quad = threadIdx.x % WARP / 4, member = threadIdx.x % 4, column = left + 4 * quad;
  TileSums sums = {};
  for (int start = 0; start < sizes.inner; start += WARPS * TILE) {
    const int place = start + threadIdx.x / WARP * TILE + 8 * member;
    Lines rows = {}, columns = {};
    Strip strip = {};
    if (place < sizes.inner) {
      rows = Lines::of(a + place, sizes.a_pitch, top + quad, 8, sizes.height);
      if constexpr (COLUMN_MAJOR) {
        columns = Lines::of(b + place, sizes.b_pitch, column, 1, sizes.width);
      } else {
        const T* corner = b + i64(place) * sizes.b_pitch + min(column, sizes.width - 4);
        strip = Strip::of(corner, sizes.b_pitch);
      }
    }
    sums.add_product<T>(rows, COLUMN_MAJOR ? columns : strip.transposed());
  }
  return sums;
}

// COLUMN_MAJOR is b's layout. The last three arrays may be null, and the addend may be `out`. Given
// `gelu_input`, the sum goes there, and `out` gets its GELU.
template <typename T, bool COLUMN_MAJOR, int WARPS>
__global__ void __launch_bounds__(WARPS* WARP, 1)
    small_matmul(const Sizes sizes, T* out, const T* a, const T* b, const T* addend, const T* bias,
                 T* gelu_input) {
  // Of the four rows that each lane has sums for, each warp finishes so many.
  constexpr int FINISHED = (4 + WARPS - 1) / WARPS;
  __shared__ Pack<float, 4> partials[WARPS][4][2][WARP];
  const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
  const int top = blockIdx.x * TILE, left = blockIdx.y * TILE, column = left + lane % 4 * 8;
  const auto each_finished = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < FINISHED; ++i) {
      const int line = warp * FINISHED + i, row = top + lane / 4 + 8 * line;
      const bool is_inside = line < 4 && row < sizes.height && column < sizes.width;
      if (is_inside) visit(i, line, i64(row) * sizes.out_pitch + column);
    }
  };
  wait_for_prior_grids();

  // These loads start first, so that the product hides their latency.
  Pack<u32, 4> biases = {}, addends[FINISHED] = {};
  if (bias != nullptr && column < sizes.width) biases = load_pairs<4>(bias + column);
  if (addend != nullptr) {
    each_finished([&](int i, int, i64 at) { addends[i] = load_pairs<4>(addend + at); });
  }

  const TileSums sums = multiply<T, COLUMN_MAJOR, WARPS>(a, b, sizes, top, left);
#pragma unroll
  for (int i = 0; i < 8; ++i) partials[warp][i / 2][i % 2][lane] = sums.four(i / 2, i % 2);
  __syncthreads();

  each_finished([&](int i, int line, i64 at) {
    float totals[8] = {};
#pragma unroll
    for (int part = 0; part < 2 * WARPS; ++part) {
      const Pack<float, 4> four = partials[part / 2][line][part % 2][lane];
#pragma unroll
      for (int j = 0; j < 4; ++j) totals[part % 2 * 4 + j] += four[j];
    }
    Pack<T, 8> result;
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      const float shift = T::from_pair(biases.values[j / 2], j % 2);
      result.set(j, totals[j] + shift + T::from_pair(addends[i].values[j / 2], j % 2));
    }
    if (gelu_input != nullptr) {
      result.store(gelu_input + at);
#pragma unroll
      for (int j = 0; j < 8; ++j) result.set(j, gelu::forward<T>(result[j]));
    }
    result.store(out + at);
  });
}
