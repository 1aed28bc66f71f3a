// The ladder's CUDA rungs. They differ in how many threads own a row, and in how they reduce its maximum and sum.
#include "lab/prelude.cuh"

struct Matrix {
  const float* x;
  float* y;
  i64 rows, width;
};

// A thread's part of a row that TEAM threads own: every TEAM-th value. Each method is one pass over it.
template <int TEAM> class Part {
  const float* x;
  float* y;
  i64 first, end;

 public:
  DEVICE explicit Part(Matrix matrix) {
    const i64 row = i64(block_index()) * (THREADS / TEAM) + thread_index() / TEAM;
    x = matrix.x + row * matrix.width, y = matrix.y + row * matrix.width;
    first = thread_index() % TEAM, end = row < matrix.rows ? matrix.width : 0;
  }

  DEVICE float max() const {
    float max = -INF;
    for_each([&](i64, float value) { max = fmaxf(max, value); });
    return max;
  }

  DEVICE float sum(float max) const {
    float sum = 0.f;
    for_each([&](i64, float value) { sum += fast_exp(value - max); });
    return sum;
  }

  // Online softmax: the maximum and the sum in one pass. A single value is the state (value, 1); when it is a new
  // maximum, the merge rescales the sum.
  DEVICE SoftmaxState online() const {
    SoftmaxState state = SoftmaxState::empty();
    for_each([&](i64, float value) { state = state.merge({value, 1.f}); });
    return state;
  }

  DEVICE void write(SoftmaxState state) const {
    const Probability probability(state.nan_unless_finite());
    for_each([&](i64 i, float value) { store_global(y + i, Bits<4>{{as_bits(probability(value))}}); });
  }

 private:
  // Every rung keeps the same four loads in flight, so that none owes its speed to the compiler's unrolling.
  template <class F> DEVICE void for_each(F f) const {
    i64 i = first;
    NO_UNROLL for (; i + 3 * TEAM < end; i += 4 * TEAM) {
      float values[4];
      UNROLL for (int j = 0; j < 4; ++j) values[j] = load_read_only(x + i + j * TEAM);
      UNROLL for (int j = 0; j < 4; ++j) f(i + j * TEAM, values[j]);
    }
    NO_UNROLL for (; i < end; i += TEAM) f(i, load_read_only(x + i));
  }
};

// A tree reduction in shared memory of one value from each thread of the block, with 1 + log2(THREADS) barriers.
// Each type of `join` gets its own slots, so a second tree may start while the first is still being read.
template <class T, class Join> DEVICE T tree(T value, Join join) {
  struct Slots { T of[THREADS]; };
  T* slot = block_shared<Slots>().of;
  const int thread = thread_index();
  slot[thread] = value;
  sync_block();
  UNROLL for (int half = THREADS / 2; half > 0; half /= 2) {
    if (thread < half) slot[thread] = join(slot[thread], slot[thread + half]);
    sync_block();
  }
  return slot[0];
}

LAB_KERNEL(thread_per_row)(Matrix matrix) {
  const Part<1> row(matrix);
  const float max = row.max();
  row.write({max, row.sum(max)});
}

LAB_KERNEL(thread_per_row_online)(Matrix matrix) {
  const Part<1> row(matrix);
  row.write(row.online());
}

LAB_KERNEL(warp_per_row)(Matrix matrix) {
  const Part<32> part(matrix);
  part.write(part.online().across(Warp{}));
}

LAB_KERNEL(block_two_trees)(Matrix matrix) {
  const Part<THREADS> part(matrix);
  const float max = tree(part.max(), [](float a, float b) { return fmaxf(a, b); });
  const float sum = tree(part.sum(max), [](float a, float b) { return a + b; });
  part.write({max, sum});
}

LAB_KERNEL(block_one_tree)(Matrix matrix) {
  const Part<THREADS> part(matrix);
  part.write(tree(part.online(), [](SoftmaxState a, SoftmaxState b) { return a.merge(b); }));
}

// Not a rung: exp(x) / sum(exp(x)) as written, to show what subtracting the maximum is for.
LAB_KERNEL(without_maximum)(Matrix matrix) {
  const Part<32> part(matrix);
  part.write({0.f, Warp::sum(part.sum(0.f))});
}
