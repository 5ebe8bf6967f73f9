// Keeps the GPU busy, touching no memory, while the host queues the work that is to be timed.
#include "common.cuh"

__global__ void spin(i64 cycles) {
  for (const i64 start = clock64(); clock64() - start < cycles;) {
  }
}
