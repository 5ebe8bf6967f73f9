// Tensor-core fragments: 16 x 16 matrices spread over the registers of one warp, with ldmatrix to
// load them and mma.sync to multiply them. That works for f16 from sm_75 on, and bf16 from sm_80.
//
// A fragment has four 8 x 8 quarters. In each quarter, a lane holds one pair of adjacent
// values, packed into one register:
//
//          the fragment                 which lane holds each pair of a quarter
//          columns 0-7  columns 8-15    columns   0-1  2-3  4-5  6-7
//         +------------+------------+     row 0     0    1    2    3
//     0-7 |  pairs[0]  |  pairs[2]  |     row 1     4    5    6    7
//         +------------+------------+      ...
//    8-15 |  pairs[1]  |  pairs[3]  |     row 7    28   29   30   31
//         +------------+------------+
//
// So a lane has eight values, in two rows that are 8 apart, and four adjacent lanes share a row.
// This is the layout of the A operand of mma.m16n8k16. The float32 accumulator has the same layout,
// so one product can be rounded and fed to the next without leaving its registers.
#pragma once
#include "common.cuh"

constexpr int SIDE = 16;

__device__ inline u32 shared_address(const void* pointer) {
  return u32(__cvta_generic_to_shared(pointer));
}

// Where this lane's `pair`, from 0 to 3, starts within a fragment.
__device__ inline int row_of(int pair) { return threadIdx.x % WARP / 4 + pair % 2 * 8; }
__device__ inline int column_of(int pair) { return threadIdx.x % 4 * 2 + pair / 2 * 8; }

// One lane's share of a 16 x 16 fragment of T.
template <typename T>
struct Fragment {
  u32 pairs[4];

  __device__ float operator[](int i) const { return T::from_pair(pairs[i / 2], i % 2); }

  // Rounds value(i) to T, for each of the lane's eight elements.
  template <typename Value>
  __device__ static Fragment of(Value value) {
    Fragment fragment;
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      const float high = value(2 * pair + 1);
      fragment.pairs[pair] = T::pair(value(2 * pair), high);
    }
    return fragment;
  }

  __device__ static Fragment from_shared(const T* corner, int pitch) {
    return from_lanes(lane_address(corner, pitch));
  }

  // ldmatrix. Each lane gives the shared-memory address of one row of one quarter.
  __device__ static Fragment from_lanes(u32 address) {
    Fragment fragment;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(fragment.pairs[0]), "=r"(fragment.pairs[1]), "=r"(fragment.pairs[2]),
                   "=r"(fragment.pairs[3])
                 : "r"(address)
                 : "memory");
    return fragment;
  }

  __device__ static Fragment transposed_from_shared(const T* corner, int pitch) {
    return transposed_from_lanes(lane_address(corner, pitch));
  }

  // ldmatrix.trans transposes each quarter, so the two off the diagonal must also change places.
  __device__ static Fragment transposed_from_lanes(u32 address) {
    Fragment fragment;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(fragment.pairs[0]), "=r"(fragment.pairs[2]), "=r"(fragment.pairs[1]),
                   "=r"(fragment.pairs[3])
                 : "r"(address)
                 : "memory");
    return fragment;
  }

  // The same values, behind an optimisation barrier. The compiler must then recompute whatever it
  // had derived from them, instead of keeping that in registers.
  __device__ Fragment opaque() const {
    Fragment fragment = *this;
#pragma unroll
    for (u32& pair : fragment.pairs) asm volatile("" : "+r"(pair));
    return fragment;
  }

  __device__ void to_shared(T* corner, int pitch) const {
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      *reinterpret_cast<u32*>(corner + row_of(pair) * pitch + column_of(pair)) = pairs[pair];
    }
  }

 private:
  // The address that this lane gives ldmatrix: lanes 0-15 name the rows of the left two quarters,
  // and lanes 16-31 those of the right two.
  __device__ static u32 lane_address(const T* corner, int pitch) {
    const int lane = threadIdx.x % WARP;
    return shared_address(corner + lane % SIDE * pitch + lane / SIDE * 8);
  }
};

// Emits an mma or wgmma instruction for operands of T. The text of an asm statement must be a
// literal, so only a macro can vary it.
#define MMA_FOR(T, ASM, start, ...)      \
  if constexpr (is_bf16<T>) {            \
    ASM(start ".bf16.bf16" __VA_ARGS__); \
  } else {                               \
    ASM(start ".f16.f16" __VA_ARGS__);   \
  }

// One lane's share of a 16 x 16 float32 accumulator.
struct WarpAccumulator {
  float values[8];

  // Adds a @ b.T. One mma.sync gives 8 columns of the result, so each half takes its own.
  template <typename T>
  __device__ void add_product(const Fragment<T>& a, const Fragment<T>& b) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float* own = values + 4 * half;
#if __CUDA_ARCH__ >= 800
      MMA_FOR(T, asm, "mma.sync.aligned.m16n8k16.row.col.f32",
              ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
              : "+f"(own[0]), "+f"(own[1]), "+f"(own[2]), "+f"(own[3])
              : "r"(a.pairs[0]), "r"(a.pairs[1]), "r"(a.pairs[2]), "r"(a.pairs[3]),
                "r"(b.pairs[half]), "r"(b.pairs[half + 2]))
#else
      // Turing's mma has k = 8, so it takes the left quarters, and then the right ones.
#pragma unroll
      for (int left = 0; left < 4; left += 2) {
        MMA_FOR(T, asm, "mma.sync.aligned.m16n8k8.row.col.f32",
                ".f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                : "+f"(own[0]), "+f"(own[1]), "+f"(own[2]), "+f"(own[3])
                : "r"(a.pairs[left]), "r"(a.pairs[left + 1]), "r"(b.pairs[half + left]))
      }
#endif
    }
  }

  template <typename T>
  __device__ Fragment<T> rounded() const {
    return Fragment<T>::of([&](int i) { return values[i]; });
  }
};

// One warp's 16 rows of a matrix N wide, as a row of fragments that is padded with zeros.
template <typename T, int N>
struct Rows {
  static constexpr int FRAGMENTS = (N + SIDE - 1) / SIDE, PADDED = FRAGMENTS * SIDE;
  // The row pitch in shared memory. The eight spare elements avoid bank conflicts between rows.
  static constexpr int PITCH = PADDED + 8;
  Fragment<T> fragments[FRAGMENTS];

  // Loads the rows from `top` on, of a packed matrix in global memory that has `rows` in all.
  __device__ static Rows of(const T* matrix, i64 top, i64 rows) {
    Rows found = {};
    each_pair(top, rows, [&](int fragment, int pair, i64 at, bool has_second) {
      if constexpr (N % 2 == 0) {
        found.fragments[fragment].pairs[pair] = *reinterpret_cast<const u32*>(matrix + at);
      } else {
        const u32 second = has_second ? matrix[at + 1].bits : 0;
        found.fragments[fragment].pairs[pair] = matrix[at].bits | second << 16;
      }
    });
    return found;
  }

  __device__ void store(T* matrix, i64 top, i64 rows) const {
    each_pair(top, rows, [&](int fragment, int pair, i64 at, bool has_second) {
      const u32 both = fragments[fragment].pairs[pair];
      if constexpr (N % 2 == 0) {
        *reinterpret_cast<u32*>(matrix + at) = both;
      } else {
        matrix[at].bits = both & 0xFFFF;
        if (has_second) matrix[at + 1].bits = both >> 16;
      }
    });
  }

  __device__ void to_shared(T* matrix, int top) const {
#pragma unroll
    for (int fragment = 0; fragment < FRAGMENTS; ++fragment) {
      fragments[fragment].to_shared(matrix + top * PITCH + fragment * SIDE, PITCH);
    }
  }

 private:
  // Visits each of this lane's pairs that starts inside the matrix.
  template <typename Visit>
  __device__ static void each_pair(i64 top, i64 rows, Visit visit) {
#pragma unroll
    for (int fragment = 0; fragment < FRAGMENTS; ++fragment) {
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        const i64 row = top + row_of(pair);
        const int column = fragment * SIDE + column_of(pair);
        if (row < rows && column < N) visit(fragment, pair, row * N + column, column + 1 < N);
      }
    }
  }
};
