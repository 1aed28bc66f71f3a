// `top_logprobs`. The search of top-k finds the n-th largest logit, and a scan in token order gives each of the n
// winners a slot. The first block then puts them in order, by counting for each the winners that beat it.
//
// The softcap and the temperature keep the order of the logits, so all comparisons use the stored values.
#pragma once
#include "sampling/weights.cuh"

struct Winner {
  float logit;
  int position;
};

static_assert(MAX_ORDERED * sizeof(Winner) <= BINS * 8, "the winners take the slots that a histogram's sums use");

template <class Row> DEVICE void top_logprobs(Row& row) {
  const int n = row.arguments.request.top_k;
  const auto store_token = [&](float logprob, i64 rank) {
    if (row.arguments.format[role::token] == ABSENT) logprob = 0.f;  // This unused output must not be NaN.
    if (row.is_leader()) row.template store<TOKEN_LOGPROB>(0, logprob), row.template store<RANK>(0, rank);
  };
  const auto store_winner = [&](int slot, i64 id, float logprob) {
    row.template store<IDS>(slot, id), row.template store<OUTPUT>(slot, logprob);
  };

  const Extremes extremes = Extremes::of(row);
  const Request& request = row.settings.request;
  if (!extremes.are_valid()) {
    for (int slot = row.place.part * THREADS + thread_index(); slot < n; slot += CLUSTER * THREADS)
      store_winner(slot, -1, INF - INF);
    return store_token(INF - INF, -1);
  }
  const float picked = row.memory.keeps(request.token) ? row.memory.template load_float<0>(request.token) : INF - INF;
  BracketCache found;
  const Bracket last = kth_largest(row, greater(n, 1), extremes, extremes.min, found);

  const bool is_capped = request.softcap != INF;
  const Softcap softcap(request.softcap);
  const Weights weights(row, is_capped ? softcap(extremes.max) : extremes.max);

  // All the logits above `last` win, and those within it fill the remaining slots in token order.
  const Run run = row.run_of(thread_index());
  u32 above = 0, reaching = 0, larger = 0;
  const auto count_and_sum = [&](auto transform) {
    return row.sum_over(run, [&](float x) {
      above += x > last.high, reaching += x >= last.low, larger += x > picked;
      return fast_exp2(weights.power(transform(x)));
    });
  };
  const float own = is_capped ? count_and_sum(softcap) : count_and_sum([](float x) { return x; });
  const u64 total = row.scan(own * weights.one).total;
  const auto logprob_of = [&](float x) { return weights.log_probability(row, is_capped ? softcap(x) : x, total); };
  store_token(logprob_of(picked), picked == picked ? i64(row.scan(larger).total) + 1 : -1);
  if (n == 0) return;

  const RowPrefix counts = row.scan(u64(above) << 32 | reaching - above);
  const int vacancies = n - int(counts.total >> 32), tied_before = lesser<int>(u32(counts.before), vacancies);
  int slot = int(counts.before >> 32) + tied_before, ties = lesser<int>(reaching - above, vacancies - tied_before);
  const int end = slot + above + ties;
  for (Index position = run.start; slot < end; ++position) {
    const float x = row[position];
    if (x < last.low || (x <= last.high && ties-- <= 0)) continue;
    // More than MAX_ORDERED winners are stored in token order, and cuda/rows/sampler.py has torch sort them.
    if (n > MAX_ORDERED) store_winner(slot++, position, logprob_of(x));
    else row.exchange.post_to(0, slot++, Winner{x, int(position)});
  }
  if (n > MAX_ORDERED || row.place.part != 0) return;

  const auto winners = row.exchange.template receive<Winner>(n);
  for (int i = thread_index(); i < n; i += THREADS) {
    const Winner winner = winners(i);
    int place = 0;
    for (int j = 0; j < n; ++j) place += j < i ? winners(j).logit >= winner.logit : winners(j).logit > winner.logit;
    store_winner(place, winner.position, logprob_of(winner.logit));
  }
}
