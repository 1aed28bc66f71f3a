// A row as sampling accesses it: many passes in any order, and then one pass in token order.
#pragma once
#include "sampling/selection.cuh"
#include "sampling/values.cuh"

constexpr int WARPS = THREADS / 32, ROW_WARPS = CLUSTER * WARPS;

// A scan over the row's threads: `before` is the exclusive prefix sum, and `total` is the row's sum.
struct RowPrefix { u64 before, total; };

class SampledRow {
  using Values = Choice<ADJUSTS, AdjustedValues, StoredValues>::Type;

 public:
  const SampleArguments& arguments;
  const Place place;
  const RowMemory memory;
  const Index width, body;
  Values values;
  Exchange<greater(WARPS * 16, FILTERS ? SLICE * 8 : 0), FILTERS ? 2 + 2 * MAX_SEARCH_EXCHANGES : 2> exchange;
  const Settings& settings = block_shared<Settings>();  // ready after the first pass and a block barrier

  DEVICE explicit SampledRow(const SampleArguments& arguments)
      : arguments(arguments),
        place(block_index(), CLUSTER),
        memory(arguments.row, place),
        width(arguments.row.width),
        body(width & -GRANULE),
        values(arguments.row, place, memory, run_of_block()) {
    static_assert(THREADS == LANES && !HEAD && (HOLD == Hold::shared || HOLD == Hold::stream));
  }

  DEVICE bool is_leader() const { return place.part == 0 && place.lane == 0; }

  // Like `for_each_chunk`, but it has to come first. A setting or a count out of range adds a value of +inf.
  template <class F, class Kind = Values> DEVICE void first_pass(F f) {
    const float out_of_range[] = {INF};
    if (!Settings::load(arguments, place.row)) f(out_of_range);
    if constexpr (IS_SAME<Kind, AdjustedValues>) {
      sync_block();
      Adjustments adjustments(arguments, settings.request, place.row);
      static_cast<Kind&>(values).fill(memory, adjustments, f);
      if (adjustments.has_met_a_negative_count()) f(out_of_range);
    } else {
      for_each_chunk(f);
    }
  }

  // Calls f(an array of values) over this thread's part of the row.
  template <class F> DEVICE void for_each_chunk(F f) {
    values.for_each_tile(memory, [&](const auto& tile, Index) { unpack_chunks<Values::N>(tile, f); });
    if constexpr (Values::HAS_EDGE) unpack_chunks<1>(values.edge, f);
  }

  // Calls f(value) for each of this thread's values that lie in `bracket`. A warp runs as many iterations as its lane
  // with the most such values.
  template <class F> DEVICE void for_each_within(Bracket bracket, F f) {
    static_assert(CHUNKS * CHUNK <= 32, "a tile has a bit for each value");
    values.for_each_tile(memory, [&](const auto& tile, Index start) {
      u32 found = 0, bit = 1;
      tile.fold(0, [&](int&, float x) { found |= bracket.holds(x) ? bit : 0, bit *= 2; });
      while (found) {
        const u32 i = bit_length(found) - 1;
        found ^= 1u << i;
        f(values.in_body(memory, (start + place.lane + i / Values::N * LANES) * Values::N + i % Values::N));
      }
    });
    if constexpr (Values::HAS_EDGE) values.edge.fold(0, [&](int&, float x) { bracket.holds(x) ? f(x) : void(); });
  }

  // Runs are in thread order, so the last includes the tail.
  DEVICE Run run_of(int lane) const {
    const Index chunks = divide_up<Index>(memory.share(), LANES) | 1;  // An odd stride avoids bank conflicts.
    const auto at = [&](int i) { return lesser(memory.begin + i * chunks, memory.end) * CHUNK; };
    return {at(lane), place.part == CLUSTER - 1 && lane == LANES - 1 ? width : at(lane + 1)};
  }

  DEVICE Run run_of_block() const { return {run_of(0).start, run_of(LANES - 1).stop}; }

  // Reads any position in this block's run. A block barrier must separate the first pass from this call.
  DEVICE float operator[](Index position) const {
    return !TAIL || position < body ? values.in_body(memory, position) : values.in_tail(memory, position);
  }

  // The order of addition does not depend on ADJUSTS, so adjustments that change no logit change no bit of a result.
  template <class F, Hold HOW = HOLD, class Kind = Values> DEVICE float sum_over(Run run, F f) const {
    float sum = 0.f;
    Index position = run.start;
    if constexpr (HOW == Hold::shared) {
      for (; position < lesser(run.stop, body); position += CHUNK) {
        const auto chunk = static_cast<const Kind&>(values).chunk(memory, position / u32(CHUNK));
        float part = f(chunk[0]);
        UNROLL for (int i = 1; i < CHUNK; ++i) part += f(chunk[i]);
        sum += part;
      }
      if constexpr (!TAIL) return sum;
    }
    double wide = sum;  // A streamed run may be too long to sum in float32.
    for (; position < run.stop; ++position) wide += f(values.in_tail(memory, position));
    return wide;
  }

  DEVICE RowPrefix scan(u64 own) { return scan(own, [] {}); }

  // Takes one exchange, and calls meanwhile() while the blocks' messages travel.
  template <class F> DEVICE RowPrefix scan(u64 own, F meanwhile) {
    const Prefix<> in_warp(own);
    const int warp = thread_index() / 32u, row_warp = place.part * WARPS + warp;
    exchange.post<WARPS, 32>(warp, in_warp.total);
    meanwhile();
    const auto posted = exchange.collect<WARPS, u64>();
    u64 all = 0, earlier = 0;
    UNROLL for (int first = 0; first < ROW_WARPS; first += 32) {
      const int other = first + warp_lane();
      const u64 amount = other < ROW_WARPS ? posted(other) : 0;
      all += amount, earlier += other < row_warp ? amount : 0;
    }
    return {warp_sum_wide(earlier) + in_warp.before, warp_sum_wide(all)};
  }

  // Each output is contiguous along a row.
  template <int I> DEVICE void store(Index position, Element<I> value) const {
    Bits<sizeof(value)> bits;
    memcpy(&bits, &value, sizeof(value));
    store_global(memory.value<I>(0) + position, bits);
  }

 private:
  template <int N, class Tile, class F> DEVICE static void unpack_chunks(const Tile& tile, F f) {
    UNROLL for (int j = 0; j < Tile::CHUNK_COUNT; ++j) {
      float values[N];
      UNROLL for (int i = 0; i < N; ++i) values[i] = tile.template chunks<Tile::FIRST>()[j][i];
      if (j < tile.filled) f(values);
    }
  }
};

#define DEFINE_KERNEL(name, launch, ...)                                          \
  KERNEL(THREADS, RESIDENT) name(const GRID_CONSTANT SampleArguments arguments) { \
    SampledRow row(arguments);                                                    \
    __VA_ARGS__;                                                                  \
  }
