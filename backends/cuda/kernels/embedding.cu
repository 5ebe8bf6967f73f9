// Gathering a table's rows by id, and adding rows back.
#include "common.cuh"

// Copies bits, so `Word` is any type that divides a row. A bad id's row gets all ones, which as
// floats is NaN: the step that it is part of is then skipped.
template <typename Word, int PACK, typename Id>
__global__ void __launch_bounds__(BLOCK)
    gather(Word* out, const Word* table, const Id* ids, i64 size, i64 width, i64 count,
           Fault* fault, i64 what) {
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

template <typename Total, typename T, typename Id>
__global__ void __launch_bounds__(BLOCK)
    scatter_add(Total* table, const T* rows, const Id* ids, i64 id_count, i64 width, i64 count,
                Fault* fault, i64 what) {
  const i64 at = global_thread();
  if (at >= id_count * width) return;
  const i64 id = ids[at / width];
  if (id >= 0 && id < count) {
    atomicAdd(table + id * width + at % width, Total(rows[at]));
  } else {
    fault->report(what, id, count);
  }
}

// The repeatable form: each table row belongs to one block, which adds to it in the ids' order.
// The block's warps each look through all the ids, 32 at a time.
template <typename Total, typename T, typename Id>
__global__ void __launch_bounds__(BLOCK)
    scatter_add_in_order(Total* table, const T* rows, const Id* ids, i64 id_count, i64 width,
                         i64 count, Fault* fault, i64 what) {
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
