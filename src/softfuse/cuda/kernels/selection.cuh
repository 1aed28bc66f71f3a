// Finds where a filter cuts a row, with no sort. Each round adds up the values of a bracket in bins, and the bin that
// holds the cut becomes the next bracket. The sums are integers and the edges exact, so the cut is too.
#pragma once
#include "exchange.cuh"

constexpr int BIN_BITS = 4, BINS = 1 << BIN_BITS;
constexpr int MAX_SEARCH_ROUNDS = 1 + divide_up(32, BIN_BITS);

// Integers in the order of the floats, with one for both zeros.
DEVICE u32 key_of(float x) { return as_bits(x) >> 31 ? 0x80000000u - as_bits(x) : as_bits(x); }
DEVICE float float_of(u32 key) { return as_float(key >> 31 ? 0x80000000u - key : key); }

// The values from `low` to `high`, both finite and both included.
struct Bracket {
  float low, high;

  DEVICE bool holds(float x) const { return x >= low && x <= high; }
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

// A block's sums. Each lane has a column to itself, so a warp's additions never meet, whatever the values.
// Shared memory adds 32 bits at a time.
class Histogram {
  static constexpr int CELLS = 32, READERS = 8;
  struct alignas(16) Cells { u32 low[BINS][CELLS], high[BINS][CELLS]; };

 public:
  // A block barrier comes between this and the first addition.
  DEVICE static void clear() {
    Cells& cells = block_shared<Cells>();
    for (int i = thread_index(); i < BINS * CELLS; i += THREADS) cells.low[i / CELLS][i % CELLS] = cells.high[i / CELLS][i % CELLS] = 0;
  }

  template <int N> DEVICE static void add(const int (&bins)[N], const u64 (&amounts)[N]) {
    Cells& cells = block_shared<Cells>();
    const int column = thread_index() % u32(CELLS);
    u32 before[N];
    UNROLL for (int i = 0; i < N; ++i) before[i] = add_shared(cells.low[bins[i]][column], amounts[i]);
    UNROLL for (int i = 0; i < N; ++i) {
      if (const u32 high = (amounts[i] + before[i]) >> 32) add_shared(cells.high[bins[i]][column], high);
    }
  }

  // The whole row's sum in the bin that has this lane's number, or 0. It leaves the cells clear.
  template <class Exchange> DEVICE static u64 of_row(Exchange& exchange) {
    Cells& cells = block_shared<Cells>();
    sync_block();
    for (int i = thread_index(); i < BINS * READERS; i += THREADS) {
      using Some = Bits<4 * CELLS / READERS>;
      Some &low = reinterpret_cast<Some*>(cells.low)[i], &high = reinterpret_cast<Some*>(cells.high)[i];
      const Some lows = low, highs = high;
      low = high = Some{};
      u64 sum = 0;
      UNROLL for (int w = 0; w < Some::WORDS; ++w) sum += u64(highs.word[w]) << 32 | lows.word[w];
      exchange.template post<BINS, READERS>(i / READERS, Prefix<READERS>(sum).total);
    }
    if constexpr (CLUSTER > 1) sync_block();
    const auto posted = exchange.template collect<BINS, u64>();
    u64 sum = 0;
    UNROLL for (int i = 0; i < CLUSTER * BINS; i += 32) sum += i + warp_lane() < CLUSTER * BINS ? posted(i + warp_lane()) : 0;
    UNROLL for (int bit = BINS; bit < 32; bit *= 2) sum += shuffle_xor_wide(sum, bit);
    return warp_lane() < BINS ? sum : 0;
  }
};

template <class Row, class Bins, class Amount> DEVICE void tally(Row& row, Bracket bracket, Bins bins, Amount amount) {
  row.for_each_chunk([&](const auto& chunk) {
    constexpr int N = sizeof(chunk) / sizeof(float);
    bool any = false;
    UNROLL for (float x : chunk) any |= bracket.holds(x);
    if (!any) return;
    int where[N];
    u64 amounts[N];
    UNROLL for (int i = 0; i < N; ++i) {
      const bool inside = bracket.holds(chunk[i]);
      where[i] = inside ? bins.of(chunk[i]) : 0, amounts[i] = inside ? amount(chunk[i]) : 0;
    }
    Histogram::add(where, amounts);
  });
}

// A floor, such that the values from it up are the fewest largest whose `amount` adds up to `need_of(the bracket's
// total)`, and their ties. If the bracket has too little, its low end. A larger value never has a smaller amount.
template <class Row, class Amount, class Need> DEVICE float search(Row& row, Bracket bracket, Amount amount, Need need_of) {
  u64 need = 0;
  NO_UNROLL for (bool first = true; !bracket.is_point(); first = false) {
    const EvenBins even(bracket);
    const KeyBins keys(bracket);
    const bool evenly = first && even.are_distinct();
    evenly ? tally(row, bracket, even, amount) : tally(row, bracket, keys, amount);
    const u64 own = Histogram::of_row(row.exchange);
    const Prefix<> sums(own);
    if (first) need = need_of(sums.total);
    if (need > sums.total) break;

    const int bin = last_lane_where(sums.total - sums.before >= need);
    const u64 inside = from_lane(own, bin);
    need -= from_lane(sums.total - sums.before - own, bin);
    bracket = evenly ? even.bracket(bin) : keys.bracket(bin);
    if (inside == need || 2 * inside < 3 * amount(bracket.low)) break;  // All of the bin is needed, or it has one value.
  }
  return bracket.low;
}
