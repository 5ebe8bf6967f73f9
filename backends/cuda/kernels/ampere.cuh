// The interface of hopper.cuh for every other card from Turing on, so that flash attention is one
// source for all of them. The tiles are those of boxes.cuh.
//
// In place of TMA, all 128 threads of the block copy a box together: eight threads to a row, 16
// bytes each, and 16 rows at a time. From sm_80 on they load by cp.async. In place of wgmma, each
// warp multiplies its own 16 rows by ldmatrix and mma.sync.
#pragma once
#include "boxes.cuh"

// An array of [batch, heads, rows, columns], as `strided_map` in tensor_maps.py describes it. As
// with TMA, loads past its edges give zeros and stores there do nothing.
struct alignas(64) TensorMap {
  u8* start;
  i64 batch_bytes, head_bytes, row_bytes;
  int rows, columns;

  // Calls `visit(row, column, address)` for each of this thread's 16-byte chunks of the box at
  // `corner`. Past the array's edges, the address is null.
  template <typename Visit>
  __device__ void each_chunk(Corner corner, Visit visit) const {
    const int top = threadIdx.x / 8, column = threadIdx.x % 8 * 8;
    u8* const first = start + corner.batch * batch_bytes + corner.head * head_bytes +
                      (corner.row + top) * row_bytes + (corner.column + column) * 2;
#pragma unroll
    for (int down = 0; down < BOX; down += WARPGROUP / 8) {
      const bool is_inside = corner.row + top + down < rows && corner.column + column < columns;
      visit(top + down, column, is_inside ? first + down * row_bytes : nullptr);
    }
  }
};

struct Box : SwizzledBox {
  __device__ void load(const TensorMap& map, Corner corner) {
    map.each_chunk(corner, [&](int row, int column, const u8* source) {
#if __CUDA_ARCH__ >= 800
      // With a source size of 0, cp.async fills the chunk with zeros.
      asm volatile(
          "cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(at(row, column))),
          "l"(source ? source : map.start), "r"(source ? 16 : 0)
          : "memory");
#else
      chunk<int4>(row, column) = source ? *reinterpret_cast<const int4*>(source) : int4{};
#endif
    });
  }

  __device__ void store(const TensorMap& map, Corner corner) {
    map.each_chunk(corner, [&](int row, int column, u8* target) {
      if (target) *reinterpret_cast<int4*>(target) = chunk<int4>(row, column);
    });
  }

  // Writes one of the four fragments of this warp's rows. Before sm_90 there is no stmatrix.
  template <typename T>
  __device__ void write(int part, const Fragment<T>& fragment) {
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      chunk<u32>(warp_in_warpgroup() * SIDE + row_of(pair), part * SIDE + column_of(pair)) =
          fragment.pairs[pair];
    }
  }

 private:
  template <typename Chunk>
  __device__ Chunk& chunk(int row, int column) {
    return *static_cast<Chunk*>(at(row, column));
  }
};

// Whether this thread takes part in copying a box. Here they all do.
__device__ inline bool copies_boxes() { return true; }

// Commits the cp.async loads since the last commit as one batch, which may be empty.
__device__ inline void cp_async_commit() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits until the whole block's loads have arrived, except those of the last PENDING batches.
template <int PENDING>
__device__ inline void cp_async_wait() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
#endif
  __syncthreads();
}

// Stores and mma.sync are synchronous, so hopper.cuh's fences and waits have nothing to do here.
__device__ inline void fence_proxy_async() {}
__device__ inline void tma_store_wait() {}
__device__ inline void wgmma_fence() {}
__device__ inline void wgmma_commit() {}

template <int PENDING = 0, typename... Results>
__device__ inline void wgmma_wait(Results&...) {}

// A warpgroup's 64 x 64 accumulator, with the products that add to it.
template <int BOXES>
struct WarpgroupAccumulator : Accumulator<BOXES> {
  static_assert(BOXES == 1);
  using Accumulator<BOXES>::values;

  __device__ void pin() {}

  // Computes `a @ b.T`. It overwrites the accumulator, unless `adds` is true.
  template <bool TRANSPOSES, typename T>
  __device__ void multiply(const Box& a, const Box* b, bool adds) {
    static_assert(TRANSPOSES);
    if (!adds) *this = {};
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      add_step(a.read<T>(step),
               [&](int part) { return Fragment<T>::from_lanes(b->lane_address(part, step)); });
    }
  }

  // Adds `a @ b`, where `a` is another accumulator, rounded to T.
  template <typename T>
  __device__ void add_product(const WarpgroupAccumulator& a, const Box& b) {
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      add_step(a.template rounded<T>(step), [&](int part) {
        return Fragment<T>::transposed_from_lanes(b.lane_address(step, part));
      });
    }
  }

 private:
  // One step of 16 along the inner dimension: adds `left @ right(part).T` to each fragment.
  template <typename T, typename Right>
  __device__ void add_step(const Fragment<T>& left, Right right) {
#pragma unroll
    for (int part = 0; part < 4; ++part) {
      WarpAccumulator accumulator;
#pragma unroll
      for (int i = 0; i < 8; ++i) accumulator.values[i] = values[8 * part + i];
      accumulator.add_product(left, right(part));
#pragma unroll
      for (int i = 0; i < 8; ++i) values[8 * part + i] = accumulator.values[i];
    }
  }
};
