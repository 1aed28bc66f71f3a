// Prefetching and staging for dense operands. A dense operand is contiguous across rows, so a block's part of it is one
// contiguous range of memory.
#pragma once
#include "rows/place.cuh"

template <int I> using Element = typename Operand<I>::Type;

// How many values lie between `address` and the next multiple of N values.
template <int N, class T> DEVICE int to_boundary(const T* address) {
  return -u32(reinterpret_cast<u64>(address)) / u32(sizeof(T)) % N;
}

// Prefetches into the L2 cache the range that lies READ_AHEAD values past this block's own, for a later block to use.
// This keeps memory busy while the resident blocks reduce and write.
template <int... I> DEVICE void read_ahead(const Arguments& arguments, Place place, i64 share, Indices<I...>) {
  if (sizeof...(I) == 0 || arguments.rows * arguments.width <= CACHED_VALUES || thread_index() != 0) return;
  const i64 skipped = place.part * share;
  const i64 first = place.row * arguments.width + skipped + READ_AHEAD;
  const i64 own = BLOCK_ROWS > 1 ? BLOCK_ROWS * arguments.width : lesser(share, arguments.width - skipped);
  const i64 count = lesser(own, arguments.rows * arguments.width - first);
  const auto prefetch_input = [&](auto* values) {
    constexpr int N = 16 / sizeof(*values);
    const int head = to_boundary<N>(values + first), whole = int(greater<i64>(count - head, 0)) & -N;
    if (whole > 0) prefetch(values + first + head, whole * sizeof(*values));
  };
  (prefetch_input(reinterpret_cast<Element<I>*>(arguments.data[I])), ...);
}

// A staging buffer in shared memory. A short row of an odd width holds few whole vectors, but all the rows of a block
// together hold many. So they are copied between global and shared memory as one contiguous range, which has the same
// offset from a 16-byte boundary in both. Threads then access single values in shared memory.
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

  // Call `finish_copies` and then a block barrier before reading the buffer.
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

  template <class OnVector, class OnValue> DEVICE void for_each_piece(OnVector on_vector, OnValue on_value) const {
    const int thread = thread_index();
    UNROLL for (int j = 0; j < VECTORS_EACH; ++j) {
      if (thread + j * THREADS < vectors) on_vector(head + (thread + j * THREADS) * N);
    }
    if (thread < edge) on_value(thread < head ? thread : vectors * N + thread);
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
