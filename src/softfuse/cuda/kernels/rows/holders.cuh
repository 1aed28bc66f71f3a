// Holders: where a block keeps its share of a row's body. Each call of `for_each_tile(memory, f)` is one pass over the
// share, and calls f(tile, index of the tile's first chunk).
#pragma once
#include "rows/memory.cuh"

template <Hold> class Holder;

// The whole share is one tile, which is read once and stays in registers.
template <> class Holder<Hold::registers> {
  BodyTile tile;

 public:
  DEVICE Holder(const RowMemory& memory, int) : tile(memory.load_tile(memory.begin, RowInputs{})) {
    if constexpr (COLUMNS > 1) make_opaque(tile.filled);
  }

  template <class F> DEVICE void for_each_tile(const RowMemory& memory, F f) {
    f(tile, memory.begin);
    tile.keep_packed();
  }
};

// Nothing is kept on chip: every pass reads the share from global memory again.
template <> class Holder<Hold::stream> {
 public:
  DEVICE Holder(const RowMemory&, int) {}

  template <class F> DEVICE void for_each_tile(const RowMemory& memory, F f) {
    for (Index start = memory.begin; start < memory.begin + memory.share(); start += TILE_SPAN)
      f(memory.load_tile(start, RowInputs{}), start);
  }
};

// Hold::shared and Hold::both. The share is read once into shared memory, by TMA where the input is aligned. Each tile
// has its own mbarrier, so work on the first tile starts while the last is in flight. Hold::both keeps the first tile
// in registers, which can leave enough shared memory for one more block on the SM.
template <Hold HOW> class Holder {
  static constexpr int KEPT = HOW == Hold::both ? TILE_SPAN : 0;
  struct Arrivals { Barrier tile[MAX_SHARED_TILES]; };
  int lane;
  bool arrived = false;
  BodyTile kept;

 public:
  DEVICE Holder(const RowMemory& memory, int lane) : lane(lane) {
    if (lane == 0) set_up_barriers(memory);
    if constexpr (KEPT > 0) kept = memory.load_tile(memory.begin, RowInputs{});
    sync_block();
    if (lane == 0) start_copies(memory, RowInputs{});
    copy_without_tma(memory, RowInputs{});
  }

  template <class F> DEVICE void for_each_tile(const RowMemory& memory, F f) {
    Barrier* barrier = block_shared<Arrivals>().tile;
    if constexpr (KEPT > 0) f(kept, memory.begin), kept.keep_packed();
    for (int start = memory.begin + KEPT; start < memory.end; start += TILE_SPAN) {
      if (!arrived) barrier_wait(*barrier++);
      f(read(memory, start, RowInputs{}), start);
    }
    arrived = true;
  }

  // `chunk` and `value` give random access to the first input's share. They need Hold::shared, and may be called only
  // after a complete pass and then a block barrier.
  DEVICE static auto chunk(const RowMemory& memory, int number) { return *stored<0>(memory, number); }

  DEVICE static float value(const RowMemory& memory, int position) {
    Vector<Element<0>, 1> one{};
    const Element<0> element = reinterpret_cast<Element<0>*>(dynamic_shared())[position - memory.begin * CHUNK];
    memcpy(&one, &element, sizeof(element));
    return one[0];
  }

 private:
  template <int I> using Chunk = Vector<Element<I>, CHUNK>;
  // Whether TMA loads input I. TMA moves whole 16-byte vectors. The body is whole vectors of the first input, and
  // therefore of any input whose type is at least as wide.
  template <int I>
  static constexpr bool BULK = Operand<I>::ACCESS == Access::aligned && sizeof(Element<I>) >= sizeof(Element<0>);

  // The address of a chunk in shared memory, where the inputs' shares lie one after another.
  template <int I> DEVICE static Chunk<I>* stored(const RowMemory& memory, int number) {
    const int nth = number - memory.begin - KEPT;
    if constexpr (I == 0) return reinterpret_cast<Chunk<0>*>(dynamic_shared()) + nth;
    else return reinterpret_cast<Chunk<I>*>(stored<I - 1>(memory, memory.begin + memory.share())) + nth;
  }

  DEVICE static void set_up_barriers(const RowMemory& memory) {
    Barrier* barrier = block_shared<Arrivals>().tile;
    NO_UNROLL for (int start = memory.begin + KEPT; start < memory.end; start += TILE_SPAN) barrier_set_up(*barrier++);
    publish_to_tma();
  }

  template <int... I> DEVICE static void start_copies(const RowMemory& memory, Indices<I...>) {
    Barrier* barrier = block_shared<Arrivals>().tile;
    NO_UNROLL for (int start = memory.begin + KEPT; start < memory.end; start += TILE_SPAN, ++barrier) {
      const int count = lesser<int>(TILE_SPAN, memory.end - start);
      barrier_expect(*barrier, count * ((BULK<I> ? Chunk<I>::BYTES : 0) + ...));
      ((BULK<I> ? bulk_load(stored<I>(memory, start), memory.chunk<I>(start), count * Chunk<I>::BYTES, *barrier) : void()), ...);
    }
  }

  // Copies the inputs that TMA cannot load. Each thread copies exactly the chunks that it later reads, so no barrier is
  // needed.
  template <int... I> DEVICE void copy_without_tma(const RowMemory& memory, Indices<I...>) const {
    (copy_input<I>(memory), ...);
  }

  template <int I> DEVICE void copy_input(const RowMemory& memory) const {
    if constexpr (!BULK<I>) {
      for (int start = memory.begin + KEPT; start < memory.end; start += TILE_SPAN) {
        BodyTile tile = memory.blank_tile(start);
        memory.load_input<I>(tile, start);
        UNROLL for (int j = 0; j < CHUNKS; ++j) {
          if (tile.has(j)) stored<I>(memory, start + lane)[j * LANES] = tile.chunks<I>()[j];
        }
      }
    }
  }

  template <int... I> DEVICE BodyTile read(const RowMemory& memory, int start, Indices<I...>) const {
    BodyTile tile = memory.blank_tile(start);
    UNROLL for (int j = 0; j < CHUNKS; ++j) {
      ((tile.chunks<I>()[j] = tile.has(j) ? stored<I>(memory, start + lane)[j * LANES] : Chunk<I>{}), ...);
    }
    return tile;
  }
};
