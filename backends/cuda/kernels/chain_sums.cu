// Adds up the gradients that the blocks of a chain have each summed.
#include "chain.cuh"

// A block takes WARP places of one Linear, gridDim.y being the Linears; its warps share the rows.
__global__ void __launch_bounds__(BLOCK)
    sum_partials(const __grid_constant__ Chain chain, const float* partials, i64 rows, i64 width) {
  const Link link = chain.links[blockIdx.y];
  const int lane = threadIdx.x % WARP, at = blockIdx.x * WARP + lane;
  const int input = at / link.pitch - 1, output = at % link.pitch;
  float* total = input < 0 ? link.bias_grad : link.weight_grad;
  const bool wanted = total != nullptr && input < link.inputs && output < link.outputs;
  float sum = 0;
  if (wanted) {
#pragma unroll 8
    for (i64 row = threadIdx.x / WARP; row < rows; row += BLOCK / WARP) {
      sum += partials[row * width + link.offset + at];
    }
  }
  __shared__ float staged[BLOCK / WARP][WARP];
  staged[threadIdx.x / WARP][lane] = sum;
  __syncthreads();
  if (!wanted || threadIdx.x >= WARP) return;
#pragma unroll
  for (int warp = 1; warp < BLOCK / WARP; ++warp) sum += staged[warp][lane];
  total[max(input, 0) * link.outputs + output] += sum;
}
