// One thread spins for so many clock cycles, touching no memory. That keeps the GPU busy while the
// host queues the work that is to be timed, so the timing leaves out the host's launch overhead.
#include "common.cuh"

__global__ void spin(i64 cycles) {
  wait_for_prior_grids();
  for (const i64 start = clock64(); clock64() - start < cycles;) {
  }
}
