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

// Horner's rule, for the coefficients of x^0, x^1 and so on.
template <class... Higher> DEVICE float polynomial(float x, float lowest, Higher... higher) {
  if constexpr (sizeof...(higher) == 0) return lowest;
  else return fmaf(polynomial(x, higher...), x, lowest);
}

// A token whose two log-probabilities differ by less than this is near, and polynomials give its terms.
constexpr float NEAR = 0.5f;

// (e^x - 1 - x) / x^2 for |x| < NEAR, to a relative 1e-6.
DEVICE float exp_remainder(float x) {
  return polynomial(x, 0.5f, 0.16666277f, 0.04166618f, 0.0083955526f, 0.0013966609f);
}

// One token under two distributions, A and B.
struct Token {
  float log2_a, log2_b;
  float gap;  // log b - log a. It comes from the logits' difference, so it has fewer rounding errors than the two logs.

  // A probability below the range of float64 counts as zero, as it does in the reference.
  DEVICE bool has_a() const { return log2_a > -1074.f; }
};

// Turns a token's stored logits in two rows, A and B, into its log-probabilities under both, and their gap.
template <class Transform> class Comparison {
  Transform transform;
  float inner, max_a, max_b, shift_a, shift_b, offset;

 public:
  // `offset` is a.log_sum - b.log_sum, known more accurately than that difference.
  DEVICE Comparison(Transform transform, const Numbers& numbers, Side a, Side b, float offset)
      : transform(transform),
        inner(numbers.inner),
        max_a(a.max),
        max_b(b.max),
        shift_a(-a.log_sum * LOG2_E),
        shift_b(-b.log_sum * LOG2_E),
        offset(offset) {}

  DEVICE Token operator()(float a, float b) const {
    const float of_a = transform(a), of_b = transform(b), u = of_a - max_a, v = of_b - max_b;
    float difference = v - u;
    if constexpr (SOFTCAP) {
      // Two rounded values would lose a small difference, so this uses tanh b - tanh a = tanh(b - a) * slope.
      const float slope = fmaf(-of_a * inner, of_b * inner, 1.f), step = (b - a) * inner, square = step * step;
      const float capped_step = (b - a) * polynomial(square, 1.f, -1.f / 3, 2.f / 15);
      if (square < 0x1p-6f) difference = fmaf(capped_step, slope, max_a - max_b);
    }
    const float rate = transform.scale * LOG2_E;
    return {fmaf(u, rate, shift_a), fmaf(v, rate, shift_b), fmaf(difference, transform.scale, offset)};
  }
};

// The pieces of a token's term of KL(A || B), which is b - a - a * gap.
struct KlTerm {
  bool is_near;
  float first_order;     // a * gap
  float near_ratio;      // the term divided by `first_order`, for a token that is near
  float far_difference;  // b - a

  DEVICE explicit KlTerm(Token token)
      : is_near(fabsf(token.gap) < NEAR), near_ratio(token.gap * exp_remainder(token.gap)) {
    const float a = fast_exp2(token.log2_a);
    first_order = token.has_a() ? a * token.gap : 0.f, far_difference = fast_exp2(token.log2_b) - a;
  }
};

// With M = (1 - w) A + w B, a token's term of KL(A || M) is a * (m / a - 1 - log(m / a)). As a function of the gap,
// m / a - 1 has the series w * sum(gap^n / n!). That of log(m / a) has the cumulants of a coin of bias w in place of w.
// This is the difference of the two series, divided by gap^2. Each (w - cumulant) / w^2 is a polynomial in w, so
// nothing cancels if w is small.
class MixtureSeries {
  float c[5];

 public:
  DEVICE explicit MixtureSeries(float w) {
    // For |gap| < NEAR, the nearest cubic to gap^5 is 5/16 gap^3 - 5/256 gap, which saves a coefficient.
    const float fifth = polynomial(w, 63, -602, 2100, -3360, 2520, -720) * (1.f / 5040), square = w * w;
    c[0] = square * 0.5f;
    c[1] = square * fmaf(fifth, -5.f / 256, polynomial(w, 3, -2) * (1.f / 6));
    c[2] = square * polynomial(w, 7, -12, 6) * (1.f / 24);
    c[3] = square * fmaf(fifth, 5.f / 16, polynomial(w, 15, -50, 60, -24) * (1.f / 120));
    c[4] = square * polynomial(w, 31, -180, 390, -360, 120) * (1.f / 720);
  }

  DEVICE float operator()(float gap) const { return polynomial(gap, c[0], c[1], c[2], c[3], c[4]); }
};

// A token under A, B and their mixture M. The logarithms are bounded, so that a probability of zero gives no NaN.
struct MixedToken {
  float gap, log2_a, log2_b, a, b, log2_m;
  bool is_near;

  DEVICE MixedToken(Token token, float share_a, float share_b)
      : gap(token.gap),
        log2_a(fmaxf(token.log2_a, -256.f)),
        log2_b(fmaxf(token.log2_b, -256.f)),
        a(fast_exp2(log2_a)),
        b(fast_exp2(log2_b)),
        log2_m(fast_log2(fmaf(share_a, a, fmaf(share_b, b, 0x1p-126f)))),
        is_near(fabsf(gap) < NEAR) {}

  // (b - a) / (b + a), which is tanh(gap / 2), for a token that is near.
  DEVICE float near_contrast() const { return gap * polynomial(gap * gap, 0.5f, -0.04165763f, 0.0040357f); }
};

// A tile's share of KL(A || M) and KL(B || M), and of the sum of b - a. The tokens that are not near have sums of their
// own for each piece of their terms, which takes fewer instructions than forming each term.
struct MixtureSums {
  float near_a, near_b, near_difference, far_a, far_b, far_logs_a, far_logs_b;

  DEVICE void add(const MixedToken& token, const MixtureSeries& of_a, const MixtureSeries& of_b) {
    const float square = token.gap * token.gap;
    const auto add_if = [](bool condition, float& sum, float x, float y) { sum = condition ? fmaf(x, y, sum) : sum; };
    add_if(token.is_near, near_a, token.a * square, of_a(token.gap));
    add_if(token.is_near, near_b, token.b * square, of_b(-token.gap));
    add_if(token.is_near, near_difference, token.a + token.b, token.near_contrast());
    add_if(!token.is_near, far_a, token.a, 1.f);
    add_if(!token.is_near, far_b, token.b, 1.f);
    add_if(!token.is_near, far_logs_a, token.a, token.log2_a - token.log2_m);
    add_if(!token.is_near, far_logs_b, token.b, token.log2_b - token.log2_m);
  }

  // m - a is share_b * (b - a), and m - b is share_a * (a - b).
  DEVICE Sums<3> total(float share_a, float share_b) const {
    const float difference = far_b - far_a;
    return {near_a + fmaf(far_logs_a, LN_2, share_b * difference), near_b + fmaf(far_logs_b, LN_2, -share_a * difference),
            near_difference + difference};
  }
};

template <class Row, class Transform> DEVICE void divergence(Row& row, Transform transform) {
  const auto state_of = [&](const auto& tile) { return transform.template state_of<SoftmaxState>(tile); };
  const PairState state = row.reduce(
      [&](const auto& tile) { return PairState{state_of(tile.template only<0>()), state_of(tile.template only<1>())}; },
      transform.scale * LOG2_E);
  const float student_sum = state.student.nan_unless_finite().sum, teacher_sum = state.teacher.nan_unless_finite().sum;
  Side student{state.student.max, LN_2 * fast_log2(student_sum), 0.f};
  Side teacher{state.teacher.max, LN_2 * fast_log2(teacher_sum), 0.f};
  const float offset = LN_2 * fast_log2(teacher_sum / student_sum);
  const float beta = row.numbers().teacher_share, rest = row.numbers().student_share;

  // The residual is the sum of q - p, which would be zero but for the rounding error of `offset`.
  float residual;
  if constexpr (MIXES) {
    const Comparison<Transform> compare(transform, row.numbers(), teacher, student, offset);
    const MixtureSeries of_teacher(rest), of_student(beta);
    const auto total = row.reduce([&](const auto& tile) {
      const auto add = [&](MixtureSums& sums, float s, float t) {
        sums.add(MixedToken(compare(t, s), beta, rest), of_teacher, of_student);
      };
      return tile.fold(MixtureSums{}, add).total(beta, rest);
    });
    teacher.part = total.sum[0], student.part = total.sum[1], residual = total.sum[2];
  } else {
    const Comparison<Transform> compare(transform, row.numbers(), REVERSES ? student : teacher,
                                        REVERSES ? teacher : student, REVERSES ? -offset : offset);
    const auto total = row_sums<2>(row, [&](float* sum, float s, float t) {
      const KlTerm token(REVERSES ? compare(s, t) : compare(t, s));
      const float far = token.far_difference - token.first_order;
      sum[0] = token.is_near ? fmaf(token.first_order, token.near_ratio, sum[0]) : sum[0] + far;
      sum[1] += token.first_order;
    });
    // With both normalisers finite, a NaN is an infinite gap times a probability that underflowed.
    (REVERSES ? student : teacher).part = total.sum[0] == total.sum[0] ? total.sum[0] : INF;
    residual = (REVERSES ? -1.f : 1.f) * (total.sum[0] + total.sum[1]);
  }
  // Far from convergence the residual is no more than the rounding error of its own sum.
  if (!(teacher.part + student.part < 0x1p-10f)) residual = 0.f;
  const auto remove_error = [](float& part, float error) { part = fmaxf(fmaf(-0.5f * error, error, part), 0.f); };
  remove_error(teacher.part, rest * residual), remove_error(student.part, beta * residual);

  const float loss = MIXES ? beta * teacher.part + rest * student.part : teacher.part + student.part;
  row.template store_record<LOSS>({!row.keeps(0) ? 0.f : offset == offset ? loss : offset});
  row.store_record(
      {student.max, student.log_sum, student.part, teacher.max, teacher.log_sum, teacher.part, offset - residual});
}

// The gradient of one side's logits. Call that side A. Where the loss holds w * KL(A || X), the gradient is
// w * a * (log(a / x) - KL(A || X)), whether X is the mixture or the other side. For KL(B || A) it is a - b.
template <bool OF_TEACHER, class Row, class Transform>
DEVICE void store_divergence_gradient(Row& row, Transform transform) {
  const auto field = [&](int i) { return row.template scalar<RECORD>(i); };
  const auto side = [&](int first) { return Side{field(first), field(first + 1), field(first + 2)}; };
  const Side own = side(OF_TEACHER ? TEACHER : STUDENT), other = side(OF_TEACHER ? STUDENT : TEACHER);
  const float offset = OF_TEACHER ? field(OFFSET) : -field(OFFSET);
  const float beta = row.numbers().teacher_share, rest = row.numbers().student_share;
  const float share = OF_TEACHER ? beta : rest, other_share = OF_TEACHER ? rest : beta;
  // A row that has no softmax on one side gets a gradient of NaN. But an upstream gradient of zero always gives zeros.
  const float upstream = row.upstream(), grad = upstream * (MIXES ? share : 1.f) + (offset - offset);
  const Comparison<Transform> compare(transform, row.numbers(), own, other, offset);
  const MixtureSeries series(other_share);
  row.store([&](float s, float t) {
    const Token token = OF_TEACHER ? compare(t, s) : compare(s, t);
    float slope;
    if constexpr (MIXES) {
      // a * log(a / m) is the token's term of KL(A || M), less m - a.
      const MixedToken mixed(token, share, other_share);
      const float near = fmaf(mixed.a * mixed.gap * mixed.gap, series(mixed.gap),
                              -other_share * (mixed.a + mixed.b) * mixed.near_contrast());
      slope = fmaf(-mixed.a, own.part, mixed.is_near ? near : mixed.a * LN_2 * (mixed.log2_a - mixed.log2_m));
    } else if constexpr (OF_TEACHER == REVERSES) {
      const KlTerm term(token);
      slope = -(term.is_near ? fmaf(term.first_order, term.near_ratio, term.first_order) : term.far_difference);
    } else {
      slope = token.has_a() ? fast_exp2(token.log2_a) * (-token.gap - own.part) : 0.f;
    }
    return upstream == 0.f ? 0.f : transform.backward(grad * slope, OF_TEACHER ? t : s);
  });
  row.fill_masked(0.f);
}

template <class Row, class Transform> DEVICE void divergence_backward(Row& row, Transform transform) {
  store_divergence_gradient<false>(row, transform);
}

template <class Row, class Transform> DEVICE void divergence_teacher_backward(Row& row, Transform transform) {
  store_divergence_gradient<true>(row, transform);
}
