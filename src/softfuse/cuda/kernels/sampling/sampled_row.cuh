// A row as sampling accesses it: many passes in any order, and then one pass in token order.
#pragma once
#include "rows/holders.cuh"
#include "sampling/selection.cuh"

constexpr int WARPS = THREADS / 32, ROW_WARPS = CLUSTER * WARPS;

class SampledRow {
  const Place place;

 public:
  const RowMemory memory;

 private:
  Holder<HOLD> holder;
  const EdgeTile edge;
  const Index width, body;

 public:
  Exchange<greater(WARPS * 16, FILTERS ? SLICE * 8 : 0), 2 + FILTERS * 2 * MAX_SEARCH_EXCHANGES> exchange;

  DEVICE explicit SampledRow(const Arguments& arguments)
      : place(block_index(), CLUSTER),
        memory(arguments, place),
        holder(memory, place.lane),
        edge(TAIL ? memory.load_edge(RowInputs{}) : EdgeTile{}),
        width(arguments.width),
        body(width & -GRANULE) {
    static_assert(THREADS == LANES && !HEAD && (HOLD == Hold::shared || HOLD == Hold::stream));
  }

  // Calls f(an array of values) over this thread's part of the row.
  template <class F> DEVICE void for_each_chunk(F f) {
    holder.for_each_tile(memory, [&](const BodyTile& tile, Index) { unpack_chunks<CHUNK>(tile, f); });
    if constexpr (TAIL) unpack_chunks<1>(edge, f);
  }

  // Calls f(value) for each of this thread's values that lie in `bracket`. A warp runs as many iterations as its lane
  // with the most such values.
  template <class F> DEVICE void for_each_within(Bracket bracket, F f) {
    static_assert(CHUNKS * CHUNK <= 32, "a tile has a bit for each value");
    holder.for_each_tile(memory, [&](const BodyTile& tile, Index start) {
      u32 found = 0, bit = 1;
      tile.fold(0, [&](int&, float x) { found |= bracket.holds(x) ? bit : 0, bit *= 2; });
      while (found) {
        const u32 i = bit_length(found) - 1;
        found ^= 1u << i;
        f(in_body((start + place.lane + i / CHUNK * LANES) * CHUNK + i % CHUNK));
      }
    });
    if constexpr (TAIL) edge.fold(0, [&](int&, float x) { bracket.holds(x) ? f(x) : void(); });
  }

  // The consecutive positions that one thread owns during the draw. Runs are in thread order, so the last includes the
  // tail.
  struct Run { Index start, stop; };

  DEVICE Run run_of(int lane) const {
    const Index chunks = divide_up<Index>(memory.share(), LANES) | 1;  // An odd stride avoids bank conflicts.
    const auto at = [&](int i) { return lesser(memory.begin + i * chunks, memory.end) * CHUNK; };
    return {at(lane), place.part == CLUSTER - 1 && lane == LANES - 1 ? width : at(lane + 1)};
  }

  // Reads any position in this block's runs. A block barrier must separate the first pass from this call.
  DEVICE float operator[](Index position) const {
    return !TAIL || position < body ? in_body(position) : memory.load_float<0>(position);
  }

  template <class F, Hold HOW = HOLD> DEVICE float sum_over(Run run, F f) const {
    float sum = 0.f;
    Index position = run.start;
    if constexpr (HOW == Hold::shared) {
      for (; position < lesser(run.stop, body); position += CHUNK) {
        const auto chunk = Holder<HOW>::chunk(memory, position / u32(CHUNK));
        float part = f(chunk[0]);
        UNROLL for (int i = 1; i < CHUNK; ++i) part += f(chunk[i]);
        sum += part;
      }
      if constexpr (!TAIL) return sum;
    }
    double wide = sum;  // A streamed run may be too long to sum in float32.
    for (; position < run.stop; ++position) wide += f(memory.load_float<0>(position));
    return wide;
  }

 private:
  template <Hold HOW = HOLD> DEVICE float in_body(Index position) const {
    if constexpr (HOW == Hold::shared) return Holder<HOW>::value(memory, position);
    else return memory.load_float<0>(position);
  }

  template <int N, class Tile, class F> DEVICE static void unpack_chunks(const Tile& tile, F f) {
    UNROLL for (int j = 0; j < Tile::CHUNK_COUNT; ++j) {
      float values[N];
      UNROLL for (int i = 0; i < N; ++i) values[i] = tile.template chunks<0>()[j][i];
      if (j < tile.filled) f(values);
    }
  }
};
