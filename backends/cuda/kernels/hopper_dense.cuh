// A 16-bit matmul for Hopper with a fused element-wise epilogue, which then costs no pass over
// memory. epilogue_source.py writes the epilogue as a struct, and a kernel that calls `matmul`.
//
// The kernel is persistent and warp-specialised, in the schedule that CUTLASS calls ping-pong. A
// block stays on its multiprocessor and works through 128 x 128 tiles of the product, with three
// warpgroups. The producer only issues TMA copies. The two consumers take alternate tiles: while
// one runs its main loop of wgmma, the other runs the epilogue of the tile that it has just
// finished.
//
//     consumer 0   | main loop 0 | epilogue 0  | main loop 2 | epilogue 2  |
//     consumer 1                 | main loop 1 | epilogue 1  | main loop 3 |      time -->
//
// The main loop steps along the inner dimension by 64, through a ring of STAGES buffers. Each stage
// has two mbarriers, `full` and `empty`. A cluster is two blocks, with one tile above the
// other. Those need the same columns of `b`, so each block loads half of them and multicasts it to
// both.
//
// TMA moves 64 x 64 boxes (boxes.cuh). A consumer holds its tile as two halves, in 128 registers of
// each thread, and has a buffer of two boxes in shared memory for each half:
//
//                   64 columns   64 columns
//                 +------------+------------+
//        half 0   |    box     |    box     |  <->  buffers[warpgroup][0]
//                 +------------+------------+
//        half 1   |    box     |    box     |  <->  buffers[warpgroup][1]
//                 +------------+------------+
//
// The epilogue takes a subtile at a time. That is a whole half, or one box of it if there are many
// matrices or a long formula. The boxes that it loads, such as an addend, arrive in the buffer
// ahead of time. The boxes that it stores overwrite them, and leave in rounds of two. Those of
// later rounds wait in registers.
//
// A gated epilogue, such as SwiGLU, combines the two halves of the product's columns. Its tile
// takes the left box from the first half and the right box from the second, and its results are one
// box wide.
//
// The source that includes this file defines `Element` as bf16 or f16, for `a`, `b` and all the
// epilogue's matrices.
#pragma once
#include "hopper.cuh"
#include "operations.cuh"

constexpr int TILE_SIDE = 2 * BOX, STAGES = 5, CLUSTER = 2, BUFFER_BOXES = 2;
// The accumulator of half a tile: 64 rows by 128 columns.
using Half = WarpgroupAccumulator<2>;
constexpr int BOX_FRAGMENTS = BOX / SIDE;

// The mbarriers that pass one epilogue buffer back and forth. In each round the producer signals
// that it is `ready`, and then the consumer signals that it has `written` its results there.
struct Handover {
  MBarrier ready, written;
};

struct Shared {
  struct Stage {
    Box a[2], b[2];
  } stages[STAGES];
  // Both are indexed by consumer, and then by half.
  Box buffers[2][2][BUFFER_BOXES];
  Handover handovers[2][2];
  // `turn` makes the consumers run their main loops alternately.
  MBarrier full[STAGES], empty[STAGES], turn[2];
};

// Where the column sums of a stored matrix are added. With a pitch other than 0, each row of tiles
// has sums of its own.
struct ColumnSums {
  float* sums;
  i64 pitch;
};

// The kernel's argument, as epilogues.py packs it. The epilogue's matrices are `height` x `width`.
template <typename Epilogue>
struct Problem {
  // How many boxes wide a subtile is, and how many subtiles a half has.
  static constexpr int BOXES = Epilogue::SUBTILE_BOXES, SUBTILES = Epilogue::GATED ? 1 : 2 / BOXES;
  static constexpr int TILE_WIDTH = SUBTILES * BOXES * BOX;
  // The boxes that one subtile loads and stores. They are numbered by matrix, then left to right.
  static constexpr int LOADED = Epilogue::LOADS * BOXES, STORED = Epilogue::STORES * BOXES;
  static constexpr int ROUNDS = (STORED + BUFFER_BOXES - 1) / BUFFER_BOXES;
  static_assert(LOADED <= BUFFER_BOXES && !(Epilogue::GATED && BOXES > 1));

  // The matrices that are loaded come first, and then those that are stored.
  TensorMap a, b, matrices[Epilogue::LOADS + Epilogue::STORES];
  // An entry is used only if the matrix's bit is set in `Epilogue::SUMMED`.
  ColumnSums column_sums[Epilogue::STORES];
  int height, inner, width;
  alignas(8) Epilogue epilogue;

  // The tile scheduler: gives the corner of this block's `turn`th tile, or a negative row if there
  // is none. Both blocks of a cluster get equally many, even if the lower lies past the last row,
  // because each needs the other's multicast.
  __device__ Corner corner(int turn) const {
    const int across = (width + TILE_WIDTH - 1) / TILE_WIDTH;
    const int index = (turn * gridDim.x + blockIdx.x) / CLUSTER;
    const int top = index / across * CLUSTER * TILE_SIDE;
    const int row = top + int(blockIdx.x % CLUSTER) * TILE_SIDE;
    return {top < height ? row : -1, index % across * TILE_WIDTH};
  }

  // The corner of a consumer's `count`th subtile, counting only the upper halves of its tiles.
  __device__ Corner subtile_corner(int warpgroup, int count) const {
    const Corner tile = corner(warpgroup + 2 * (count / SUBTILES));
    return {tile.row, tile.column + count % SUBTILES * BOX};
  }
};

// The producer's side of the main loop: one thread refills each stage as soon as it is empty.
template <typename Epilogue>
__device__ inline void load_stages(Shared& shared, const Problem<Epilogue>& problem) {
  const int own = blockIdx.x % CLUSTER;
  Corner tile;
  for (int turn = 0, count = 0; (tile = problem.corner(turn)).row >= 0; ++turn) {
    for (int inner = 0; inner < problem.inner; inner += BOX, ++count) {
      auto& stage = shared.stages[count % STAGES];
      MBarrier& full = shared.full[count % STAGES];
      shared.empty[count % STAGES].wait(count / STAGES - 1);
      // This includes the box of `b` that the other block of the cluster multicasts.
      full.arrive_expect_tx(sizeof(stage));
      stage.a[0].load(problem.a, {tile.row, inner}, full);
      stage.a[1].load(problem.a, {tile.row + BOX, inner}, full);
      const int column = tile.column + own * (Epilogue::GATED ? problem.width : BOX);
      const Corner at = Epilogue::TRANSPOSED ? Corner{column, inner} : Corner{inner, column};
      stage.b[own].load_multicast(problem.b, at, full);
    }
  }
}

// The producer's side of the epilogue: for each consumer, one thread loads and stores its boxes.
template <typename Epilogue>
__device__ inline void serve_buffers(Shared& shared, const Problem<Epilogue>& problem,
                                     int warpgroup) {
  using P = Problem<Epilogue>;
  const auto corner_of = [](Corner subtile, int half, int box) {
    return Corner{subtile.row + half * BOX, subtile.column + box % P::BOXES * BOX};
  };
  const auto hand_over = [&](int half, Corner subtile, bool is_first_round) {
    const bool loads = P::LOADED > 0 && is_first_round && subtile.row >= 0;
    MBarrier& ready = shared.handovers[warpgroup][half].ready;
    ready.arrive_expect_tx(loads ? P::LOADED * sizeof(Box) : 0);
    for (int box = 0; loads && box < P::LOADED; ++box) {
      const TensorMap& matrix = problem.matrices[box / P::BOXES];
      shared.buffers[warpgroup][half][box].load(matrix, corner_of(subtile, half, box), ready);
    }
  };
  Corner subtile = problem.subtile_corner(warpgroup, 0);
  for (int half = 0; half < 2; ++half) hand_over(half, subtile, true);
  for (int round = 0; subtile.row >= 0; ++round) {
    const bool is_last = round % P::ROUNDS == P::ROUNDS - 1;
    const Corner next =
        is_last ? problem.subtile_corner(warpgroup, round / P::ROUNDS + 1) : subtile;
    for (int half = 0; half < 2; ++half) {
      shared.handovers[warpgroup][half].written.wait(round);
      for (int i = 0; i < BUFFER_BOXES; ++i) {
        const int box = round % P::ROUNDS * BUFFER_BOXES + i;
        if (box >= P::STORED) break;
        const TensorMap& matrix = problem.matrices[Epilogue::LOADS + box / P::BOXES];
        shared.buffers[warpgroup][half][i].store(matrix, corner_of(subtile, half, box));
      }
      tma_store_wait();
      hand_over(half, next, is_last);
    }
    subtile = next;
  }
}

// A consumer's main loop. It releases a stage to both blocks of the cluster, since both write to
// it.
template <bool TRANSPOSED>
__device__ inline void multiply_tile(Shared& shared, Half (&halves)[2], int turn, int steps) {
  const auto release = [&](int count) {
    if (threadIdx.x % WARP < CLUSTER) shared.empty[count % STAGES].arrive_in(threadIdx.x % WARP);
  };
  const int first = turn * steps, warpgroup = turn % 2;
  for (Half& half : halves) half.pin();
  shared.turn[warpgroup].wait((turn + 1) / 2 - 1);
  int count = first;
  // With a loop that might not run at all, the compiler would copy the accumulators.
  do {
    const auto& stage = shared.stages[count % STAGES];
    shared.full[count % STAGES].wait(count / STAGES);
    wgmma_fence();
    halves[0].multiply<TRANSPOSED, Element>(stage.a[0], stage.b, true);
    halves[1].multiply<TRANSPOSED, Element>(stage.a[1], stage.b, true);
    wgmma_commit();
    // One batch of wgmma stays in flight, so it is the stage before this one that is now free.
    wgmma_wait<1>();
    if (count > first) release(count - 1);
  } while (++count < first + steps);
  shared.turn[1 - warpgroup].arrive();
  wgmma_wait(halves[0], halves[1]);
  release(count - 1);
}

// A lane's eight values of a fragment, in any type and unpacked.
template <typename T>
struct Eight {
  T values[8];

  __device__ T operator[](int i) const { return values[i]; }

  template <typename Value>
  __device__ static Eight of(Value value) {
    Eight eight;
#pragma unroll
    for (int i = 0; i < 8; ++i) eight.values[i] = value(i);
    return eight;
  }
};

// Two adjacent elements, moved by one load.
template <typename T>
struct alignas(2 * sizeof(T)) Pair {
  T values[2];

  __device__ T operator[](int i) const { return values[i]; }
};

// A 16-bit pair is one word, so that it takes one register, and one instruction to widen each half.
template <>
struct Pair<Element> {
  u32 bits;

  __device__ float operator[](int i) const { return Element::from_pair(bits, i); }
};

// A lane's share of a vector with a value for each column, such as a bias.
template <typename T, int FRAGMENTS>
struct ColumnValues {
  Pair<T> pairs[2 * FRAGMENTS];

  __device__ auto operator()(int fragment, int i) const {
    return pairs[2 * fragment + i / 4][i % 2];
  }
};

// A lane's share of a vector with a value for each row.
template <typename T>
struct RowValues {
  T values[2];

  __device__ T operator()(int, int i) const { return values[Half::half(i)]; }
};

// The indices of a lane's elements, which dropout hashes. Each is a compile-time constant away from
// the first of its row, so only those two need registers.
template <i64 COLUMN_STRIDE>
struct Indices {
  RowValues<i64> firsts;

  __device__ i64 operator()(int fragment, int i) const {
    return firsts(fragment, i) + (fragment * SIDE + i / 4 * 8 + i % 2) * COLUMN_STRIDE;
  }
};

// What a generated epilogue reads and writes. Stores overwrite the loaded boxes, so for each
// fragment it must make all its loads before any store.
template <typename Epilogue>
struct Subtile {
  using P = Problem<Epilogue>;
  static constexpr int FRAGMENTS = P::BOXES * BOX_FRAGMENTS;

  const P& problem;
  const Corner corner;
  const float* const accumulators;
  Box* const buffer;
  // Registers for the results that do not fit in the buffer, until their round comes.
  Fragment<Element> (&waiting)[P::STORED][BOX_FRAGMENTS];

  // A lane holds two rows, and a pair of columns in every eight.
  __device__ int row(int which) const { return corner.row + Half::row(which); }
  __device__ int column(int pair) const { return corner.column + Half::column(4 * pair); }

  // The lane's eight sums of a fragment. `side` is 1 for the second half of a gated product.
  __device__ const float* product(int side, int fragment) const {
    return accumulators + 8 * (side * BOX_FRAGMENTS + fragment);
  }

  template <typename T>
  __device__ ColumnValues<T, FRAGMENTS> per_column(const T* vector) const {
    ColumnValues<T, FRAGMENTS> own;
#pragma unroll
    for (int pair = 0; pair < 2 * FRAGMENTS; ++pair) {
      const auto* values = reinterpret_cast<const Pair<T>*>(vector + column(pair));
      own.pairs[pair] = column(pair) < problem.width ? *values : Pair<T>{};
    }
    return own;
  }

  template <typename T>
  __device__ RowValues<T> per_row(const T* vector, i64 stride) const {
    const auto of = [&](int at) { return at < problem.height ? vector[at * stride] : T{}; };
    return {{of(row(0)), of(row(1))}};
  }

  template <i64 COLUMN_STRIDE>
  __device__ Indices<COLUMN_STRIDE> indices(i64 start, i64 row_stride) const {
    const i64 left = start + column(0) * COLUMN_STRIDE;
    return {{{left + row(0) * row_stride, left + row(1) * row_stride}}};
  }

  __device__ Fragment<Element> load(int matrix, int fragment) const {
    const Box& box = buffer[matrix * P::BOXES + fragment / BOX_FRAGMENTS];
    return box.read<Element>(fragment % BOX_FRAGMENTS);
  }

  __device__ void store(int matrix, int fragment, const Fragment<Element>& values) const {
    const int box = matrix * P::BOXES + fragment / BOX_FRAGMENTS;
    if (box < BUFFER_BOXES) {
      buffer[box].write(fragment % BOX_FRAGMENTS, values);
    } else {
      waiting[box][fragment % BOX_FRAGMENTS] = values;
    }
  }

  // Moves the results of a later round from registers to the buffer.
  __device__ void write_waiting(int round) const {
#pragma unroll
    for (int i = 0; i < BUFFER_BOXES; ++i) {
      const int box = round * BUFFER_BOXES + i;
#pragma unroll
      for (int fragment = 0; box < P::STORED && fragment < BOX_FRAGMENTS; ++fragment) {
        buffer[i].write(fragment, waiting[box][fragment]);
      }
    }
  }

  // Sums the columns of what this round put in the buffer, as the gradient of a bias needs.
  __device__ void add_column_sums(int round) const {
    const int first = round * BUFFER_BOXES;
    const auto is_summed = [&](int i) { return Epilogue::SUMMED >> (first + i) / P::BOXES & 1; };
    const int rows = problem.height - corner.row;
    if (!(is_summed(0) || is_summed(1)) || rows <= 0) return;
    // TMA does not store the rows past the end, but they would count in these sums.
    if (rows < BOX) {
      for (int i = 0; i < BUFFER_BOXES; ++i) buffer[i].clear_rows_from(rows);
    }
    sync_warpgroup();
#pragma unroll
    for (int i = 0; i < BUFFER_BOXES; ++i) {
      if (!is_summed(i)) continue;
      const int left = corner.column + (first + i) % P::BOXES * BOX;
      const auto [sums, pitch] = problem.column_sums[(first + i) / P::BOXES];
      float* own = sums + corner.row / TILE_SIDE * pitch + left;
      buffer[i].template add_columns_to<Element>(own, problem.width - left);
    }
  }
};

// A consumer warpgroup: runs the main loop and then the epilogue, for every second tile of the
// block.
template <typename Epilogue>
__device__ inline void consume(Shared& shared, const Problem<Epilogue>& problem, int warpgroup) {
  using P = Problem<Epilogue>;
  Corner tile;
  for (int turn = warpgroup, rounds = 0; (tile = problem.corner(turn)).row >= 0; turn += 2) {
    Half halves[2] = {};
    multiply_tile<Epilogue::TRANSPOSED>(shared, halves, turn, (problem.inner + BOX - 1) / BOX);
#pragma unroll 1
    for (int across = 0; across < P::SUBTILES; ++across, rounds += P::ROUNDS) {
      Fragment<Element> waiting[2][P::STORED][BOX_FRAGMENTS];
#pragma unroll
      for (int round = 0; round < P::ROUNDS; ++round) {
        // The halves alternate, so that one is worked on while TMA serves the other.
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const Corner corner{tile.row + half * BOX, tile.column + across * BOX};
          const Subtile<Epilogue> subtile{problem, corner, halves[half].values,
                                          shared.buffers[warpgroup][half], waiting[half]};
          Handover& handover = shared.handovers[warpgroup][half];
          handover.ready.wait(rounds + round);
          if (round == 0) {
            problem.epilogue(subtile);
          } else {
            subtile.write_waiting(round);
          }
          subtile.add_column_sums(round);
          fence_proxy_async();
          handover.written.arrive();
        }
      }
      // Registers cannot be indexed at run time. So the right boxes move to the left ones'
      // registers, and the same code serves both subtiles.
#pragma unroll
      for (int i = 0; i < Half::SIZE / 2; ++i) {
        for (Half& half : halves) half[i] = half[i + Half::SIZE / 2];
      }
    }
  }
}

// The body of the kernel. It needs blocks of three warpgroups, in clusters of CLUSTER.
template <typename Epilogue>
__device__ inline void matmul(const Problem<Epilogue>& problem) {
  Shared& shared = shared_memory_as<Shared>();
  if (threadIdx.x < STAGES) {
    shared.full[threadIdx.x].init(1);
    // A stage is empty when each warp of one consumer has released it, in both blocks.
    shared.empty[threadIdx.x].init(CLUSTER * WARPGROUP / WARP);
  }
  if (threadIdx.x < 4) {
    shared.handovers[threadIdx.x / 2][threadIdx.x % 2].ready.init(1);
    shared.handovers[threadIdx.x / 2][threadIdx.x % 2].written.init(WARPGROUP);
  }
  if (threadIdx.x < 2) shared.turn[threadIdx.x].init(WARPGROUP);
  sync_cluster();
  wait_for_prior_grids();
  // The shuffle tells the compiler that all lanes of a warp have the same value.
  const int warpgroup = __shfl_sync(ALL_LANES, threadIdx.x / WARPGROUP, 0);
  if (warpgroup == 2) {
    // The producer needs few registers, and gives the rest to the consumers.
    lower_registers_to<40>();
    if (threadIdx.x % WARP == 0) {
      if (warp_in_warpgroup() < 2) serve_buffers(shared, problem, warp_in_warpgroup());
      if (warp_in_warpgroup() == 2) load_stages(shared, problem);
    }
  } else {
    raise_registers_to<232>();
    consume(shared, problem, warpgroup);
  }
  // Neither block may exit while the other can still signal its mbarriers.
  sync_cluster();
}
