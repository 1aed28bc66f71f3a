// Draws one token from a row. It finds the row's maximum, finds the threshold that the filters set, and then inverts
// the cumulative distribution of the remaining tokens, in token order.
#pragma once
#include "sampling/philox.cuh"
#include "sampling/sampled_row.cuh"
#include "base/state.cuh"

constexpr float LARGEST = 0x1.fffffep127f;

// Mirrors `Request` in core/call.py. A setting that is given as a tensor operand overrides its field here.
struct Request {
  u64 seed, position;
  i64 top_k;
  float temperature, top_p, min_p;
};

// cuda/rows/arguments.py lists the same fields, and the generated source checks them with static_assert.
struct SampleArguments {
  Request request;
  Arguments row;
};

DEVICE Request request_of(const RowMemory& memory, Request request) {
  if constexpr (SEED >= 0) request.seed = memory.load_integer<greater(SEED, 0)>();
  if constexpr (POSITION >= 0) request.position = memory.load_integer<greater(POSITION, 0)>();
  if constexpr (TOP_K >= 0) request.top_k = memory.load_integer<greater(TOP_K, 0)>();
  if constexpr (TEMPERATURE >= 0) request.temperature = memory.load_float<greater(TEMPERATURE, 0)>();
  if constexpr (TOP_P >= 0) request.top_p = memory.load_float<greater(TOP_P, 0)>();
  if constexpr (MIN_P >= 0) request.min_p = memory.load_float<greater(MIN_P, 0)>();
  return request;
}

DEVICE bool is_in_range(const Request& r) {
  return r.temperature >= 0.f && r.temperature < INF && r.top_p >= 0.f && r.top_p <= 1.f && r.min_p >= 0.f && r.min_p <= 1.f;
}

struct alignas(16) Extremes {
  float max;  // infinite if the row holds a NaN
  float min;
  float common;  // the smallest of the warps' maxima, so at least ROW_WARPS values are this large

  DEVICE Extremes across_warp() const {
    using Warp = Lanes<1, 32>;
    return FILTERS ? Extremes{Warp::max(max), -Warp::max(-min), -Warp::max(-common)} : Extremes{Warp::max(max), 0.f, 0.f};
  }

  DEVICE static Extremes of(SampledRow& row) {
    float max = -INF, min = INF;
    row.for_each_chunk([&](const auto& chunk) {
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
};

// Unnormalised probabilities. `relative` is 1 at the row's maximum, and 0 for a token that `floor` (top-k and top-p) or
// `least_power` (min-p) filters out. Multiplying by `one` converts it to fixed point. `one` is the largest power of two
// that still lets a whole row's sum fit in 62 bits.
struct Weights {
  float max, rate, one, floor = -INF, least_power = -INF;

  DEVICE float power(float x) const { return (x - max) * rate; }

  DEVICE float relative(float x) const {
    const float weight = fast_exp2(power(x));
    return (x >= floor) & (power(x) >= least_power) ? weight : 0.f;
  }
};

// Returns the threshold that top-k and then top-p set: only logits at or above it can be drawn.
template <class Row> DEVICE float floor_of(Row& row, const Request& request, Extremes extremes, Weights weights, i64 width) {
  const bool has_top_k = request.top_k > 0 && request.top_k < width, has_top_p = request.top_p < 1.f;
  if (!has_top_k && !has_top_p) return -INF;
  // A weight below 2^-48 is too small to be drawn or to change a sum, so the search starts above it.
  float floor = fmaxf(fmaxf(extremes.min, -LARGEST), extremes.max - 48.f / weights.rate);
  BracketCache found;
  const bool is_small_k = has_top_k && request.top_k <= ROW_WARPS;
  if (is_small_k) floor = fmaxf(floor, request.top_k == 1 ? extremes.max : extremes.common);
  if (has_top_k) {
    const auto one = [](float x) { return u64(x > -INF); };
    floor = search(row, {floor, extremes.max}, !is_small_k, found, one, [&](u64) { return request.top_k; });
  }
  if (has_top_p) {
    const auto mass = [&](float x) { return u64(fast_exp2(weights.power(x)) * weights.one); };
    const u64 share = request.top_p * 0x1p64f;
    const auto need = [&](u64 total) { return greater<u64>(high_product(total, share) + (total * share != 0), 1); };
    floor = search(row, {floor, extremes.max}, !has_top_k || request.top_k > width / 8, found, mass, need);
  }
  return floor;
}

DEVICE void store_draw(const SampledRow& row, i64 token, float logprob) {
  store_global(row.memory.value<DRAWN>(0), Bits<8>{{u32(token), u32(token >> 32)}});
  store_global(row.memory.value<OUTPUT>(0), Bits<4>{{as_bits(logprob)}});
}

// The warp finds the token at `fraction` of a run's cumulative weight. One lane returns the token, and the others
// return -1. The run's weights are summed again, exactly, so that the rounding of the earlier sum favours no token.
DEVICE Index pick_in_run(const SampledRow& row, SampledRow::Run run, Weights weights, double fraction) {
  const Index each = divide_up<Index>(run.stop - run.start, 32);
  const Index start = run.start + warp_lane() * each, stop = lesser(start + each, run.stop);
  const auto weight = [&](Index position) { return u64(ceilf(weights.relative(row[position]) * weights.one)); };
  u64 own = 0;
  for (Index position = start; position < stop; ++position) own += weight(position);
  const Prefix<> sums(own);
  u64 left = lesser(u64(fraction * sums.total), sums.total - 1) - sums.before;
  if (left >= own) return -1;
  Index position = start;
  for (; left >= weight(position); ++position) left -= weight(position);
  return position;
}

template <bool SEARCHES = FILTERS> DEVICE void sample(const SampleArguments& arguments) {
  SampledRow row(arguments.row);
  const Request request = request_of(row.memory, arguments.request);
  const bool is_greedy = request.temperature == 0.f;
  const u64 random_bits = is_greedy ? 0 : philox(request.seed, request.position);
  if constexpr (SEARCHES) Histogram::clear();

  const float scale = lesser(greater(1.f / fabsf(request.temperature), 0x1p-120f), 0x1p120f);
  Weights weights{0.f, scale * LOG2_E, as_float((127 + 62 - bit_length(arguments.row.width)) << 23)};
  if (request.min_p > 0.f) weights.least_power = log2f(request.min_p);
  const Extremes extremes = Extremes::of(row);
  if (fabsf(extremes.max) == INF || !is_in_range(request)) {
    if (block_index() % CLUSTER == 0 && thread_index() == 0) store_draw(row, -1, INF - INF);
    return;
  }
  weights.max = extremes.max;
  if (is_greedy) weights.floor = extremes.max;
  else if constexpr (SEARCHES) weights.floor = floor_of(row, request, extremes, weights, arguments.row.width);

  // The draw first selects a warp, then the run of one of its threads, and then a token within that run.
  const u64 own = row.sum_over(row.run_of(thread_index()), [&](float x) { return weights.relative(x); }) * weights.one;
  const Prefix<> in_warp(own);
  const int warp = thread_index() / 32u, row_warp = block_index() % CLUSTER * WARPS + warp;
  row.exchange.post<WARPS, 32>(warp, in_warp.total);
  const auto posted = row.exchange.collect<WARPS, u64>();
  u64 all = 0, earlier = 0;
  UNROLL for (int first = 0; first < ROW_WARPS; first += 32) {
    const int other = first + warp_lane();
    const u64 weight = other < ROW_WARPS ? posted(other) : 0;
    all += weight, earlier += other < row_warp ? weight : 0;
  }
  const u64 total = Prefix<>(all).total,
            left = high_product(random_bits, total) - Prefix<>(earlier).total - in_warp.before;
  const int lane = last_lane_where(left < own);
  if (lane < 0) return;
  const double fraction = double(from_lane(left, lane)) / double(from_lane(own, lane));
  const Index token = pick_in_run(row, row.run_of(32 * warp + lane), weights, fraction);
  if (token >= 0) store_draw(row, token, is_greedy ? 0.f : (row[token] - weights.max) * scale - logf(total / weights.one));
}

#define DEFINE_KERNEL(name, launch, ...) \
  KERNEL(THREADS, RESIDENT) name(const SampleArguments arguments) { sample(arguments); }
