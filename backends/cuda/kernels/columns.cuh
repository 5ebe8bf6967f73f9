// Sums down the columns of a matrix, for kernels whose blocks each cover some of its rows.
#pragma once
#include "common.cuh"

// Blocks add into `total` as they finish. For a repeatable order, each writes a row of `partials`
// instead, and a second kernel adds those up. With neither, the sums are not wanted.
struct ColumnSums {
  float* total;
  float* partials;

  __device__ bool wanted() const { return total != nullptr; }

  __device__ void add(i64 row_block, i64 width, i64 column, float sum) const {
    if (partials != nullptr) {
      partials[row_block * width + column] = sum;
    } else {
      atomicAdd(total + column, sum);
    }
  }
};

constexpr int TILE = 16;

// A block of TILE x TILE threads, each with PACK columns; gridDim.y blocks share the rows.
template <int PACK>
struct ColumnTile {
  float sums[PACK] = {};

  __device__ i64 column() const { return (i64(blockIdx.x) * TILE + threadIdx.x % TILE) * PACK; }
  __device__ i64 first_row() const { return blockIdx.y * TILE + threadIdx.x / TILE; }
  __device__ i64 row_step() const { return gridDim.y * TILE; }

  __device__ void flush(ColumnSums out, i64 width) const {
    __shared__ float staged[TILE][TILE * PACK];
#pragma unroll
    for (int i = 0; i < PACK; ++i) staged[threadIdx.x / TILE][threadIdx.x % TILE * PACK + i] = sums[i];
    __syncthreads();
    const i64 own_column = i64(blockIdx.x) * TILE * PACK + threadIdx.x;
    if (threadIdx.x >= TILE * PACK || own_column >= width) return;
    float sum = 0;
#pragma unroll
    for (int row = 0; row < TILE; ++row) sum += staged[row][threadIdx.x];
    out.add(blockIdx.y, width, own_column, sum);
  }
};
