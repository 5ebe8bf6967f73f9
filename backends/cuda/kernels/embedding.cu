// An embedding's forward, which gathers rows of a table by id, and its backward, which scatter-adds
// rows into a table. The table is [count, width], and an id outside it is reported through `fault`.
//
// In `gather` a thread copies PACK adjacent elements, and in `scatter_add` it adds them
// atomically. `scatter_add_in_order` is for deterministic mode.
#include "common.cuh"

// It only copies bits, so `Word` is an integer type of the elements' size. A bad id's row has every
// bit set. As floats that is NaN, so the optimizer skips the step.
template <typename Word, int PACK, typename Id>
__global__ void __launch_bounds__(BLOCK)
    gather(Word* out, const Word* table, const Id* ids, i64 size, i64 width, i64 count,
           Fault* fault, i64 what) {
  wait_for_prior_grids();
  const i64 at = global_thread() * PACK;
  if (at >= size) return;
  const i64 id = ids[at / width];
  Pack<Word, PACK> values;
  if (id >= 0 && id < count) {
    values = load<PACK>(table + id * width + at % width);
  } else {
    fault->report(what, id, count);
#pragma unroll
    for (int i = 0; i < PACK; ++i) values.values[i] = Word(-1);
  }
  values.store(out + at);
}

// From sm_90 on, one instruction adds four floats, each of them atomically.
template <int PACK, typename Total, typename T>
__device__ inline void add_atomically(Total* totals, Pack<T, PACK> terms) {
  if constexpr (PACK == 4 && __CUDA_ARCH__ >= 900) {
    asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(totals), "f"(terms[0]),
                 "f"(terms[1]), "f"(terms[2]), "f"(terms[3])
                 : "memory");
  } else {
#pragma unroll
    for (int i = 0; i < PACK; ++i) atomicAdd(totals + i, Total(terms.values[i]));
  }
}

// PACK is 1, or 4 for a table of floats.
template <typename Total, typename T, typename Id, int PACK = 1>
__global__ void __launch_bounds__(BLOCK)
    scatter_add(Total* table, const T* rows, const Id* ids, i64 id_count, i64 width, i64 count,
                Fault* fault, i64 what) {
  wait_for_prior_grids();
  const i64 at = global_thread() * PACK;
  if (at >= id_count * width) return;
  const i64 id = ids[at / width];
  if (id >= 0 && id < count) {
    add_atomically(table + id * width + at % width, load<PACK>(rows + at));
  } else {
    fault->report(what, id, count);
  }
}

// Table row `id` belongs to block `id % gridDim.x`, and each of its columns to one thread, which
// adds to it in the order of the ids. Every warp scans all the ids, 32 at a time, and votes to find
// those of its block.
template <typename Total, typename T, typename Id>
__global__ void __launch_bounds__(BLOCK)
    scatter_add_in_order(Total* table, const T* rows, const Id* ids, i64 id_count, i64 width,
                         i64 count, Fault* fault, i64 what) {
  wait_for_prior_grids();
  for (i64 start = 0; start < id_count; start += WARP) {
    const i64 position = start + threadIdx.x % WARP;
    const i64 id = position < id_count ? i64(ids[position]) : 0;
    const bool valid = id >= 0 && id < count;
    if (position < id_count && !valid) fault->report(what, id, count);
    const bool own = position < id_count && valid && id % gridDim.x == blockIdx.x;
    for (u32 left = __ballot_sync(ALL_LANES, own); left != 0; left &= left - 1) {
      const i64 row = start + __ffs(left) - 1;
      for (i64 column = threadIdx.x; column < width; column += BLOCK) {
        table[ids[row] * width + column] += Total(rows[row * width + column]);
      }
    }
  }
}
