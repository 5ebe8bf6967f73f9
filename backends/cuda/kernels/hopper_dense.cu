// Matrix products that end in an activation, or in its backward, which then costs no pass over
// memory. A block stays on its multiprocessor, where two groups take turns at 128 x 128 patches of
// the result: one multiplies while the other finishes its last patch. A third group only copies.
// Blocks work in pairs, one patch above the other, and each loads half of their weights for both.
#include "activations.cuh"
#include "hopper.cuh"

constexpr int PATCH = 2 * BOX, PARTS = PATCH / SIDE, STAGES = 5, PAIR = 2;
// The upper or lower rows of a patch.
using Half = GroupSums<2>;

// The way between global memory and one half of a group's patch. Each result is a round.
struct Door {
  Barrier ready, written;
};

struct Shared {
  struct Stage {
    Box rows[2], weights[2];
  } stages[STAGES];
  // By group and half.
  Box boxes[2][2][2];
  Door doors[2][2];
  Barrier filled[STAGES], emptied[STAGES], turn[2];
};

// A kernel stores `result`; and then, if it has two, `extra`. Backward also loads `x`.
struct Product {
  TensorMap rows, weights, result, extra, x;
  int row_count, inner, width;

  // Of the block's `turn`th patch. With none left, the row is negative.
  __device__ Corner corner(int turn) const {
    const int across = (width + PATCH - 1) / PATCH, index = (turn * gridDim.x + blockIdx.x) / PAIR;
    const int top = index / across * PAIR * PATCH;
    return {top < row_count ? top + int(blockIdx.x % PAIR) * PATCH : -1, index % across * PATCH};
  }
};

__device__ inline void sync_pair() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

template <bool BACKWARD>
__device__ inline void load_stages(Shared& shared, const Product& product) {
  const int own = blockIdx.x % PAIR;
  Corner patch;
  for (int turn = 0, count = 0; (patch = product.corner(turn)).row >= 0; ++turn) {
    for (int inner = 0; inner < product.inner; inner += BOX, ++count) {
      auto& stage = shared.stages[count % STAGES];
      Barrier& filled = shared.filled[count % STAGES];
      shared.emptied[count % STAGES].wait(count / STAGES - 1);
      filled.announce(sizeof(stage));
      stage.rows[0].load(product.rows, {patch.row, inner}, filled);
      stage.rows[1].load(product.rows, {patch.row + BOX, inner}, filled);
      const int column = patch.column + own * BOX;
      const Corner at = BACKWARD ? Corner{column, inner} : Corner{inner, column};
      stage.weights[own].load_for_pair(product.weights, at, filled);
    }
  }
}

template <bool BACKWARD, int RESULTS>
__device__ inline void serve_doors(Shared& shared, const Product& product, int group) {
  const auto open = [&](int half, Corner patch, bool loads) {
    Barrier& ready = shared.doors[group][half].ready;
    ready.announce(loads ? 2 * sizeof(Box) : 0);
    for (int i = 0; loads && i < 2; ++i) {
      const Corner at{patch.row + half * BOX, patch.column + i * BOX};
      shared.boxes[group][half][i].load(product.x, at, ready);
    }
  };
  Corner patch = product.corner(group);
  for (int half = 0; half < 2; ++half) open(half, patch, BACKWARD && patch.row >= 0);
  for (int round = 0; patch.row >= 0; ++round) {
    const bool is_last = round % RESULTS == RESULTS - 1;
    const Corner next = is_last ? product.corner(group + 2 * (round / RESULTS + 1)) : patch;
    for (int half = 0; half < 2; ++half) {
      shared.doors[group][half].written.wait(round);
      for (int i = 0; i < 2; ++i) {
        const Corner at{patch.row + half * BOX, patch.column + i * BOX};
        shared.boxes[group][half][i].store(round % RESULTS == 0 ? product.result : product.extra, at);
      }
      finish_stores();
      open(half, next, BACKWARD && is_last && next.row >= 0);
    }
    patch = next;
  }
}

template <bool BACKWARD>
__device__ inline void multiply_patch(Shared& shared, Half (&halves)[2], int turn, int steps) {
  const auto release = [&](int count) {
    if (threadIdx.x % WARP < PAIR) shared.emptied[count % STAGES].arrive_in(threadIdx.x % WARP);
  };
  const int first = turn * steps, group = turn % 2;
  for (Half& half : halves) half.pin();
  shared.turn[group].wait((turn + 1) / 2 - 1);
  int count = first;
  // With a loop that might not run at all, the compiler would copy the sums.
  do {
    const auto& stage = shared.stages[count % STAGES];
    shared.filled[count % STAGES].wait(count / STAGES);
    begin_products();
    halves[0].multiply<BACKWARD>(stage.rows[0], stage.weights, true);
    halves[1].multiply<BACKWARD>(stage.rows[1], stage.weights, true);
    commit_products();
    finish_products<1>();
    if (count > first) release(count - 1);
  } while (++count < first + steps);
  shared.turn[1 - group].arrive();
  finish_products(halves[0], halves[1]);
  release(count - 1);
}

struct Tiles {
  Tile result, extra;
};

// `Ending` is made for each half of a patch. Its `transform` takes eight sums, and its `inspect`
// sees the boxes of the result.
template <typename Ending, bool BACKWARD, int RESULTS, typename Bias>
__device__ inline void compute_patches(Shared& shared, const Product& product, int group, Bias bias) {
  for (int turn = group, round = 0; product.corner(turn).row >= 0; turn += 2, round += RESULTS) {
    const int column = product.corner(turn).column;
    Half halves[2] = {};
    multiply_patch<BACKWARD>(shared, halves, turn, (product.inner + BOX - 1) / BOX);
    const auto through_door = [&](int half, int result, auto write) {
      Door& door = shared.doors[group][half];
      door.ready.wait(round + result);
      write(shared.boxes[group][half]);
      show_to_copy_engine();
      door.written.arrive();
    };
    Tile extras[2][PARTS];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      through_door(half, 0, [&](Box* boxes) {
        // With its loads any earlier, the compiler would work out both halves before it stored one.
        const Ending ending(bias, column, product.width);
#pragma unroll
        for (int part = 0; part < PARTS; ++part) {
          const Tiles tiles = ending.transform(&halves[half][8 * part], boxes[part / 4], part);
          boxes[part / 4].write(part % 4, tiles.result);
          extras[half][part] = tiles.extra;
        }
        ending.inspect(boxes);
      });
    }
#pragma unroll
    for (int half = 0; RESULTS == 2 && half < 2; ++half) {
      through_door(half, 1, [&](Box* boxes) {
#pragma unroll
        for (int part = 0; part < PARTS; ++part) boxes[part / 4].write(part % 4, extras[half][part]);
      });
    }
  }
}

template <typename Ending, bool BACKWARD, int RESULTS, typename Bias>
__device__ inline void run(const Product& product, Bias bias) {
  Shared& shared = shared_memory_as<Shared>();
  if (threadIdx.x < STAGES) {
    shared.filled[threadIdx.x].init(1);
    shared.emptied[threadIdx.x].init(PAIR * GROUP / WARP);
  }
  if (threadIdx.x < 4) {
    shared.doors[threadIdx.x / 2][threadIdx.x % 2].ready.init(1);
    shared.doors[threadIdx.x / 2][threadIdx.x % 2].written.init(GROUP);
  }
  if (threadIdx.x < 2) shared.turn[threadIdx.x].init(GROUP);
  sync_pair();
  // The shuffle tells the compiler that a warp's lanes agree.
  const int group = __shfl_sync(ALL_LANES, threadIdx.x / GROUP, 0);
  if (group == 2) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (threadIdx.x % WARP == 0) {
      if (warp_in_group() < 2) serve_doors<BACKWARD, RESULTS>(shared, product, warp_in_group());
      if (warp_in_group() == 2) load_stages<BACKWARD>(shared, product);
    }
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    compute_patches<Ending, BACKWARD, RESULTS>(shared, product, group, bias);
  }
  // Neither block may leave while the other still signals to it.
  sync_pair();
}

template <typename Activation>
struct Forward {
  Pack<bf16, 2> biases[PATCH / 8];

  __device__ Forward(const bf16* bias, int first_column, int width) {
#pragma unroll
    for (int i = 0; i < PATCH / 8; ++i) {
      const int column = first_column + Half::column(4 * i);
      biases[i] = bias != nullptr && column < width ? load<2>(bias + column) : Pack<bf16, 2>{};
    }
  }

  __device__ Tiles transform(const float* sums, const Box&, int part) const {
    const Tile x = Tile::of([&](int i) { return sums[i] + biases[2 * part + i / 4][i % 2]; });
    return {Tile::of([&](int i) { return Activation::template forward<bf16>(x[i]); }), x};
  }

  __device__ void inspect(const Box*) const {}
};

template <typename Activation>
struct Backward {
  float* bias_grad;
  int first_column, width;

  __device__ Backward(float* bias_grad, int first_column, int width)
      : bias_grad(bias_grad), first_column(first_column), width(width) {}

  __device__ Tiles transform(const float* sums, const Box& box, int part) const {
    const Tile x = box.read(part % 4);
    return {Tile::of([&](int i) { return Activation::template backward<bf16>(sums[i], x[i]); }),
            Tile::of([&](int i) { return Activation::template forward<bf16>(x[i]); })};
  }

  __device__ void inspect(const Box* boxes) const {
    if (bias_grad == nullptr) return;
    sync_group();
#pragma unroll
    for (int column = first_column, i = 0; i < 2; ++i, column += BOX) {
      boxes[i].add_columns_to(bias_grad + column, width - column);
    }
  }
};

// The result is the activation of `rows @ weights + bias`, and the extra one is that sum.
template <typename Activation, int RESULTS>
__global__ void __cluster_dims__(PAIR, 1, 1) __launch_bounds__(3 * GROUP, 1)
    linear_activation(const __grid_constant__ Product product, const bf16* bias) {
  run<Forward<Activation>, false, RESULTS>(product, bias);
}

// The result is `rows @ weights.T` taken back through the activation of `x`, and its rows are added
// to `bias_grad`, if there is one. The extra one is the activation of `x`.
template <typename Activation, int RESULTS>
__global__ void __cluster_dims__(PAIR, 1, 1) __launch_bounds__(3 * GROUP, 1)
    linear_activation_backward(const __grid_constant__ Product product, float* bias_grad) {
  run<Backward<Activation>, true, RESULTS>(product, bias_grad);
}
