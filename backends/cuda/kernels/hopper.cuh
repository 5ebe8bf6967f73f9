// Wrappers for the asynchronous instructions of Hopper (sm_90a), on the tiles of boxes.cuh.
//
//   - TMA, the Tensor Memory Accelerator, copies a whole box between global and shared memory at
//     the request of one thread, and applies the swizzle on the way.
//   - An mbarrier is a barrier in shared memory that counts threads and the bytes of TMA loads.
//   - wgmma is a tensor-core product that the four warps of a warpgroup issue together. It reads
//     its operands from shared memory (the first may be in registers), and sums in registers.
//   - A cluster is a set of blocks that run at the same time, and can reach each other's shared
//     memory.
//
// NVIDIA's PTX ISA manual documents each instruction. ampere.cuh stands in on other cards.
#pragma once
#include "boxes.cuh"

// Synchronises one warpgroup, by a named barrier. Only a block's first two warpgroups may call it.
__device__ inline void sync_warpgroup() {
  if (threadIdx.x < WARPGROUP) {
    asm volatile("bar.sync 1, %0;" ::"n"(WARPGROUP) : "memory");
  } else {
    asm volatile("bar.sync 2, %0;" ::"n"(WARPGROUP) : "memory");
  }
}

__device__ inline void sync_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// setmaxnreg: a warpgroup lowers its registers per thread, so that another can raise its own.
template <int COUNT>
__device__ inline void lower_registers_to() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT>
__device__ inline void raise_registers_to() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// An mbarrier. A phase completes when `count` threads have arrived, and TMA has delivered all the
// bytes that they said to expect. The next phase then begins.
struct MBarrier {
  u64 state;

  __device__ void init(int count) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(count));
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }

  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // Arrives at the mbarrier that has this address in the given block of the cluster.
  __device__ void arrive_in(int block) {
    u32 twin;
    asm("mapa.shared::cluster.u32 %0, %1, %2;"
        : "=r"(twin)
        : "r"(shared_address(this)), "r"(block));
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(twin) : "memory");
  }

  // Arrives, and makes the phase also wait for so many bytes from TMA.
  __device__ void arrive_expect_tx(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(this)),
                 "r"(bytes)
                 : "memory");
  }

  // Waits until the phase with this number has completed. The hardware keeps only a phase's parity,
  // so this must be the current phase or the one before. Phase -1 counts as completed.
  __device__ void wait(int phase) {
    asm volatile("{ .reg .pred ended; again: mbarrier.try_wait.parity.shared.b64 ended, [%0], %1;"
                 "@!ended bra again; }" ::"r"(shared_address(this)),
                 "r"(phase & 1)
                 : "memory");
  }
};

// A TMA descriptor (CUtensorMap) of an array of [batch, heads, rows, columns], which tensor_maps.py
// encodes. Past the array's edges, loads give zeros and stores do nothing.
struct alignas(64) TensorMap {
  u64 opaque[16];
};

// Cache policies, as createpolicy encodes them. The L2 cache first drops what is not needed again.
enum Eviction : u64 { EVICT_NORMAL = 0x1000000000000000, EVICT_FIRST = 0x12F0000000000000 };

struct Box : SwizzledBox {
  // Starts a TMA load, whose bytes count towards the current phase of `barrier`.
  __device__ void load(const TensorMap& map, Corner at, MBarrier& barrier) {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes "
                 "[%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(shared_address(this)),
                 "l"(&map), "r"(at.column), "r"(at.row), "r"(at.head), "r"(at.batch),
                 "r"(shared_address(&barrier))
                 : "memory");
  }

  __device__ void load(const TensorMap& map, Corner at, MBarrier& barrier, Eviction eviction) {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".L2::cache_hint [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(shared_address(this)),
        "l"(&map), "r"(at.column), "r"(at.row), "r"(at.head), "r"(at.batch),
        "r"(shared_address(&barrier)), "l"(u64(eviction))
        : "memory");
  }

  // Starts a TMA multicast to this box in both blocks of a cluster of two. Each block's own
  // `barrier` counts the bytes.
  __device__ void load_multicast(const TensorMap& map, Corner at, MBarrier& barrier) {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".multicast::cluster [%0], [%1, {%2, %3, %4, %5}], [%6], 3;" ::"r"(shared_address(this)),
        "l"(&map), "r"(at.column), "r"(at.row), "r"(at.head), "r"(at.batch),
        "r"(shared_address(&barrier))
        : "memory");
  }

  // Starts a TMA store. The same thread must call `tma_store_wait` before the box is reused.
  __device__ void store(const TensorMap& map, Corner at) const {
    asm volatile(
        "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%1, {%2, %3, %4, %5}], [%0];"
        "cp.async.bulk.commit_group;" ::"r"(shared_address(this)),
        "l"(&map), "r"(at.column), "r"(at.row), "r"(at.head), "r"(at.batch)
        : "memory");
  }

  // Writes one of the four fragments of this warp's rows.
  template <typename T>
  __device__ void write(int part, const Fragment<T>& fragment) {
    asm volatile(
        "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%4], {%0, %1, %2, %3};" ::"r"(fragment.pairs[0]),
        "r"(fragment.pairs[1]), "r"(fragment.pairs[2]), "r"(fragment.pairs[3]),
        "r"(own_address(part))
        : "memory");
  }

  // Zeroes the rows from `first` on. Each warp clears those that it owns.
  __device__ void clear_rows_from(int first) {
    const int top = warp_in_warpgroup() * SIDE;
    __syncwarp();
#pragma unroll 1
    for (int row = max(first, top); row < top + SIDE; ++row) {
      Pack<unsigned short, 2>{}.store(&values[row][threadIdx.x % WARP * 2]);
    }
  }
};

// Whether this thread takes part in copying a box. One thread issues TMA for its whole warpgroup.
__device__ inline bool copies_boxes() { return leads_warpgroup(); }

// Starts a bulk copy of contiguous bytes to shared memory, which needs no tensor map.
template <typename T>
__device__ inline void bulk_load(T& target, const T& source, MBarrier& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
      :
      : "r"(shared_address(&target)), "l"(&source), "n"(sizeof(T)), "r"(shared_address(&barrier))
      : "memory");
}

// A proxy fence, which makes this thread's writes to shared memory visible to TMA. Each thread that
// wrote to a box calls it before the barrier that lets the box be stored.
__device__ inline void fence_proxy_async() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Waits until this thread's TMA stores have read their boxes, which may then be overwritten.
__device__ inline void tma_store_wait() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

// A batch of wgmma instructions is issued between `wgmma_fence` and `wgmma_commit`.
__device__ inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits for all but the last PENDING batches. The compiler may not read `accumulators` earlier.
template <int PENDING = 0, typename... Results>
__device__ inline void wgmma_wait(Results&... accumulators) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
  (accumulators.pin(), ...);
}

// wgmma's matrix descriptor for the `step`th 16 columns of adjacent boxes, or for their `step`th 16
// rows. Its fields are the swizzle mode (128 bytes), the stride between runs of eight rows, the
// stride between boxes, and the start address. The last three count units of 16 bytes.
__device__ inline u64 matrix_descriptor(const Box* boxes, int step, bool by_rows) {
  constexpr u64 SWIZZLE_128_BYTES = 1ull << 62, EIGHT_ROWS = 1024 / 16, NEXT_BOX = sizeof(Box) / 16;
  const u32 start = (shared_address(boxes) & 0x3FFFF) / 16 + step * (by_rows ? 128 : 2);
  return SWIZZLE_128_BYTES | EIGHT_ROWS << 32 | u32(NEXT_BOX << 16) + start;
}

// wgmma names every register of its accumulator, so these spell out the asm operands.
#define EIGHT(v, i)                                                                         \
  "+f"(v[i]), "+f"(v[i + 1]), "+f"(v[i + 2]), "+f"(v[i + 3]), "+f"(v[i + 4]), "+f"(v[i + 5]), \
      "+f"(v[i + 6]), "+f"(v[i + 7])
#define THIRTY_TWO(v, i) EIGHT(v, i), EIGHT(v, i + 8), EIGHT(v, i + 16), EIGHT(v, i + 24)
#define FIRST_32                                                                               \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, " \
  "%20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NEXT_32                                                                                \
  "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, " \
  "%50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"

// A warpgroup's accumulator of 64 rows by BOXES * 64 columns, with the wgmmas that add to it.
template <int BOXES>
struct WarpgroupAccumulator : Accumulator<BOXES> {
  using Accumulator<BOXES>::values;

  // The compiler does not know that wgmma is asynchronous. This emits no instruction, but keeps it
  // from moving a use of the accumulator across a wgmma fence or wait.
  __device__ void pin() {
#pragma unroll
    for (float& value : values) asm volatile("" : "+f"(value)::"memory");
  }

  // Issues `a @ b`, or with TRANSPOSES `a @ b.T`. It overwrites the accumulator, unless `adds`.
  template <bool TRANSPOSES, typename T>
  __device__ void multiply(const Box& a, const Box* b, bool adds) {
#pragma unroll
    for (int step = 0; step < BOX / SIDE; ++step) {
      const u64 left = matrix_descriptor(&a, step, false),
                right = matrix_descriptor(b, step, !TRANSPOSES);
      const int keeps = adds || step > 0;
      if constexpr (BOXES == 1) {
        MMA_FOR(T, asm volatile,
                "{ .reg .pred keeps; setp.ne.b32 keeps, %34, 0;"
                "wgmma.mma_async.sync.aligned.m64n64k16.f32",
                " {" FIRST_32 "}, %32, %33, keeps, 1, 1, 0, %35; }"
                : THIRTY_TWO(values, 0)
                : "l"(left), "l"(right), "r"(keeps), "n"(int(!TRANSPOSES)))
      } else {
        MMA_FOR(T, asm volatile,
                "{ .reg .pred keeps; setp.ne.b32 keeps, %66, 0;"
                "wgmma.mma_async.sync.aligned.m64n128k16.f32",
                " {" FIRST_32 ", " NEXT_32 "}, %64, %65, keeps, 1, 1, 0, %67; }"
                : THIRTY_TWO(values, 0), THIRTY_TWO(values, 32)
                : "l"(left), "l"(right), "r"(keeps), "n"(int(!TRANSPOSES)))
      }
    }
  }

  // Starts adding `a @ b`, where `a` is another accumulator, rounded to T and read from registers.
  // Unlike `multiply`, it begins and commits its own batch.
  template <typename T>
  __device__ void add_product(const WarpgroupAccumulator& a, const Box& b) {
    Fragment<T> fragments[4];
#pragma unroll
    for (int step = 0; step < 4; ++step) fragments[step] = a.template rounded<T>(step).opaque();
    pin();
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      const u32* own = fragments[step].pairs;
      MMA_FOR(T, asm volatile, "wgmma.mma_async.sync.aligned.m64n64k16.f32",
              " {" FIRST_32 "}, {%32, %33, %34, %35}, %36, 1, 1, 1, 1;"
              : THIRTY_TWO(values, 0)
              : "r"(own[0]), "r"(own[1]), "r"(own[2]), "r"(own[3]),
                "l"(matrix_descriptor(&b, step, true)))
    }
    wgmma_commit();
  }

  // Starts adding `a @ b`, or with TRANSPOSES_A `a.T @ b`, in a batch of its own.
  template <bool TRANSPOSES_A, typename T>
  __device__ void add_product(const Box& a, const Box& b) {
    pin();
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < BOX / SIDE; ++step) {
      MMA_FOR(T, asm volatile, "wgmma.mma_async.sync.aligned.m64n64k16.f32",
              " {" FIRST_32 "}, %32, %33, 1, 1, 1, %34, 1;"
              : THIRTY_TWO(values, 0)
              : "l"(matrix_descriptor(&a, step, TRANSPOSES_A)),
                "l"(matrix_descriptor(&b, step, true)), "n"(int(TRANSPOSES_A)))
    }
    wgmma_commit();
  }
};
