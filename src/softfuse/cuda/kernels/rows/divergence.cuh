// The divergence between a student Q, the first row input, and a teacher P, the second.
//
// The usual sum of p * (log p - log q) cancels as Q nears P, and it takes on the rounding error of both normalisers.
// Here each term also gets q - p, which sums to zero. The term is then p * (e^d - 1 - d), where d = log q - log p. That
// is never negative, a polynomial gives it accurately for a small d, and the normalisers' errors enter only squared.
#pragma once
#include "rows/kernel.cuh"

// The fields of the record, which reference/divergence.py also writes. A side's `part` is its KL divergence from the
// mixture, or from the other side.
struct Side { float max, log_sum, part; };
constexpr int STUDENT = 0, TEACHER = 3, OFFSET = 6;

struct PairState {
  SoftmaxState student, teacher;

  DEVICE static PairState empty() { return {SoftmaxState::empty(), SoftmaxState::empty()}; }

  DEVICE PairState merge(PairState other, float rate) const {
    return {student.merge(other.student, rate), teacher.merge(other.teacher, rate)};
  }

  template <class Group> DEVICE PairState across(Group group, float rate) const {
    return {student.across(group, rate), teacher.across(group, rate)};
  }
};

// (e^x - 1 - x) / x^2 for |x| < NEAR, to a relative 1e-6.
constexpr float NEAR = 0.5f;
DEVICE float exp_remainder(float x) {
  return fmaf(fmaf(fmaf(fmaf(0.0013966609f, x, 0.0083955526f), x, 0.04166618f), x, 0.16666277f), x, 0.5f);
}

// One token under two distributions, A and B.
struct Token {
  float log2_a, log2_b;
  float gap;  // log b - log a. It comes from the logits' difference, so it has fewer rounding errors than the two logs.

  // A probability below the range of float64 counts as zero, as it does in the reference.
  DEVICE bool has_a() const { return log2_a > -1074.f; }
};

// From a value of each of two rows, A and B, to their token.
template <class Transform> class Comparison {
  Transform transform;
  float max_a, max_b, shift_a, shift_b, offset;

 public:
  // `offset` is a.log_sum - b.log_sum, known more accurately than that difference.
  DEVICE Comparison(Transform transform, Side a, Side b, float offset)
      : transform(transform), max_a(a.max), max_b(b.max), shift_a(-a.log_sum * LOG2_E), shift_b(-b.log_sum * LOG2_E), offset(offset) {}

  DEVICE Token operator()(float a, float b) const {
    const float u = transform(a) - max_a, v = transform(b) - max_b, rate = transform.scale * LOG2_E;
    return {fmaf(u, rate, shift_a), fmaf(v, rate, shift_b), fmaf(v - u, transform.scale, offset)};
  }
};

// A token's term of KL(A || B), and a * gap. Their sum is b - a, accurate even if the two are close.
struct KlTerm {
  float term, first_order, difference;

  DEVICE explicit KlTerm(Token token) {
    const float a = fast_exp2(token.log2_a), gap = token.has_a() ? token.gap : 0.f;
    const bool is_near = fabsf(token.gap) < NEAR;
    first_order = a * gap, difference = fast_exp2(token.log2_b) - a;
    term = is_near ? first_order * (gap * exp_remainder(gap)) : difference - first_order;
    difference = is_near ? first_order + term : difference;
  }
};

// A token under A, B and their mixture M. All its quantities are relative to the larger of a and b, so no logarithm is
// taken of a probability that has underflowed. With the ratio r = smaller / larger = e^-distance:
struct MixedToken {
  bool b_is_larger;
  float larger, distance, ratio;
  float excess;     // 1 - r - r * distance
  float shortfall;  // 1 - r
  float drop;       // 1 - m / larger
  float curvature;  // -log(1 - drop) - drop

  // The shares are A's and B's weights in M.
  DEVICE MixedToken(Token token, float share_a, float share_b)
      : b_is_larger(token.gap > 0.f),
        larger(fast_exp2(fmaxf(token.log2_a, token.log2_b))),
        distance(fminf(fabsf(token.gap), 0x1p100f)),
        ratio(fast_exp2(distance * -LOG2_E)) {
    const float product = ratio * distance;
    excess = distance < NEAR ? product * (distance * exp_remainder(distance)) : 1.f - ratio - product;
    shortfall = excess + product;
    const float of_smaller = b_is_larger ? share_a : share_b, of_larger = b_is_larger ? share_b : share_a;
    drop = of_smaller * shortfall;
    const float far = fmaf(fast_log2(fmaf(of_smaller, ratio, of_larger)), -1.f / LOG2_E, -drop);
    curvature = drop < 0.25f ? drop * drop * log_remainder(drop) : far;
  }

  // The terms of KL(A || M) and KL(B || M).
  DEVICE float term_of(bool b) const {
    return larger * (b == b_is_larger ? curvature : fmaf(ratio, curvature, fmaf(-drop, shortfall, excess)));
  }

  DEVICE float log_a_over_m() const { return drop + curvature - (b_is_larger ? distance : 0.f); }
  DEVICE float b_minus_a() const { return (b_is_larger ? larger : -larger) * shortfall; }

 private:
  // (-log(1 - x) - x) / x^2 for x from 0 to 1/4, to a relative 1e-6.
  DEVICE static float log_remainder(float x) {
    return fmaf(fmaf(fmaf(fmaf(0.29692373f, x, 0.16918041f), x, 0.25269977f), x, 0.33326172f), x, 0.5f);
  }
};

template <class Row, class Transform> DEVICE void divergence(Row& row, Transform transform) {
  const auto state_of = [&](const auto& tile) { return transform.template state_of<SoftmaxState>(tile); };
  const PairState state = row.reduce(
      [&](const auto& tile) { return PairState{state_of(tile.template only<0>()), state_of(tile.template only<1>())}; },
      transform.scale * LOG2_E);
  const float student_sum = state.student.nan_unless_finite().sum, teacher_sum = state.teacher.nan_unless_finite().sum;
  Side student{state.student.max, logf(student_sum), 0.f}, teacher{state.teacher.max, logf(teacher_sum), 0.f};
  const float offset = logf(teacher_sum / student_sum), beta = row.numbers().teacher_share, rest = row.numbers().student_share;

  // The residual is the sum of q - p, which would be zero but for the rounding error of `offset`.
  float residual;
  if constexpr (MIXES) {
    const Comparison<Transform> compare(transform, teacher, student, offset);
    const auto total = row_sums<3>(row, [&](float* sum, float s, float t) {
      const MixedToken token(compare(t, s), beta, rest);
      sum[0] += token.term_of(false), sum[1] += token.term_of(true), sum[2] += token.b_minus_a();
    });
    teacher.part = total.sum[0], student.part = total.sum[1], residual = total.sum[2];
  } else {
    const Comparison<Transform> compare(transform, REVERSES ? student : teacher, REVERSES ? teacher : student, REVERSES ? -offset : offset);
    const auto total = row_sums<2>(row, [&](float* sum, float s, float t) {
      const KlTerm token(REVERSES ? compare(s, t) : compare(t, s));
      sum[0] += token.term, sum[1] += token.first_order;
    });
    // With both normalisers finite, a NaN is an infinite gap times a probability that underflowed.
    (REVERSES ? student : teacher).part = total.sum[0] == total.sum[0] ? total.sum[0] : INF;
    residual = (REVERSES ? -1.f : 1.f) * (total.sum[0] + total.sum[1]);
  }
  // Far from convergence the residual is no more than the rounding error of its own sum.
  if (!(teacher.part + student.part < 0x1p-7f)) residual = 0.f;
  const auto remove_error = [](float& part, float error) { part = fmaxf(fmaf(-0.5f * error, error, part), 0.f); };
  remove_error(teacher.part, rest * residual), remove_error(student.part, beta * residual);

  const float loss = MIXES ? beta * teacher.part + rest * student.part : teacher.part + student.part;
  row.template store_record<LOSS>({!row.keeps(0) ? 0.f : offset == offset ? loss : offset});
  row.store_record({student.max, student.log_sum, student.part, teacher.max, teacher.log_sum, teacher.part, offset - residual});
}

// The gradient of one side's logits. Call that side A. Where the loss holds w * KL(A || X), the gradient is
// w * a * (log(a / x) - KL(A || X)), whether X is the mixture or the other side. For KL(B || A) it is a - b.
template <bool OF_TEACHER, class Row, class Transform> DEVICE void store_divergence_gradient(Row& row, Transform transform) {
  const auto field = [&](int i) { return row.template scalar<RECORD>(i); };
  const auto side = [&](int first) { return Side{field(first), field(first + 1), field(first + 2)}; };
  const Side own = side(OF_TEACHER ? TEACHER : STUDENT), other = side(OF_TEACHER ? STUDENT : TEACHER);
  const float offset = OF_TEACHER ? field(OFFSET) : -field(OFFSET);
  const float beta = row.numbers().teacher_share, rest = row.numbers().student_share;
  const float share = OF_TEACHER ? beta : rest, other_share = OF_TEACHER ? rest : beta;
  // A row that has no softmax on either side gets a gradient of NaN.
  const float grad = row.upstream() * (MIXES ? share : 1.f) + (offset - offset);
  const Comparison<Transform> compare(transform, own, other, offset);
  row.store([&](float s, float t) {
    const Token token = OF_TEACHER ? compare(t, s) : compare(s, t);
    float slope;
    if constexpr (MIXES) slope = fast_exp2(token.log2_a) * (MixedToken(token, share, other_share).log_a_over_m() - own.part);
    else if constexpr (OF_TEACHER == REVERSES) slope = -KlTerm(token).difference;
    else slope = token.has_a() ? fast_exp2(token.log2_a) * (-token.gap - own.part) : 0.f;
    return transform.backward(grad * slope, OF_TEACHER ? t : s);
  });
  row.fill_masked(0.f);
}

template <class Row, class Transform> DEVICE void divergence_backward(Row& row, Transform transform) {
  store_divergence_gradient<false>(row, transform);
}

template <class Row, class Transform> DEVICE void divergence_teacher_backward(Row& row, Transform transform) {
  store_divergence_gradient<true>(row, transform);
}
