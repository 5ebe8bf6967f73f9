// The tiles that flash attention and the Hopper matmul share: 64 x 64 operands in shared memory,
// and the accumulators of their products in registers. hopper.cuh and ampere.cuh add the copies and
// the multiplication.
//
// A box, which is TMA's word for what one copy moves, is 64 rows of 64 16-bit values. Each row is
// eight chunks of 16 bytes, stored with the 128-byte swizzle: chunk c of row r lies at position
// `c ^ (r % 8)`. So ldmatrix reads eight rows of one column without bank conflicts.
//
// A warpgroup is four warps, or 128 threads. Each warp owns 16 rows of a box or an accumulator, as
// four of the 16 x 16 fragments of fragments.cuh:
//
//                          part 0    part 1    part 2    part 3
//     warp 0, rows  0-15 [ 16 x 16 | 16 x 16 | 16 x 16 | 16 x 16 ]
//     warp 1, rows 16-31 [                   ...                 ]
//     warp 2, rows 32-47 [                   ...                 ]
//     warp 3, rows 48-63 [                   ...                 ]
#pragma once
#include "fragments.cuh"

using u64 = unsigned long long;

// The threads in a warpgroup.
constexpr int WARPGROUP = 4 * WARP;
constexpr int BOX = 64;

// The block's dynamic shared memory, aligned to the 1024 bytes after which the swizzle repeats.
template <typename T>
__device__ inline T& shared_memory_as() {
  extern __shared__ __align__(1024) u8 shared_memory[];
  return *reinterpret_cast<T*>(shared_memory);
}

__device__ inline bool leads_warpgroup() { return threadIdx.x % WARPGROUP == 0; }
__device__ inline int warp_in_warpgroup() { return threadIdx.x % WARPGROUP / WARP; }

// The coordinates of a box's first element, in an array of [batch, heads, rows, columns].
struct Corner {
  int row, column, head = 0, batch = 0;
};

// A box in shared memory. It holds either 16-bit float, and its readers say which.
struct alignas(1024) SwizzledBox {
  unsigned short values[BOX][BOX];

  // Loads one of the four fragments of this warp's rows.
  template <typename T>
  __device__ Fragment<T> read(int part) const {
    return Fragment<T>::from_lanes(own_address(part));
  }

  // Atomically adds the sums of the first `columns` columns to `column_sums`. Each warp sums 16
  // columns over all 64 rows, so the warpgroup must have synchronised since it wrote them.
  template <typename T>
  __device__ void add_columns_to(float* column_sums, int columns) const {
    const int lane = threadIdx.x % WARP, column = warp_in_warpgroup() * SIDE + lane % 8 * 2;
    float sums[2] = {};
#pragma unroll
    for (int i = 0; i < BOX / 4; ++i) {
      // In this order, the four rows that the warp reads at once lie on different banks.
      const auto pair =
          ::load<2>(static_cast<const T*>(at(i / 2 * 8 + i % 2 + lane / 8 * 2, column)));
      sums[0] += pair[0];
      sums[1] += pair[1];
    }
    // Lanes 0 to 7 end with the even columns, and 8 to 15 with the odd ones.
    const bool odd = lane / 8 % 2;
    float sum = (odd ? sums[1] : sums[0]) + __shfl_xor_sync(ALL_LANES, odd ? sums[0] : sums[1], 8);
    sum += __shfl_xor_sync(ALL_LANES, sum, 16);
    if (lane < SIDE && column < columns) atomicAdd(column_sums + column + odd, sum);
  }

  __device__ const void* at(int row, int column) const {
    return &values[row][column ^ row % 8 * 8];
  }
  __device__ void* at(int row, int column) { return &values[row][column ^ row % 8 * 8]; }

  // The address that this lane gives ldmatrix, for the fragment that is so many down and across.
  __device__ u32 lane_address(int down, int across) const {
    const int lane = threadIdx.x % WARP;
    return shared_address(at(down * SIDE + lane % SIDE, across * SIDE + lane / SIDE * 8));
  }

  __device__ u32 own_address(int part) const { return lane_address(warp_in_warpgroup(), part); }
};

// One thread's share of a warpgroup's float32 accumulator, which is 64 rows by BOXES * 64 columns.
// This is wgmma's layout, in which each run of eight values is a fragment. A thread has values in
// two rows, and `half(i)` says which of them value i is in.
template <int BOXES>
struct Accumulator {
  static constexpr int SIZE = 32 * BOXES;
  float values[SIZE];

  __device__ static int half(int i) { return i / 2 % 2; }
  __device__ static int row(int half) { return warp_in_warpgroup() * SIDE + row_of(half); }
  __device__ static int column(int i) { return i / 4 * 8 + column_of(0) + i % 2; }

  __device__ float& operator[](int i) { return values[i]; }

  template <typename T>
  __device__ Fragment<T> rounded(int part) const {
    return Fragment<T>::of([&](int i) { return values[8 * part + i]; });
  }

  // Rounds the accumulator to T, and writes it to shared memory.
  template <typename T, typename Box>
  __device__ void write_to(Box* boxes) const {
#pragma unroll
    for (int part = 0; part < 4 * BOXES; ++part) boxes[part / 4].write(part % 4, rounded<T>(part));
  }
};
