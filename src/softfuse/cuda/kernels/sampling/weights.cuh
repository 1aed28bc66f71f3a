// The first steps of every sampling kernel: the row's extremes, its unnormalised probabilities, and its top k.
#pragma once
#include "base/state.cuh"
#include "sampling/sampled_row.cuh"

struct alignas(16) Extremes {
  float max;  // infinite if the row holds a NaN, or if a setting is out of range
  float min;
  float common;  // the smallest of the warps' maxima, so at least ROW_WARPS values are this large

  DEVICE Extremes across_warp() const {
    using Warp = Lanes<1, 32>;
    return FILTERS ? Extremes{Warp::max(max), -Warp::max(-min), -Warp::max(-common)}
                   : Extremes{Warp::max(max), 0.f, 0.f};
  }

  // Makes the first pass over the row, and then a block barrier.
  DEVICE static Extremes of(SampledRow& row) {
    if constexpr (FILTERS) Histogram::clear();
    float max = -INF, min = INF;
    row.first_pass([&](const auto& chunk) {
      UNROLL for (float x : chunk) max = max_or_nan(max, x), min = fminf(min, x);
    });
    Extremes all = Extremes{max == max ? max : INF, min, INF}.across_warp();
    row.exchange.open();
    row.exchange.post<WARPS, 32>(thread_index() / 32u, all);
    if constexpr (CLUSTER > 1) sync_block();
    const auto posted = row.exchange.collect<WARPS, Extremes>();
    UNROLL for (int first = 0; first < ROW_WARPS; first += 32) {
      const Extremes other = posted(lesser(first + warp_lane(), ROW_WARPS - 1));
      all = {fmaxf(all.max, other.max), fminf(all.min, other.min), fminf(all.common, other.max)};
    }
    return all.across_warp();
  }

  DEVICE bool are_valid() const { return fabsf(max) != INF; }
};

// Unnormalised probabilities. `relative` is 1 at the row's maximum, and 0 for a token that `floor` (top-k and top-p) or
// `least_power` (min-p) filters out. Multiplying by `one` converts it to fixed point. `one` is the largest power of two
// that still lets a whole row's sum fit in 62 bits.
struct Weights {
  float max, rate, one, floor = -INF, least_power = -INF;

  DEVICE Weights(const SampledRow& row, float max)
      : max(max), rate(row.settings.scale * LOG2_E), one(as_float((127 + 62 - bit_length(row.width)) << 23)) {}

  DEVICE float power(float x) const { return (x - max) * rate; }

  DEVICE float relative(float x) const {
    const float weight = fast_exp2(power(x));
    return (x >= floor) & (power(x) >= least_power) ? weight : 0.f;
  }

  DEVICE float log_probability(const SampledRow& row, float x, u64 total) const {
    return (x - max) * row.settings.scale - logf(total / one);
  }
};

// Searches for the k-th largest of the values from `floor` up.
template <class Row> DEVICE Bracket kth_largest(Row& row, i64 k, Extremes extremes, float floor, BracketCache& found) {
  const bool is_small = k <= ROW_WARPS;
  if (is_small) floor = fmaxf(floor, k == 1 ? extremes.max : extremes.common);
  const auto one = [&](float x) { return u64(x >= floor); };
  return search(row, {floor, extremes.max}, !is_small, found, one, [&](u64) { return k; });
}
