// Finds where a filter cuts a row, with no sort. Each round adds up the values of a bracket in bins, and the bin that
// holds the cut becomes the next bracket. The sums are integers and the edges exact, so the cut is too.
#pragma once
#include "sampling/exchange.cuh"

constexpr int BIN_BITS = 8, BINS = 1 << BIN_BITS;
constexpr int SLICE = BINS / CLUSTER;  // the bins that one block adds up for the row
constexpr int MAX_SEARCH_EXCHANGES = 2 * (1 + 32 / BIN_BITS);

// Integers in the order of the floats, with one for both zeros.
DEVICE u32 key_of(float x) { return as_bits(x) >> 31 ? 0x80000000u - as_bits(x) : as_bits(x); }
DEVICE float float_of(u32 key) { return as_float(key >> 31 ? 0x80000000u - key : key); }

// The values from `low` to `high`, both finite and both included.
struct Bracket {
  float low, high;

  DEVICE bool holds(float x) const { return (x >= low) & (x <= high); }
  DEVICE u32 span() const { return key_of(high) - key_of(low); }

  // Whether the row's type has no two values in it.
  DEVICE bool is_point() const { return span() < (sizeof(Element<0>) == 2 ? 1u << 13 : 1u); }
};

// Bins of equally many floats: a radix selection, which is sure to end.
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

// Bins of equal width, for a first round. Half of all floats lie between -1 and 1, and few logits do.
class EvenBins {
  Bracket whole;
  float width, inverse;

  DEVICE float edge(float bin) const { return fmaf(bin, width, whole.low); }

 public:
  DEVICE explicit EvenBins(Bracket whole) : whole(whole), width((whole.high - whole.low) / BINS), inverse(1.f / width) {}

  // Whether rounding moves an edge by far less than a bin.
  DEVICE bool are_distinct() const {
    return width > 0x1p-100f && width < 0x1p100f && width > 0x1p-14f * fmaxf(fabsf(whole.low), fabsf(whole.high));
  }

  // The nearest edge, and then the side of it.
  DEVICE int of(float x) const {
    const float nearest = fmaf(x - whole.low, inverse, 0x1p23f);
    return lesser<int>(as_bits(nearest) % (2 * BINS) - (x < edge(nearest - 0x1p23f)), BINS - 1);
  }

  DEVICE Bracket bracket(int bin) const {
    return {edge(bin), bin == BINS - 1 ? whole.high : float_of(key_of(edge(bin + 1)) - 1)};
  }
};

// A block's sums. Shared memory adds 32 bits at a time.
class Histogram {
  struct Cells { u32 low[BINS], high[BINS]; };

 public:
  // A block barrier comes between this and the first addition.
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

  // A function from a bin to its sum over the whole row. Each block adds up a slice of the bins, and tells the others.
  // It leaves the cells clear.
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

// For a bracket that holds much of the row. Each lane puts the zeros of the values outside it in a bin of its own.
template <class Row, class Amount> DEVICE void tally_many(Row& row, Bracket bracket, EvenBins bins, Amount amount) {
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

// What a thread found in a bracket. Most find two values or fewer, and need no pass for any bracket inside that one.
class Found {
  float values[2] = {INF, INF};
  bool is_all = false;

 public:
  template <class Row, class F> DEVICE void for_each_within(Row& row, Bracket bracket, F f) {
    if (is_all) {
      UNROLL for (float x : values) bracket.holds(x) ? f(x) : void();
    } else {
      values[0] = values[1] = INF, is_all = true;
      row.for_each_within(bracket, [&](float x) { is_all = values[1] == INF, values[1] = values[0], values[0] = x, f(x); });
    }
  }
};

// Of a sum for each lane, the last lane from which they reach `need`. That leaves `need` at what this lane must give.
template <class Sums> DEVICE int last_to_reach(u64 own, Sums sums, u64& need) {
  const int lane = last_lane_where(sums.total - sums.before >= need);
  need -= from_lane(sums.total - sums.before - own, lane);
  return lane;
}

// A floor, such that the values from it up are the fewest largest whose `amount` adds up to `need_of(the bracket's
// total)`, and their ties. If the bracket has too little, its low end. A larger value never has a smaller amount, and
// -inf has none. `is_wide` is only a hint. `whole` is for the whole bracket, and may serve a later search within it.
template <class Row, class Amount, class Need>
DEVICE float search(Row& row, Bracket bracket, bool is_wide, Found& whole, Amount amount, Need need_of) {
  constexpr int GROUP = BINS / 32;
  u64 need = 0;
  Found found = whole;
  NO_UNROLL for (bool first = true; !bracket.is_point(); first = false) {
    const EvenBins even(bracket);
    const KeyBins keys(bracket);
    const bool evenly = first && even.are_distinct();
    if (evenly && is_wide) tally_many(row, bracket, even, amount);
    else found.for_each_within(row, bracket, [&](float x) { Histogram::add({evenly ? even.of(x) : keys.of(x)}, {amount(x)}); });
    if (first) whole = found;
    const auto sum_in = Histogram::of_row(row.exchange);

    u64 of_group = 0;  // Lanes start at different bins, which lie in different banks.
    UNROLL for (int i = 0; i < GROUP; ++i) of_group += sum_in(warp_lane() * GROUP + (warp_lane() / 2 + i) % GROUP);
    const Prefix<> groups(of_group);
    if (first) need = need_of(groups.total);
    if (need > groups.total) break;
    int bin = GROUP * last_to_reach(of_group, groups, need);
    const u64 of_bin = warp_lane() < GROUP ? sum_in(bin + warp_lane()) : 0;
    bin += last_to_reach(of_bin, Prefix<GROUP>(of_bin), need);

    const u64 inside = from_lane(of_bin, bin % GROUP);
    bracket = evenly ? even.bracket(bin) : keys.bracket(bin);
    if (inside == need || 2 * inside < 3 * amount(bracket.low)) break;  // All of the bin is needed, or it has one value.
  }
  return bracket.low;
}
