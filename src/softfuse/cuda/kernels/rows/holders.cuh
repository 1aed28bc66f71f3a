// Where a block keeps its share of a row's body. `for_each_tile(f)` calls f(tile, its first chunk).
#pragma once
#include "rows/memory.cuh"

template <Hold> class Holder;

// The whole share is one tile, read once.
template <> class Holder<Hold::registers> {
  BodyTile tile;

 public:
  DEVICE Holder(const RowMemory& memory, int) : tile(memory.load_tile(memory.begin, RowInputs{})) {
    if constexpr (COLUMNS > 1) forget(tile.filled);
  }

  template <class F> DEVICE void for_each_tile(const RowMemory& memory, F f) {
    f(tile, memory.begin);
    tile.keep_packed();
  }
};

// Nothing is kept: every pass reads the share again.
template <> class Holder<Hold::stream> {
 public:
  DEVICE Holder(const RowMemory&, int) {}

  template <class F> DEVICE void for_each_tile(const RowMemory& memory, F f) {
    for (Index start = memory.begin; start < memory.begin + memory.share(); start += TILE_SPAN)
      f(memory.load_tile(start, RowInputs{}), start);
  }
};

// The share is read once into shared memory, by the copy engine where the input is aligned. Each tile
// has a barrier of its own, so work on the first starts while the last is in flight. Hold::both keeps the
// first tile in registers, which can make room for one more block beside this one.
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
    copy_by_hand(memory, RowInputs{});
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

  // Any part of the first input's share, once a pass has ended and a block barrier has followed. For Hold::shared.
  DEVICE static auto chunk(const RowMemory& memory, int number) { return *stored<0>(memory, number); }

  DEVICE static float value(const RowMemory& memory, int position) {
    Vector<Element<0>, 1> one{};
    const Element<0> element = reinterpret_cast<Element<0>*>(dynamic_shared())[position - memory.begin * CHUNK];
    memcpy(&one, &element, sizeof(element));
    return one[0];
  }

 private:
  template <int I> using Chunk = Vector<Element<I>, CHUNK>;
  // The body is whole vectors of the first input, and so of any input that is no narrower.
  template <int I>
  static constexpr bool BULK = Operand<I>::ACCESS == Access::aligned && sizeof(Element<I>) >= sizeof(Element<0>);

  // The inputs' shares lie one after another.
  template <int I> DEVICE static Chunk<I>* stored(const RowMemory& memory, int number) {
    const int nth = number - memory.begin - KEPT;
    if constexpr (I == 0) return reinterpret_cast<Chunk<0>*>(dynamic_shared()) + nth;
    else return reinterpret_cast<Chunk<I>*>(stored<I - 1>(memory, memory.begin + memory.share())) + nth;
  }

  DEVICE static void set_up_barriers(const RowMemory& memory) {
    Barrier* barrier = block_shared<Arrivals>().tile;
    NO_UNROLL for (int start = memory.begin + KEPT; start < memory.end; start += TILE_SPAN) barrier_set_up(*barrier++);
    publish_to_copies();
  }

  template <int... I> DEVICE static void start_copies(const RowMemory& memory, Indices<I...>) {
    Barrier* barrier = block_shared<Arrivals>().tile;
    NO_UNROLL for (int start = memory.begin + KEPT; start < memory.end; start += TILE_SPAN, ++barrier) {
      const int count = lesser<int>(TILE_SPAN, memory.end - start);
      barrier_expect(*barrier, count * ((BULK<I> ? Chunk<I>::BYTES : 0) + ...));
      ((BULK<I> ? bulk_load(stored<I>(memory, start), memory.chunk<I>(start), count * Chunk<I>::BYTES, *barrier) : void()), ...);
    }
  }

  // A thread copies just the chunks that it reads back, so no barrier follows.
  template <int... I> DEVICE void copy_by_hand(const RowMemory& memory, Indices<I...>) const {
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
