// `sample` and `sampling_probs`. Both find the row's maximum, and then the threshold that the filters set. A draw
// inverts the cumulative distribution of the remaining tokens, in token order.
#pragma once
#include "sampling/philox.cuh"
#include "sampling/weights.cuh"

constexpr float LARGEST = 0x1.fffffep127f;

// Returns the threshold that top-k and then top-p set: only logits at or above it can be drawn. If either is on,
// weights below 2^-depth may be dropped as well.
template <class Row> DEVICE float floor_of(Row& row, Extremes extremes, const Weights& weights, float depth) {
  const i64 top_k = row.settings.request.top_k;
  const float& top_p = row.settings.request.top_p;  // A copy would take a register, and the search would spill.
  const bool has_top_k = top_k > 0 && top_k < row.width, has_top_p = top_p < 1.f;
  if (!has_top_k && !has_top_p) return -INF;
  float floor = fmaxf(fmaxf(extremes.min, -LARGEST), extremes.max - depth / weights.rate);
  BracketCache found;
  if (has_top_k) floor = kth_largest(row, top_k, extremes, floor, found).low;
  if (has_top_p) {
    const auto mass = [&](float x) { return u64(fast_exp2(weights.power(x)) * weights.one); };
    const auto need = [&](u64 total) {
      const u64 share = top_p * 0x1p64f;
      return greater<u64>(high_product(total, share) + (total * share != 0), 1);
    };
    floor = search(row, {floor, extremes.max}, !has_top_k || top_k > row.width / 8, found, mass, need).low;
  }
  return floor;
}

// The distribution that is left after the filters.
struct Distribution {
  Weights weights;
  u64 own;  // the weight of this thread's run
  RowPrefix sums;

  // `floor_of` explains `depth`, and `SampledRow::scan` explains `meanwhile`.
  template <class Row, class F>
  DEVICE Distribution(Row& row, Extremes extremes, float depth, F meanwhile) : weights(row, extremes.max) {
    if (row.settings.request.temperature == 0.f) weights.floor = extremes.max;
    else if constexpr (FILTERS) weights.floor = floor_of(row, extremes, weights, depth);
    weights.least_power = row.settings.least_power;
    own = row.sum_over(row.run_of(thread_index()), [&](float x) { return weights.relative(x); }) * weights.one;
    sums = row.scan(own, meanwhile);
  }

  // One thread of the row returns the token at the quantile `bits` / 2^64, and the others return -1. The quantile
  // selects the run of one thread, and that thread's warp finds the token within the run.
  DEVICE Index token_at(const SampledRow& row, u64 bits) const {
    const u64 left = high_product(bits, sums.total) - sums.before;
    const int lane = last_lane_where(left < own);
    if (lane < 0) return -1;
    const double fraction = double(from_lane(left, lane)) / double(from_lane(own, lane));
    return pick_in_run(row, row.run_of(thread_index() - warp_lane() + lane), fraction);
  }

 private:
  // The run's weights are summed again, exactly, so that the rounding of the earlier sum favours no token.
  DEVICE Index pick_in_run(const SampledRow& row, Run run, double fraction) const {
    const Index each = divide_up<Index>(run.stop - run.start, 32);
    const Index start = run.start + warp_lane() * each, stop = lesser(start + each, run.stop);
    const auto weight = [&](Index position) { return u64(ceilf(weights.relative(row[position]) * weights.one)); };
    u64 of_lane = 0;
    for (Index position = start; position < stop; ++position) of_lane += weight(position);
    const Prefix<> lanes(of_lane);
    u64 left = lesser(u64(fraction * lanes.total), lanes.total - 1) - lanes.before;
    if (left >= of_lane) return -1;
    Index position = start;
    for (; left >= weight(position); ++position) left -= weight(position);
    return position;
  }
};

template <class Row> DEVICE void sample(Row& row) {
  const auto store = [&](i64 token, float logprob) {
    row.template store<DRAWN>(0, token), row.template store<OUTPUT>(0, logprob);
  };
  const Extremes extremes = Extremes::of(row);
  if (!extremes.are_valid()) return row.is_leader() ? store(-1, INF - INF) : void();
  const Request& request = row.settings.request;
  const auto is_greedy = [&] { return request.temperature == 0.f; };
  u64& bits = block_shared<u64>();
  // A weight below 2^-48 cannot be drawn, or change a sum.
  const Distribution distribution(row, extremes, 48.f, [&] {
    if (thread_index() == 0) bits = is_greedy() ? 0 : philox(request.seed, request.position, request.draw);
    sync_block();
  });
  const Index token = distribution.token_at(row, bits);
  if (token < 0) return;
  const float logprob = distribution.weights.log_probability(row, row[token], distribution.sums.total);
  store(token, is_greedy() ? 0.f : logprob);
}

template <class Row> DEVICE void sampling_probs(Row& row) {
  const auto store_all = [&](auto probability_at) {
    const Run run = row.run_of_block();
    for (Index position = run.start + thread_index(); position < run.stop; position += THREADS)
      row.template store<OUTPUT>(position, probability_at(position));
  };
  const Extremes extremes = Extremes::of(row);
  if (!extremes.are_valid()) return store_all([](Index) { return INF - INF; });
  const Distribution distribution(row, extremes, 127.f, [] {});  // A weight below 2^-126 is flushed to zero.
  const bool is_greedy = row.settings.request.temperature == 0.f;
  const float normaliser = is_greedy ? 0.f : distribution.weights.one / distribution.sums.total;
  store_all([&](Index position) { return distribution.weights.relative(row[position]) * normaliser; });
  if (!is_greedy) return;
  sync_block();
  const Index token = distribution.token_at(row, 0);
  if (token >= 0) row.template store<OUTPUT>(token, 1.f);
}
