// The operations, written as formulas over a row. They do not depend on which threads hold the row, or where. They use
// this interface, which `Row` in kernel.cuh implements:
//
//   row.reduce(f, rate)     f(tile) gives a state; returns the merge of all the row's states, in every thread
//   row.store(f)            writes f(one value of each row input) at every position that is kept
//   row.store_marked(i, f)  like `store`, but f's first argument says whether the position is i
//   row.fill_masked(v)      writes v past the end of a row that is shortened or skipped
//   row.store_record({v})   writes the per-row output; store_record<I> writes output I
//   row.upstream()          reads the per-row upstream gradient
//   row.scalar<I>(), row.integer<I>()   read per-row input I
#pragma once
#include "base/state.cuh"

// The identity transform: the stored values are the logits. transform.cuh has the general case, and explains the
// members.
struct Untransformed {
  static constexpr bool CAN_MASK = false;
  static constexpr float scale = 1.f;

  DEVICE float operator()(float x) const { return x; }
  template <class State, class Tile> DEVICE State state_of(const Tile& tile) const { return State::of(tile, LOG2_E); }
  template <class... X> DEVICE bool is_masked(X...) const { return false; }
  template <class... X> DEVICE float backward(float grad, X...) const { return grad; }
};

// The fast exponential rounds its argument, which costs up to 40 ulp in a float32 result and nothing in a 16-bit one.
// So float32 outputs use expf. Sums can always use the fast exponential, because its large errors fall on small terms.
constexpr bool FLOAT32_OUTPUT = sizeof(Operand<OPERANDS - 1>::Type) == 4;

DEVICE float output_exp(float x) { return FLOAT32_OUTPUT ? expf(x) : fast_exp(x); }

// Computes exp(scale * (z - max)) / sum. Subtracting before scaling keeps rows of huge values exact.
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

// Returns the state that softmax normalises by. A fully masked row gets (0, 1), which makes its softmax all zeros.
template <class Row, class Transform> DEVICE SoftmaxState normaliser(Row& row, Transform transform) {
  const SoftmaxState state = row_state<SoftmaxState>(row, transform);
  return Transform::CAN_MASK && state.sum == 0.f ? SoftmaxState{0.f, 1.f} : state.nan_unless_finite();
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

// With TREE_SUMS, the maximum and the sum take one round each. Within one block that costs less than merging softmax
// states, and needs only one exponential per value. As in `normaliser`, a fully masked row gets a maximum of 0 (here)
// and a sum of 1 (in `sum_of`).
template <class Row, class Transform> DEVICE float row_max(Row& row, Transform transform) {
  const float max = row_state<Maximum>(row, transform).max;
  return Transform::CAN_MASK && max == -INF ? 0.f : max;
}

template <class Transform, class Terms> DEVICE float sum_of(Terms& terms) {
  const float sum = terms.sum();
  return Transform::CAN_MASK && sum == 0.f ? 1.f : sum;
}

// The reciprocal of a sum of softmax terms. Such a sum is neither tiny nor huge, so it needs no range handling.
DEVICE float output_reciprocal(float sum) {
  const float guess = fast_reciprocal(sum);
  return FLOAT32_OUTPUT ? fmaf(guess, fmaf(-sum, guess, 1.f), guess) : guess;
}

template <class Row, class Transform = Untransformed> DEVICE void softmax(Row& row, Transform transform = {}) {
  if constexpr (TREE_SUMS) {
    const float max = row_max(row, transform), scale = transform.scale;
    const auto term = [&](float u) { return FLOAT32_OUTPUT ? expf((u - max) * scale) : fast_exp2((u - max) * (scale * LOG2_E)); };
    auto terms = row.mapped([&](auto... x) { return term(transform(x...)); });
    const float inverse_sum = output_reciprocal(sum_of<Transform>(terms));
    terms.store([&](float each) { return each * inverse_sum; });
    row.fill_masked(term(-INF) * inverse_sum);
  } else {
    const Probability probability(normaliser(row, transform), transform.scale);
    row.store([&](auto... x) { return probability(transform(x...)); });
    row.fill_masked(probability(-INF));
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
  row.fill_masked(-INF * transform.scale - log_sum);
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

// The saved probabilities y are rounded, so they do not quite sum to 1. Where one of them is near 1, `dy - mean`
// cancels and would magnify that error. Dividing the mean by their actual sum removes it.
template <class Row, class Transform = Untransformed> DEVICE void softmax_backward(Row& row, Transform transform = {}) {
  const auto total = row_sums<2>(row, [&](float* sum, float y, float dy, auto... rest) {
    sum[0] += y, sum[1] = fmaf(y, transform.is_masked(y, dy, rest...) ? 0.f : dy, sum[1]);
  });
  const float mean = total.sum[1] / (total.sum[0] > 0.5f ? total.sum[0] : 1.f);
  const bool empty = Transform::CAN_MASK && total.sum[0] == 0.f;
  row.store([&](float y, float dy, auto... rest) { return empty ? 0.f : transform.backward(y * (dy - mean), y, dy, rest...); });
  row.fill_masked(0.f);
}

// The second sum counts the entries above -inf. A row with none is fully masked, and its gradient is zero.
template <class Row, class Transform = Untransformed> DEVICE void log_softmax_backward(Row& row, Transform transform = {}) {
  constexpr bool CAN_MASK = Transform::CAN_MASK;
  const auto total = row_sums<1 + CAN_MASK>(row, [&](float* sum, float y, float dy, auto... rest) {
    sum[0] += transform.is_masked(y, dy, rest...) ? 0.f : dy;
    if constexpr (CAN_MASK) sum[1] += y != -INF;
  });
  const bool empty = CAN_MASK && total.sum[CAN_MASK] == 0.f;
  row.store([&](float y, float dy, auto... rest) {
    return empty ? 0.f : transform.backward(fmaf(-output_exp(y), total.sum[0], dy), y, dy, rest...);
  });
  row.fill_masked(0.f);
}

// Recomputes the softmax from the input, because exp(x - logsumexp) loses the sum's digits when the maximum is large.
template <class Row> DEVICE void logsumexp_backward(Row& row) {
  const float grad = row.upstream();
  const Probability probability(row_state<SoftmaxState>(row, Untransformed{}));
  row.store([&](float x) { return grad * probability(x); });
}

// With z = scale * x, p = softmax(z) and g = p * (dy - sum(p * dy)):  dx = scale * (g - z * mean(g * z)).
// Because g sums to zero, x - max can replace x inside that mean, which avoids a cancellation.
template <class Row> DEVICE void rms_softmax_backward(Row& row) {
  const SquaresState state = row.reduce([](const auto& tile) { return SquaresState::of(tile); });
  const float scale = state.inverse_rms(row.width(), row.numbers().eps), scale2 = scale * LOG2_E;
  const auto total = row_sums<4>(row, [&](float* sum, float x, float dy) {
    const float z2 = (x - state.max) * scale2, e = fast_exp2(z2), e_dy = e * dy;
    sum[0] += e, sum[1] += e_dy, sum[2] = fmaf(e, z2, sum[2]), sum[3] = fmaf(e_dy, z2, sum[3]);
  });
  const float inverse = 1.f / total.sum[0], mean_dy = total.sum[1] * inverse;
  const float x_coefficient = fmaf(-mean_dy, total.sum[2], total.sum[3]) * inverse * scale / (row.width() * LOG2_E);
  row.store([&](float x, float dy) {
    return scale * fmaf(fast_exp2((x - state.max) * scale2), (dy - mean_dy) * inverse, -x * x_coefficient);
  });
}
