// The operations, as formulas over a row. They know nothing of who holds the row or where.
//
//   row.reduce(f, rate)     f(tile) gives a state; returns the merge of all the row's states, in every thread
//   row.store(f)            writes f(one value of each row input) at every position that is kept
//   row.store_marked(i, f)  the same, with f told first whether its position is i
//   row.fill_dropped(v)     writes v at the others, past the end that causality, a length or an ignored token sets
//   row.store_record({v})   writes the per-row output
//   row.upstream(), row.scalar<I>(), row.integer<I>()   per-row inputs
#pragma once
#include "base/state.cuh"

// Stored values are the logits. transform.cuh has the general case, and explains the members.
struct Untransformed {
  static constexpr bool DROPS = false;
  static constexpr float scale = 1.f;

  DEVICE float operator()(float x) const { return x; }
  template <class State, class Tile> DEVICE State state_of(const Tile& tile) const { return State::of(tile, LOG2_E); }
  template <class... X> DEVICE bool drops(X...) const { return false; }
  template <class... X> DEVICE float backward(float grad, X...) const { return grad; }
};

// The fast exponential rounds its argument, which costs up to 40 units in the last place of a float32
// result and nothing in a 16-bit one. It serves every sum, where the small terms carry those errors.
constexpr bool FLOAT32_OUTPUT = sizeof(Operand<OPERANDS - 1>::Type) == 4;

DEVICE float output_exp(float x) { return FLOAT32_OUTPUT ? expf(x) : fast_exp(x); }

// exp(scale * (z - max)) / sum. Subtracting first keeps rows of huge values exact.
class Probability {
  float max, scale, normaliser;

 public:
  DEVICE explicit Probability(SoftmaxState state, float scale = 1.f)
      : max(state.max), scale(scale), normaliser(FLOAT32_OUTPUT ? 1.f / state.sum : -fast_log2(state.sum)) {}

  DEVICE float operator()(float z) const {
    if constexpr (FLOAT32_OUTPUT) return expf((z - max) * scale) * normaliser;
    else return fast_exp2(fmaf(z - max, scale * LOG2_E, normaliser));
  }
};

template <class State, class Row, class Transform> DEVICE State row_state(Row& row, Transform transform) {
  return row.reduce([&](const auto& tile) { return transform.template state_of<State>(tile); }, transform.scale * LOG2_E);
}

// What softmax divides by. Where entries can be dropped, a row with none left gets a state that makes it all zeros.
template <class Row, class Transform> DEVICE SoftmaxState normaliser(Row& row, Transform transform) {
  const SoftmaxState state = row_state<SoftmaxState>(row, transform);
  return Transform::DROPS && state.sum == 0.f ? SoftmaxState{0.f, 1.f} : state.nan_unless_finite();
}

// Calls add(sums, one value of each row input) over the whole row.
template <int N, class Row, class Add> DEVICE Sums<N> row_sums(Row& row, Add add) {
  if constexpr (TREE_SUMS) {
    static_assert(N <= 2, "each sum takes a round, and a team has slots for two");
    Sums<N> total;
    UNROLL for (int n = 0; n < N; ++n) {
      const auto term = [&](auto... values) {
        Sums<N> one = Sums<N>::empty();
        return add(one.sum, values...), one.sum[n];
      };
      total.sum[n] = row.mapped(term).sum();
    }
    return total;
  } else {
    return row.reduce([&](const auto& tile) {
      return tile.fold(Sums<N>::empty(), [&](Sums<N>& total, auto... values) { add(total.sum, values...); });
    });
  }
}

// Within one block a second round costs less than merging states does, and leaves one exponential for each value.
// A row with every entry dropped gets a maximum of 0 and a sum of 1, as from `normaliser`.
template <class Row, class Transform> DEVICE float row_max(Row& row, Transform transform) {
  const float max = row_state<Maximum>(row, transform).max;
  return Transform::DROPS && max == -INF ? 0.f : max;
}

template <class Transform, class Terms> DEVICE float sum_of(Terms& terms) {
  const float sum = terms.sum();
  return Transform::DROPS && sum == 0.f ? 1.f : sum;
}

// Of a sum of terms, which is neither tiny nor huge.
DEVICE float output_reciprocal(float sum) {
  const float guess = fast_reciprocal(sum);
  return FLOAT32_OUTPUT ? fmaf(guess, fmaf(-sum, guess, 1.f), guess) : guess;
}

template <class Row, class Transform = Untransformed> DEVICE void softmax(Row& row, Transform transform = {}) {
  if constexpr (TREE_SUMS) {
    const float max = row_max(row, transform), scale = transform.scale;
    const auto term = [&](float u) { return FLOAT32_OUTPUT ? expf((u - max) * scale) : fast_exp2((u - max) * (scale * LOG2_E)); };
    auto terms = row.mapped([&](auto... x) { return term(transform(x...)); });
    const float share = output_reciprocal(sum_of<Transform>(terms));
    terms.store([&](float each) { return each * share; });
    row.fill_dropped(term(-INF) * share);
  } else {
    const Probability probability(normaliser(row, transform), transform.scale);
    row.store([&](auto... x) { return probability(transform(x...)); });
    row.fill_dropped(probability(-INF));
  }
}

template <class Row, class Transform = Untransformed> DEVICE void log_softmax(Row& row, Transform transform = {}) {
  SoftmaxState state;
  if constexpr (TREE_SUMS) {
    state.max = row_max(row, transform);
    auto terms = row.mapped([&](auto... x) { return fast_exp2((transform(x...) - state.max) * (transform.scale * LOG2_E)); });
    state.sum = sum_of<Transform>(terms);
  } else {
    state = normaliser(row, transform);
  }
  const float log_sum = logf(state.sum);
  row.store([&](auto... x) { return (transform(x...) - state.max) * transform.scale - log_sum; });
  row.fill_dropped(-INF * transform.scale - log_sum);
}

template <class Row> DEVICE void logsumexp(Row& row) {
  const SoftmaxState state = row_state<SoftmaxState>(row, Untransformed{});
  row.store_record({state.max + logf(state.sum)});
}

template <class Row> DEVICE void rms_softmax(Row& row) {
  const SquaresState state = row.reduce([](const auto& tile) { return SquaresState::of(tile); });
  const float scale = state.inverse_rms(row.width(), row.numbers().eps), scale2 = scale * LOG2_E;
  const auto total = row_sums<1>(row, [&](float* sum, float x) { *sum += fast_exp2((x - state.max) * scale2); });
  row.store(Probability({state.max, total.sum[0]}, scale));
}

// The saved probabilities are rounded, so they do not quite sum to 1. Where one of them is near 1, `dy - mean`
// cancels and would magnify that shortfall; dividing by their real sum takes it out.
template <class Row, class Transform = Untransformed> DEVICE void softmax_backward(Row& row, Transform transform = {}) {
  const auto total = row_sums<2>(row, [&](float* sum, float y, float dy, auto... rest) {
    sum[0] += y, sum[1] = fmaf(y, transform.drops(y, dy, rest...) ? 0.f : dy, sum[1]);
  });
  const float mean = total.sum[1] / (total.sum[0] > 0.5f ? total.sum[0] : 1.f);
  const bool empty = Transform::DROPS && total.sum[0] == 0.f;
  row.store([&](float y, float dy, auto... rest) { return empty ? 0.f : transform.backward(y * (dy - mean), y, dy, rest...); });
  row.fill_dropped(0.f);
}

// The second sum counts the entries above -inf. A row with none has no gradient.
template <class Row, class Transform = Untransformed> DEVICE void log_softmax_backward(Row& row, Transform transform = {}) {
  constexpr bool DROPS = Transform::DROPS;
  const auto total = row_sums<1 + DROPS>(row, [&](float* sum, float y, float dy, auto... rest) {
    sum[0] += transform.drops(y, dy, rest...) ? 0.f : dy;
    if constexpr (DROPS) sum[1] += y != -INF;
  });
  const bool empty = DROPS && total.sum[DROPS] == 0.f;
  row.store([&](float y, float dy, auto... rest) {
    return empty ? 0.f : transform.backward(fmaf(-output_exp(y), total.sum[0], dy), y, dy, rest...);
  });
  row.fill_dropped(0.f);
}

// From the input alone: exp(x - logsumexp) would lose the sum beside a large maximum.
template <class Row> DEVICE void logsumexp_backward(Row& row) {
  const float grad = row.upstream();
  const Probability probability(row_state<SoftmaxState>(row, Untransformed{}));
  row.store([&](float x) { return grad * probability(x); });
}

// With z = scale * x, p = softmax(z) and g = p * (dy - sum(p * dy)):  dx = scale * (g - z * mean(g * z)).
// As g sums to zero, x - max can stand for x inside that mean, which spares it a cancellation.
template <class Row> DEVICE void rms_softmax_backward(Row& row) {
  const SquaresState state = row.reduce([](const auto& tile) { return SquaresState::of(tile); });
  const float scale = state.inverse_rms(row.width(), row.numbers().eps), scale2 = scale * LOG2_E;
  const auto total = row_sums<4>(row, [&](float* sum, float x, float dy) {
    const float z2 = (x - state.max) * scale2, e = fast_exp2(z2), e_dy = e * dy;
    sum[0] += e, sum[1] += e_dy, sum[2] = fmaf(e, z2, sum[2]), sum[3] = fmaf(e_dy, z2, sum[3]);
  });
  const float inverse = 1.f / total.sum[0], mean_dy = total.sum[1] * inverse;
  const float pull = fmaf(-mean_dy, total.sum[2], total.sum[3]) * inverse * scale / (row.width() * LOG2_E);
  row.store([&](float x, float dy) {
    return scale * fmaf(fast_exp2((x - state.max) * scale2), (dy - mean_dy) * inverse, -x * pull);
  });
}
