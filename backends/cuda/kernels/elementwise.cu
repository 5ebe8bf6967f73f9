// One element-wise op, copy or cast, over operands with any strides. elementwise.py merges their
// axes and chooses the kernel. Fused runs of ops use generated kernels instead (groups.cuh).
//
// A block takes 1,024 consecutive elements of the result, and a thread four of them. In
// `elementwise` those four lie 256 apart, so that a warp's accesses coalesce. In
// `elementwise_by_packs` they are adjacent, and move by vectorised loads and stores.
#include "operations.cuh"

constexpr int MAX_AXES = 6;
constexpr int PER_THREAD = 4;

// An array, or a number if `data` is null. Strides count elements, from the innermost axis
// outwards.
struct Operand {
  void* data;
  i64 strides[MAX_AXES];
  double real;
  i64 integer;
};

struct Operands {
  Operand out, a, b, c;
  i64 shape[MAX_AXES];
  i64 size;
};

// The type of an operand that is a number, or that the op does not have.
struct Number {};

template <typename T> constexpr bool is_array = true;
template <> constexpr bool is_array<Number> = false;

// The coordinates of an element, from its flat index in the result.
template <int AXES>
struct Position {
  i64 along[AXES];

  __device__ Position(i64 index, const Operands& all) {
#pragma unroll
    for (int axis = 0; axis < AXES - 1; ++axis) {
      // 32-bit division is several times quicker.
      const i64 outer =
          all.size >> 32 ? index / all.shape[axis] : u32(index) / u32(all.shape[axis]);
      along[axis] = index - outer * all.shape[axis];
      index = outer;
    }
    along[AXES - 1] = index;
  }

  template <typename Stored>
  __device__ Stored& in(const Operand& operand) const {
    i64 offset = 0;
#pragma unroll
    for (int axis = 0; axis < AXES; ++axis) offset += along[axis] * operand.strides[axis];
    return static_cast<Stored*>(operand.data)[offset];
  }

  template <typename T, typename Stored>
  __device__ T read(const Operand& operand) const {
    if constexpr (is_array<Stored>) {
      return T(in<Stored>(operand));
    } else {
      return is_real<T> ? T(operand.real) : T(operand.integer);
    }
  }

  // Reads PER_THREAD elements from this one on. The innermost stride must be 1, or 0 to broadcast.
  template <typename T, typename Stored>
  __device__ Pack<T, PER_THREAD> read_neighbours(const Operand& operand) const {
    Pack<T, PER_THREAD> found;
    if constexpr (is_array<Stored>) {
      if (operand.strides[0] != 0) {
        const auto stored = load<PER_THREAD>(&in<Stored>(operand));
#pragma unroll
        for (int i = 0; i < PER_THREAD; ++i) found.values[i] = T(stored.values[i]);
        return found;
      }
    }
    for (T& value : found.values) value = read<T, Stored>(operand);
    return found;
  }
};

// Computes in T. All loads come before any store, so that they are in flight together. Past the
// end, a thread repeats the last element instead of branching, and stores nothing.
template <typename Op, int AXES, typename T, typename Out, typename A, typename B, typename C>
__global__ void __launch_bounds__(BLOCK) elementwise(const __grid_constant__ Operands all) {
  wait_for_prior_grids();
  const i64 first = i64(blockIdx.x) * BLOCK * PER_THREAD + threadIdx.x;
  Out results[PER_THREAD];
#pragma unroll
  for (int i = 0; i < PER_THREAD; ++i) {
    const Position<AXES> at(min(first + i * BLOCK, all.size - 1), all);
    results[i] = Out(Op::apply(at.template read<T, A>(all.a), at.template read<T, B>(all.b),
                               at.template read<T, C>(all.c)));
  }
#pragma unroll
  for (int i = 0; i < PER_THREAD; ++i) {
    if (first + i * BLOCK < all.size) {
      Position<AXES>(first + i * BLOCK, all).template in<Out>(all.out) = results[i];
    }
  }
}

// The same, for operands whose rows are aligned to PER_THREAD elements or are broadcast.
template <typename Op, int AXES, typename T, typename Out, typename A, typename B, typename C>
__global__ void __launch_bounds__(BLOCK)
    elementwise_by_packs(const __grid_constant__ Operands all) {
  wait_for_prior_grids();
  if (global_thread() * PER_THREAD >= all.size) return;
  const Position<AXES> at(global_thread() * PER_THREAD, all);
  const auto a = at.template read_neighbours<T, A>(all.a),
             b = at.template read_neighbours<T, B>(all.b),
             c = at.template read_neighbours<T, C>(all.c);
  Pack<Out, PER_THREAD> results;
#pragma unroll
  for (int i = 0; i < PER_THREAD; ++i) {
    results.values[i] = Out(Op::apply(a.values[i], b.values[i], c.values[i]));
  }
  results.store(&at.template in<Out>(all.out));
}
