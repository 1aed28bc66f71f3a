// For an operand whose rows lie back to back, so that a block's part of it is one stretch of memory.
#pragma once
#include "rows/place.cuh"

template <int I> using Element = typename Operand<I>::Type;

// How many values lie between `address` and the next multiple of N values.
template <int N, class T> DEVICE int to_boundary(const T* address) {
  return -u32(reinterpret_cast<u64>(address)) / u32(sizeof(T)) % N;
}

// Asks the L2 cache for the stretch READ_AHEAD values further on, which a later block will want. Memory then stays busy
// while the blocks that hold the chip reduce and write.
template <int... I> DEVICE void read_ahead(const Arguments& arguments, Place place, i64 share, Indices<I...>) {
  if (sizeof...(I) == 0 || arguments.rows * arguments.width <= CACHED_VALUES || thread_index() != 0) return;
  const i64 skipped = place.part * share;
  const i64 first = place.row * arguments.width + skipped + READ_AHEAD;
  const i64 own = BLOCK_ROWS > 1 ? BLOCK_ROWS * arguments.width : lesser(share, arguments.width - skipped);
  const i64 count = lesser(own, arguments.rows * arguments.width - first);
  const auto ask = [&](auto* values) {
    constexpr int N = 16 / sizeof(*values);
    const int head = to_boundary<N>(values + first), whole = int(greater<i64>(count - head, 0)) & -N;
    if (whole > 0) prefetch(values + first + head, whole * sizeof(*values));
  };
  (ask(reinterpret_cast<Element<I>*>(arguments.data[I])), ...);
}

// Short rows of an odd width hold few whole vectors, but a block's rows together do. So they cross between global and
// shared memory as one stretch, at the same distance from a 16-byte boundary in both. Threads pick single values there.
template <int I> class Stage {
  using T = Element<I>;
  static constexpr int N = 16 / sizeof(T), VECTORS_EACH = divide_up(CHUNKS, N);
  struct Buffer { Bits<16> vectors[divide_up(THREADS * CHUNKS, N) + 1]; };

  T *global, *shared;
  int width, head, vectors, edge;

 public:
  DEVICE explicit Stage(const Arguments& arguments) : width(arguments.width) {
    const i64 first_row = i64(block_index()) * BLOCK_ROWS;
    const int count = int(lesser<i64>(arguments.rows - first_row, BLOCK_ROWS)) * width;
    global = reinterpret_cast<T*>(arguments.data[I]) + first_row * width;
    shared = reinterpret_cast<T*>(block_shared<Buffer>().vectors + 1) - to_boundary<N>(global);
    head = lesser(to_boundary<N>(global), count);
    vectors = u32(count - head) / N;
    edge = count - vectors * N;
  }

  DEVICE T* row() const { return shared + Place::row_in_block() * width; }

  // `finish_copies` and a block barrier come before any use.
  DEVICE void start_filling() const {
    for_each_piece([&](int at) { start_copy(shared + at, global + at); },
                   [&](int at) { write(shared + at, load_global<sizeof(T)>(global + at)); });
  }

  DEVICE void drain() const {
    for_each_piece([&](int at) { store_global(global + at, load_shared(shared + at)); },
                   [&](int at) { store_global(global + at, read(shared + at)); });
  }

  DEVICE static Bits<sizeof(T)> read(const T* from) { return {{*reinterpret_cast<const Word*>(from)}}; }
  DEVICE static void write(T* to, Bits<sizeof(T)> bits) { *reinterpret_cast<Word*>(to) = bits.word[0]; }

 private:
  using Word = typename Choice<sizeof(T) == 4, u32, typename Choice<sizeof(T) == 2, u16, unsigned char>::Type>::Type;

  template <class OfVector, class OfValue> DEVICE void for_each_piece(OfVector of_vector, OfValue of_value) const {
    const int thread = thread_index();
    UNROLL for (int j = 0; j < VECTORS_EACH; ++j) {
      if (thread + j * THREADS < vectors) of_vector(head + (thread + j * THREADS) * N);
    }
    if (thread < edge) of_value(thread < head ? thread : vectors * N + thread);
  }
};

template <int I> constexpr bool STAGED = Operand<I>::ACCESS == Access::staged;

template <int I> DEVICE void start_filling_stage(const Arguments& arguments) {
  if constexpr (STAGED<I>) Stage<I>(arguments).start_filling();
}

template <int... I> DEVICE void fill_stages(const Arguments& arguments, Indices<I...>) {
  (start_filling_stage<I>(arguments), ...);
  if constexpr ((STAGED<I> || ...)) finish_copies(), sync_block();
}

template <int I> DEVICE void drain_stage(const Arguments& arguments) {
  if constexpr (STAGED<I>) sync_block(), Stage<I>(arguments).drain();
}
