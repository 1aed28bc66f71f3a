// Operations on a row of logits and one target token. A forward pass saves a record of a few floats per row, so that
// the backward pass needs no reduction. reference/logits.py names the record's fields.
#pragma once
#include "base/loss.cuh"
#include "rows/transform.cuh"

constexpr float LN_2 = 0.6931471805599453f;

// The target token and its stored logit, loaded before the reduction. For a token outside the row, no logit is loaded.
// transform.cuh defines u.
struct TokenLogit {
  i64 token;
  bool inside;
  float stored;

  template <class Row> DEVICE explicit TokenLogit(const Row& row)
      : token(row.template integer<TOKEN>()), inside(row.keeps(token)), stored(row.value_at(token)) {}

  template <class Transform> DEVICE float u_or(float otherwise, const Transform& transform) const {
    return inside ? transform(stored) : otherwise;
  }
};

template <class Row, class Transform> DEVICE auto loss_state(Row& row, Transform transform) {
  using State = SmoothingState<(WEIGHT >= 0)>;
  if constexpr (SMOOTHS) {
    return row_state<State>(row, transform);
  } else if constexpr (TREE_SUMS) {
    const float max = row_max(row, transform);
    auto terms = row.mapped([&](auto... x) { return fast_exp2((transform(x...) - max) * (transform.scale * LOG2_E)); });
    return State{{max, terms.sum()}, 0.f, 0.f};
  } else {
    return State{row_state<SoftmaxState>(row, transform), 0.f, 0.f};
  }
}

template <class Row, class Transform> DEVICE void cross_entropy(Row& row, Transform transform) {
  const TokenLogit picked(row);
  const float weight = TOKEN_WEIGHT >= 0 ? row.template scalar<greater(TOKEN_WEIGHT, 0)>() : 1.f;
  launch_dependents();  // The next kernel is usually `mean_loss`.
  const auto state = loss_state(row, transform);
  const LossToken token{transform(picked.stored), weight, picked.inside};
  const auto found = loss_record<SMOOTHS>(state, token, row.width(), row.numbers().smoothing, row.numbers().z_loss);
  const bool ignored = row.is_ignored(picked.token);
  const float loss = ignored ? 0.f : found.loss;
  row.store_record({loss, ignored ? 0.f : weight, found.max, found.log_sum, found.pull, found.spread});
}

template <class Row, class Transform> DEVICE void token_logprobs(Row& row, Transform transform) {
  const TokenLogit picked(row);
  const EntropyState state = row_state<EntropyState>(row, transform);
  const float max = state.softmax.max, sum = state.softmax.nan_unless_finite().sum, log_sum = logf(sum);
  const float logprob = (picked.u_or(INF - INF, transform) - max) * transform.scale - log_sum;
  const bool ignored = row.is_ignored(picked.token);
  row.store_record({ignored ? 0.f : logprob, ignored ? 0.f : log_sum - state.moment * LN_2 / sum, max, log_sum});
}

// The row inputs here are a batch's losses and their weights. Stores the weighted mean and its denominator.
template <class Row> DEVICE void mean_loss(Row& row) {
  const auto total = row_sums<2>(row, [](float* sum, float loss, float weight) { sum[0] += loss, sum[1] += weight; });
  row.store_record({total.sum[0] / total.sum[1], total.sum[1]});
}

// With a sharded vocabulary, each shard stores its raw state, to be merged with the other shards' states.

template <class Row, class Transform> DEVICE void cross_entropy_shard(Row& row, Transform transform) {
  const TokenLogit picked(row);
  const auto state = loss_state(row, transform);
  row.store_record({state.softmax.max, state.softmax.sum, picked.u_or(0.f, transform), state.gap, state.mass});
}

template <class Row, class Transform> DEVICE void token_logprobs_shard(Row& row, Transform transform) {
  const TokenLogit picked(row);
  const EntropyState state = row_state<EntropyState>(row, transform);
  row.store_record({state.softmax.max, state.softmax.sum, picked.u_or(0.f, transform), state.moment * LN_2});
}

// Stores the gradient of x. f(is_token, log p, one value of each row input) returns the gradient of the logit z.
template <class Row, class Transform, class F> DEVICE void store_gradient(Row& row, Transform transform, F f) {
  const float max = row.template scalar<RECORD>(2), log_sum = row.template scalar<RECORD>(3);
  row.store_marked(row.template integer<TOKEN>(), [&](bool is_token, auto... x) {
    return transform.backward(f(is_token, fmaf(transform(x...) - max, transform.scale, -log_sum), x...), x...);
  });
  row.fill_masked(0.f);
}

template <class Row, class Transform> DEVICE void cross_entropy_backward(Row& row, Transform transform) {
  const auto times_grad = [&, grad = row.upstream()](int field) { return grad * row.template scalar<RECORD>(field); };
  const float aim = (1.f - row.numbers().smoothing) * times_grad(1), pull = times_grad(4), spread = SMOOTHS ? times_grad(5) : 0.f;
  store_gradient(row, transform, [&](bool is_token, float log_p, auto... x) {
    const float weight = WEIGHT >= 0 ? nth<sizeof...(x) - 1>(x...) : 1.f, at_token = is_token ? aim : 0.f;
    return fmaf(output_exp(log_p), pull, -(SMOOTHS ? fmaf(spread, weight, at_token) : at_token));
  });
}

// The entropy's derivative is -p * (log p + entropy). A log-probability of NaN makes the row's gradient NaN.
template <class Row, class Transform> DEVICE void token_logprobs_backward(Row& row, Transform transform) {
  const float logprob = row.template scalar<RECORD>(0), entropy = row.template scalar<RECORD>(1);
  const float grad_logprob = row.upstream(0), grad_entropy = row.upstream(1);
  const float pull = logprob == logprob ? fmaf(grad_entropy, entropy, grad_logprob) : logprob;
  store_gradient(row, transform, [&](bool is_token, float log_p, float) {
    return fmaf(-output_exp(log_p), fmaf(grad_entropy, EntropyState::finite(log_p), pull),
                is_token ? grad_logprob : 0.f);
  });
}
