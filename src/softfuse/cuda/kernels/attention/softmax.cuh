// The online softmax of a lane's two rows. A weight is 2^(rate * (score - shift) - reference).
//
// The fast arithmetic has no shift, so a weight takes one fused multiply-add and one exponential. Its reference is the
// scaled maximum of the tiles that it has tracked, and need not be the row's maximum: float32 and bfloat16 have the
// range for weights far above 1. `Totals::is_reliable` tells afterwards whether that worked.
//
// The exact arithmetic, for the rows where it did not, has no reference, and its shift is the running maximum.
//
// No row's arithmetic depends on another row's values. So the safe pass gives a row that was right the same bits again.
#pragma once
#include "attention/scores.cuh"

struct Softmax {
  // A tracked tile moves the reference only if a weight would pass 2^LAZY_RISE, which float16 holds with ease.
  static constexpr float LAZY_RISE = 8.f;
  static constexpr float MAX_SUM = 0x1p100f;
  // A finite stand-in for the maximum of no scores. If a row that has keys ends with it, the row is not reliable.
  static constexpr float NO_REFERENCE = -0x1p100f;

  float reference[LANE_ROWS] = {NO_REFERENCE, NO_REFERENCE};
  float shift[LANE_ROWS] = {0.f, 0.f};
  // These two are of this lane's columns, until `sum_over_quad`. The second is explained at `has_leapt`.
  float sum[LANE_ROWS] = {0.f, 0.f}, rounding[LANE_ROWS] = {0.f, 0.f};

  // Takes the first tile's maximum as the reference.
  template <int N> DEVICE void start(const Accumulator<N>& scores, float rate) {
    UNROLL for (int r = 0; r < LANE_ROWS; ++r) reference[r] = fmaxf(Quad::max(maximum(scores, r)) * rate, NO_REFERENCE);
  }

  // Lazy rescaling. Returns whether any row of the warp has moved, and if so leaves the factors for its weighted
  // values.
  template <int N> DEVICE bool track(const Accumulator<N>& scores, float rate, float (&decay)[LANE_ROWS]) {
    const float tops[LANE_ROWS] = {maximum(scores, 0) * rate, maximum(scores, 1) * rate};
    if (!any_lane(rises(0, tops[0]) | rises(1, tops[1]))) return false;
    UNROLL for (int r = 0; r < LANE_ROWS; ++r) decay[r] = move_reference(r, Quad::max(tops[r]));
    return true;
  }

  DEVICE void make_exact(int r) { reference[r] = 0.f, shift[r] = -INF; }

  // These two take in the maximum of another tile, and return the factor for the row's weighted values.
  DEVICE float move_reference(int r, float scaled_top) {
    const float before = reference[r];
    if (rises(r, scaled_top)) reference[r] = scaled_top;
    return scale_sums(r, fast_exp2(before - reference[r]));
  }

  DEVICE float move_shift(int r, float top, float rate) {
    const float before = shift[r];
    shift[r] = fmaxf(before, top);
    return scale_sums(r, fast_exp2((before - finite_or_zero(shift[r])) * rate));
  }

  // Turns the scores of COLUMNS columns into weights.
  template <int COLUMNS, bool SHIFTS = false, int N>
  DEVICE void exponentiate(Accumulator<N>& x, float rate, int first = 0) {
    UNROLL for (int n = 0; n < COLUMNS / 2; ++n) {
      const int i = first / 2 + n, r = row_of(i);
      if (i >= x.SIZE) continue;
      x[i] = fast_exp2(fmaf(SHIFTS ? x[i] - finite_or_zero(shift[r]) : x[i], rate, -reference[r]));
      sum[r] += x[i];
    }
  }

  // The same for a whole tile, but the strips that keep nothing just become zeros.
  template <int N> DEVICE void exponentiate_kept(Accumulator<N>& x, float rate, const Mask<N>& mask) {
    UNROLL for (int strip = 0; strip < mask.STRIPS; ++strip) {
      if (mask.kept >> strip & 1) {
        exponentiate<Mask<N>::STRIP>(x, rate, strip * mask.STRIP);
      } else {
        UNROLL for (int n = 0; n < mask.STRIP / 2; ++n) x[lesser(strip * mask.STRIP / 2 + n, x.SIZE - 1)] = 0.f;
      }
    }
  }

  // P V uses rounded weights. With the maximum as the reference, a row's largest weight is 1 and loses nothing, so a
  // query that attends to one key gets exactly its value. To match that, the output's denominator takes in the rounding
  // errors of any tile that dominates the row. Such a tile makes the sum leap, so most tiles cost only this test.
  DEVICE bool has_leapt(const Softmax& earlier) const { return any_lane(leaps(0, earlier) | leaps(1, earlier)); }

  template <int N> DEVICE void account_for_rounding(const Fragments<Element, N>& weights, const Softmax& earlier) {
    float rounded[4] = {earlier.sum[0], earlier.sum[1]};
    UNROLL for (int i = 0; i < N / 2; ++i)
      rounded[i / 2 % 4] += unpack(Element{}, weights.slices[i / 8][i / 2 % 4], i % 2);
    UNROLL for (int r = 0; r < LANE_ROWS; ++r)
      rounding[r] += leaps(r, earlier) ? rounded[r] + rounded[r + 2] - sum[r] : 0.f;
  }

  // Split-KV's merge, on row 0 and in the exact arithmetic. It takes in the saved states of the first `count` parts,
  // leaves their weights, and returns the factor for the earlier parts' sum. The reference is the largest exponent.
  template <int N>
  DEVICE float weigh_parts(const Vector<float, 2> (&states)[N], int count, float rate, float (&weights)[N]) {
    const float earlier_shift = shift[0];
    UNROLL for (int n = 0; n < N; ++n) shift[0] = fmaxf(shift[0], states[n][0]);
    const auto exponent = [&](float origin, float log2_sum) {  // A part whose scores are all NaN has no origin either.
      return origin == -INF && log2_sum == log2_sum ? -INF : fmaf(origin - shift[0], rate, log2_sum);
    };
    const float earlier = exponent(earlier_shift, reference[0]);
    float top = earlier;
    UNROLL for (int n = 0; n < N; ++n) top = fmaxf(top, weights[n] = exponent(states[n][0], states[n][1]));
    reference[0] = finite_or_zero(top);
    const float decay = scale_sums(0, fast_exp2(earlier - reference[0]));
    UNROLL for (int n = 0; n < N; ++n) sum[0] += weights[n] = n < count ? fast_exp2(weights[n] - reference[0]) : 0.f;
    return decay;
  }

  DEVICE void sum_over_quad() {
    UNROLL for (int r = 0; r < LANE_ROWS; ++r) sum[r] = Quad::sum(sum[r]), rounding[r] = Quad::sum(rounding[r]);
  }

  struct Totals {
    float factor;  // that normalises the weighted values
    float lse;
    float origin, log2_denominator;  // the saved state
    bool is_reliable;
  };

  DEVICE Totals totals(int r, const Scaling& scaling, float sink) const {
    const float unit = scaling.unit, rate = scaling.rate;
    // The state needs the reference as a score. What that division rounds off goes into the denominator.
    const float unscaled = reference[r] * fast_reciprocal(rate), residue = fmaf(unscaled, rate, -reference[r]);
    const float origin = sum[r] == 0.f ? -INF : shift[r] + unscaled;
    float top = sum[r] == 0.f ? -INF : fmaf(shift[r], unit, reference[r] * LN_2);
    float total = sum[r], decay = 1.f, rise = 0.f;
    if constexpr (SINKS) {
      if (sink > top) rise = (sink - top) * LOG2_E, top = sink;
      decay = fast_exp2(-rise);
      total = fmaf(total, decay, fast_exp2((sink - finite_or_zero(top)) * LOG2_E));
    }
    const float log2_total = fast_log2(total), factor = decay * fast_reciprocal(fmaf(rounding[r], decay, total));
    // A sink far above the reference makes the factor underflow, which matters if the weights are far above it too.
    const bool is_reliable = (fabsf(reference[r]) < MAX_OFFSET) & (sum[r] < (rise < 100.f ? MAX_SUM : 0x1p16f));
    const float lse = fmaf(log2_total, LN_2, top);
    return {total == 0.f ? 0.f : factor, lse, origin, log2_total + rise - residue, is_reliable};
  }

  // The largest of this lane's scores in its row r, other than NaN.
  template <int N> DEVICE static float maximum(const Accumulator<N>& scores, int r) {
    float tops[2] = {scores[2 * r], scores[2 * r + 1]};
    UNROLL for (int i = 4; i < scores.SIZE; ++i)
      tops[i % 2] = row_of(i) == r ? fmaxf(tops[i % 2], scores[i]) : tops[i % 2];
    return fmaxf(tops[0], tops[1]);
  }

 private:
  DEVICE float scale_sums(int r, float factor) {
    sum[r] *= factor, rounding[r] *= factor;
    return factor;
  }

  DEVICE bool leaps(int r, const Softmax& earlier) const { return sum[r] > fmaf(earlier.sum[r], 4.f, 0.5f); }
  DEVICE bool rises(int r, float scaled_top) const { return scaled_top > reference[r] + LAZY_RISE; }
  DEVICE static float finite_or_zero(float maximum) { return maximum == -INF ? 0.f : maximum; }
};
