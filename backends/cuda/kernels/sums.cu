// The sum of a matrix's rows: a bias's gradient.
#include "columns.cuh"

template <typename T, int PACK>
__global__ void __launch_bounds__(BLOCK)
    sum_rows(ColumnSums out, const T* __restrict__ x, i64 rows, i64 width) {
  ColumnTile<PACK> tile;
  if (tile.column() < width) {
#pragma unroll 4
    for (i64 row = tile.first_row(); row < rows; row += tile.row_step()) {
      const auto values = load<PACK>(x + row * width + tile.column());
#pragma unroll
      for (int i = 0; i < PACK; ++i) tile.sums[i] += values[i];
    }
  }
  tile.flush(out, width);
}
