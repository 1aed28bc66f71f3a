// Finds a top-k or top-p threshold without sorting. Each round builds a histogram of the values in a bracket (an
// interval), and the bin that contains the threshold becomes the next bracket. The bins' sums are integers and their
// boundaries are exact, so the threshold is exact too.
#pragma once
#include "sampling/exchange.cuh"

constexpr int BIN_BITS = 8, BINS = 1 << BIN_BITS;
constexpr int SLICE = BINS / CLUSTER;  // how many bins each block sums across the cluster
constexpr int MAX_SEARCH_EXCHANGES = 2 * (1 + 32 / BIN_BITS);

// Converts between floats and integer keys that sort the same way, if read as signed. +0 and -0 have the same key.
DEVICE u32 key_of(float x) { return as_bits(x) >> 31 ? 0x80000000u - as_bits(x) : as_bits(x); }
DEVICE float float_of(u32 key) { return as_float(key >> 31 ? 0x80000000u - key : key); }

// The values from `low` to `high`, both included. `high` is below +inf.
struct Bracket {
  float low, high;

  DEVICE bool holds(float x) const { return (x >= low) & (x <= high); }
  DEVICE u32 span() const { return key_of(high) - key_of(low); }

  // Whether the bracket is too narrow to hold two distinct values of the row's dtype.
  DEVICE bool is_point() const { return span() < (sizeof(Operand<0>::Type) == 2 && !ADJUSTS ? 1u << 13 : 1u); }
};

// Bins that each cover equally many representable floats. This is a radix select, so it always terminates.
class KeyBins {
  Bracket whole;
  int shift;

 public:
  DEVICE explicit KeyBins(Bracket whole) : whole(whole), shift(greater(bit_length(whole.span()) - BIN_BITS, 0)) {}
  DEVICE int of(float x) const { return (key_of(x) - key_of(whole.low)) >> shift; }

  DEVICE Bracket bracket(u32 bin) const {
    const u32 start = key_of(whole.low), first = bin << shift;
    return {float_of(start + first), float_of(start + lesser(first + ((1u << shift) - 1), whole.span()))};
  }
};

// Bins of equal width, for the first round. `KeyBins` would be wasteful there: half of all floats lie between -1 and 1,
// but few logits do.
class EvenBins {
  Bracket whole;
  float width, inverse;

  DEVICE float edge(float bin) const { return fmaf(bin, width, whole.low); }

 public:
  DEVICE explicit EvenBins(Bracket whole) : whole(whole), width((whole.high - whole.low) / BINS), inverse(1.f / width) {}

  // Whether the rounding error of a bin boundary is far smaller than a bin's width.
  DEVICE bool are_distinct() const {
    return width > 0x1p-100f && width < 0x1p100f && width > 0x1p-14f * fmaxf(fabsf(whole.low), fabsf(whole.high));
  }

  // Returns the bin of x: it finds the nearest boundary, and then checks on which side of that boundary x lies.
  DEVICE int of(float x) const {
    const float nearest = fmaf(x - whole.low, inverse, 0x1p23f);
    return lesser<int>(as_bits(nearest) % (2 * BINS) - (x < edge(nearest - 0x1p23f)), BINS - 1);
  }

  DEVICE Bracket bracket(int bin) const {
    return {edge(bin), bin == BINS - 1 ? whole.high : float_of(key_of(edge(bin + 1)) - 1)};
  }
};

// One block's histogram. Each 64-bit sum is kept as two words, because shared-memory atomics add 32 bits at a time.
class Histogram {
  struct Cells { u32 low[BINS], high[BINS]; };

 public:
  // A block barrier must separate this from the first `add`.
  DEVICE static void clear() {
    Cells& cells = block_shared<Cells>();
    for (int bin = thread_index(); bin < BINS; bin += THREADS) cells.low[bin] = cells.high[bin] = 0;
  }

  template <int N> DEVICE static void add(const int (&bins)[N], const u64 (&amounts)[N]) {
    Cells& cells = block_shared<Cells>();
    u32 before[N];
    UNROLL for (int i = 0; i < N; ++i) before[i] = add_shared(cells.low[bins[i]], amounts[i]);
    UNROLL for (int i = 0; i < N; ++i) add_shared(cells.high[bins[i]], (amounts[i] + before[i]) >> 32);
  }

  // Returns a function from a bin to its sum over the whole row, and clears this block's histogram. It is a
  // reduce-scatter and an all-gather: each block sums one slice of the bins, and sends those sums to the others.
  template <class Exchange> DEVICE static auto of_row(Exchange& exchange) {
    static_assert(BINS % CLUSTER == 0, "a sampled row has a power of two of blocks");
    Cells& cells = block_shared<Cells>();
    sync_block();
    for (u32 bin = thread_index(); bin < BINS; bin += THREADS) {
      const u64 sum = u64(cells.high[bin]) << 32 | cells.low[bin];
      exchange.post_to(bin / SLICE, bin % SLICE * CLUSTER + block_index() % CLUSTER, sum);
      cells.low[bin] = cells.high[bin] = 0;
    }
    if constexpr (CLUSTER > 1) sync_block();
    const auto part = exchange.template collect<SLICE, u64>();
    for (u32 i = thread_index(); i < BINS; i += THREADS)
      exchange.template post<SLICE, CLUSTER>(i / CLUSTER, Prefix<CLUSTER>(part(i)).total);
    return exchange.template collect<SLICE, u64>();
  }
};

// Fills the histogram without branching, for a bracket that holds much of the row. A value outside the bracket adds
// zero, and each lane adds such zeros to a different bin, to avoid contention.
template <class Row, class Amount> DEVICE void fill_histogram(Row& row, Bracket bracket, EvenBins bins, Amount amount) {
  row.for_each_chunk([&](const auto& chunk) {
    constexpr int N = lesser<int>(sizeof(chunk) / sizeof(float), 4);
    UNROLL for (int first = 0; first * sizeof(float) < sizeof(chunk); first += N) {
      int where[N];
      u64 amounts[N];
      UNROLL for (int i = 0; i < N; ++i) {
        const float x = chunk[first + i];
        const int bin = bins.of(x);
        where[i] = bracket.holds(x) ? bin : warp_lane(), amounts[i] = amount(bracket.holds(x) ? x : -INF);
      }
      Histogram::add(where, amounts);
    }
  });
}

// Caches the values that a thread found in a bracket. Most threads find two or fewer, and then need no further pass
// over the row for any bracket inside that one.
class BracketCache {
  float values[2] = {INF, INF};
  bool is_complete = false;

 public:
  template <class Row, class F> DEVICE void for_each_within(Row& row, Bracket bracket, F f) {
    if (is_complete) {
      UNROLL for (float x : values) bracket.holds(x) ? f(x) : void();
    } else {
      values[0] = values[1] = INF, is_complete = true;
      row.for_each_within(bracket, [&](float x) {
        is_complete = values[1] == INF, values[1] = values[0], values[0] = x, f(x);
      });
    }
  }
};

// Each lane has an amount `own`, and `sums` is their scan. Accumulating from the last lane down, this returns the lane
// at which the amounts reach `need`, and reduces `need` by the amounts of the lanes above it.
template <class Sums> DEVICE int last_to_reach(u64 own, Sums sums, u64& need) {
  const int lane = last_lane_where(sums.total - sums.before >= need);
  need -= from_lane(sums.total - sums.before - own, lane);
  return lane;
}

// Finds the fewest largest values whose `amount`s add up to `need_of(the bracket's total)`. It returns a bracket whose
// low end is the threshold that keeps them and their ties. Either all of that bracket's values are needed, or they are
// all equal. If the total is less than the need, it returns the initial bracket.
//
// `amount` must be non-decreasing in the value, and 0 for -inf unless the bracket holds that. `is_wide` hints that the
// bracket holds much of the row, and affects only speed. `whole` caches the values of the initial bracket, so a later
// search within it can reuse them.
template <class Row, class Amount, class Need>
DEVICE Bracket search(Row& row, Bracket bracket, bool is_wide, BracketCache& whole, Amount amount, Need need_of) {
  constexpr int GROUP = BINS / 32;
  u64 need = 0;
  BracketCache found = whole;
  NO_UNROLL for (bool first = true; !bracket.is_point(); first = false) {
    const EvenBins even(bracket);
    const KeyBins keys(bracket);
    const bool evenly = first && even.are_distinct();
    if (evenly && is_wide) fill_histogram(row, bracket, even, amount);
    else found.for_each_within(row, bracket, [&](float x) { Histogram::add({evenly ? even.of(x) : keys.of(x)}, {amount(x)}); });
    if (first) whole = found;
    const auto sum_in = Histogram::of_row(row.exchange);

    u64 of_group = 0;  // Lanes start at different bins of their groups, to avoid bank conflicts.
    UNROLL for (int i = 0; i < GROUP; ++i) of_group += sum_in(warp_lane() * GROUP + (warp_lane() / 2 + i) % GROUP);
    const Prefix<> groups(of_group);
    if (first) need = need_of(groups.total);
    if (need > groups.total) break;
    int bin = GROUP * last_to_reach(of_group, groups, need);
    const u64 of_bin = warp_lane() < GROUP ? sum_in(bin + warp_lane()) : 0;
    bin += last_to_reach(of_bin, Prefix<GROUP>(of_bin), need);

    const u64 inside = from_lane(of_bin, bin % GROUP);
    bracket = evenly ? even.bracket(bin) : keys.bracket(bin);
    // Stop if all of the bin is needed, or if it holds a single value.
    if (inside == need || 2 * inside < 3 * amount(bracket.low)) break;
  }
  return bracket;
}
