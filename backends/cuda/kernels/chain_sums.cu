// The last step of a chain's backward (chain.cuh): adds the blocks' partial sums to the gradients
// of the weights and biases. It uses no atomics, so every run gives the same bits.
//
// `partials` has one row from each block of the backward kernel. Here, a block takes 32 gradient
// elements of Linear number blockIdx.y, one for each lane. Its eight warps divide the rows among
// themselves, and the first warp adds up their results.
#include "chain.cuh"

__global__ void __launch_bounds__(BLOCK)
    sum_partials(const __grid_constant__ Chain chain, const float* partials, i64 rows, i64 width) {
  wait_for_prior_grids();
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
