// The operations, as formulas over a row. They know nothing of who holds the row or where.
//
//   row.reduce(f)        f(tile) gives a state; returns the merge of all the row's states, in every thread
//   row.store(f)         writes f(one value of each row input) at every position
//   row.load_scalar()    the per-row input
//   row.store_scalar(v)  writes the per-row output
#pragma once
#include "state.cuh"

// A transform turns stored values into logits, and finds the largest logit of a tile.
struct Untransformed {
  DEVICE float operator()(float x) const { return x; }
  template <class Tile> DEVICE float max(const Tile& tile) const { return tile.max(); }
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

template <class Row, class Transform> DEVICE SoftmaxState softmax_state(Row& row, Transform transform) {
  return row.reduce([&](const auto& tile) { return SoftmaxState::of(tile, transform); });
}

// Calls add(sums, one value of each row input) over the whole row.
template <int N, class Row, class Add> DEVICE Sums<N> row_sums(Row& row, Add add) {
  return row.reduce([&](const auto& tile) {
    return tile.fold(Sums<N>::empty(), [&](Sums<N>& total, auto... values) { add(total.sum, values...); });
  });
}

template <class Row, class Transform = Untransformed> DEVICE void softmax(Row& row, Transform transform = {}) {
  const Probability probability(softmax_state(row, transform).nan_unless_finite());
  row.store([&](auto... x) { return probability(transform(x...)); });
}

template <class Row, class Transform = Untransformed> DEVICE void log_softmax(Row& row, Transform transform = {}) {
  const SoftmaxState state = softmax_state(row, transform).nan_unless_finite();
  const float log_sum = logf(state.sum);
  row.store([&](auto... x) { return (transform(x...) - state.max) - log_sum; });
}

template <class Row, class Transform = Untransformed> DEVICE void logsumexp(Row& row, Transform transform = {}) {
  const SoftmaxState state = softmax_state(row, transform);
  row.store_scalar(state.max + logf(state.sum));
}

template <class Row> DEVICE void rms_softmax(Row& row) {
  const SquaresState state = row.reduce([](const auto& tile) { return SquaresState::of(tile); });
  const float scale = state.inverse_rms(row.width(), row.eps()), scale2 = scale * LOG2_E;
  const auto total = row_sums<1>(row, [&](float* sum, float x) { *sum += fast_exp2((x - state.max) * scale2); });
  row.store(Probability({state.max, total.sum[0]}, scale));
}

// The saved probabilities are rounded, so they do not quite sum to 1. Where one of them is near 1, `dy - mean`
// cancels and would magnify that shortfall; dividing by their real sum takes it out.
template <class Row> DEVICE void softmax_backward(Row& row) {
  const auto total = row_sums<2>(row, [](float* sum, float y, float dy) { sum[0] += y, sum[1] = fmaf(y, dy, sum[1]); });
  const float mean = total.sum[1] / (total.sum[0] > 0.5f ? total.sum[0] : 1.f);
  row.store([&](float y, float dy) { return y * (dy - mean); });
}

template <class Row> DEVICE void log_softmax_backward(Row& row) {
  const float total = row_sums<1>(row, [](float* sum, float, float dy) { *sum += dy; }).sum[0];
  row.store([&](float y, float dy) { return fmaf(-output_exp(y), total, dy); });
}

// From the input alone: exp(x - logsumexp) would lose the sum beside a large maximum.
template <class Row> DEVICE void logsumexp_backward(Row& row) {
  const float grad = row.load_scalar();
  const Probability probability(softmax_state(row, Untransformed{}));
  row.store([&](float x) { return grad * probability(x); });
}

// With z = scale * x, p = softmax(z) and g = p * (dy - sum(p * dy)):  dx = scale * (g - z * mean(g * z)).
// As g sums to zero, x - max can stand for x inside that mean, which spares it a cancellation.
template <class Row> DEVICE void rms_softmax_backward(Row& row) {
  const SquaresState state = row.reduce([](const auto& tile) { return SquaresState::of(tile); });
  const float scale = state.inverse_rms(row.width(), row.eps()), scale2 = scale * LOG2_E;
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
