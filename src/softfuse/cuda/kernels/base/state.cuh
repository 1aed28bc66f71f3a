// States: the partial results of a reduction. Every state has an identity, `empty()`, combines with another state in
// `merge`, and combines with those of a group of lanes in `across`. Merging with the empty state changes no bit.
//
// A `rate` is the logits' scale times log2(e), so that a softmax term is 2^(rate * (value - maximum)). It is the same
// throughout a row.
#pragma once
#include "base/vector.cuh"

constexpr float LOG2_E = 1.4426950408889634f;

DEVICE float fast_exp(float x) { return fast_exp2(x * LOG2_E); }

// Butterfly reductions over the lanes of a warp whose indices differ only in the bits FIRST, 2 * FIRST, ..., END / 2.
template <int FIRST, int END> struct Lanes {
  // Adds the most distant lanes first. `Computed::sum` in rows/kernel.cuh relies on this order.
  DEVICE static float sum(float value) {
    UNROLL for (int bit = END / 2; bit >= FIRST; bit /= 2) value += as_float(shuffle_xor(as_bits(value), bit));
    return value;
  }

  // `value` must not be NaN.
  DEVICE static float max(float value) {
    if constexpr (FIRST == 1 && END == 32) {
      // A whole warp can reduce integers in one instruction. Flipping the magnitude bits of negative floats makes their
      // order as integers the same as their order as floats.
      const auto flip = [](int bits) { return bits ^ (bits >> 31 & 0x7fffffff); };
      return as_float(flip(warp_max(flip(as_bits(value)))));
    } else {
      UNROLL for (int bit = FIRST; bit < END; bit *= 2) value = fmaxf(value, as_float(shuffle_xor(as_bits(value), bit)));
      return value;
    }
  }
};

// The online softmax: a maximum, and the sum of exp(value - maximum). A NaN in the row propagates through the sum. The
// scale is part of `rate`, so it is applied only after the maximum has been subtracted.
struct SoftmaxState {
  float max, sum;

  DEVICE static SoftmaxState empty() { return {-INF, 0.f}; }

  template <class Tile> DEVICE static SoftmaxState of(const Tile& tile, float rate) {
    const float max = tile.max(), from = origin(max);
    return {max, tile.fold(0.f, [&](float& sum, float x, auto...) { sum += fast_exp2((x - from) * rate); })};
  }

  DEVICE SoftmaxState merge(SoftmaxState other, float rate = LOG2_E) const {
    const float top = fmaxf(max, other.max);
    return {top, rescaled_sum(top, rate) + other.rescaled_sum(top, rate)};
  }

  template <class Group> DEVICE SoftmaxState across(Group, float rate = LOG2_E) const {
    const float top = Group::max(max);
    return {top, Group::sum(rescaled_sum(top, rate))};
  }

  // Makes the sum NaN if the maximum is infinite, because the softmax of such a row is NaN throughout.
  DEVICE SoftmaxState nan_unless_finite() const { return {max, sum + (max - max)}; }

  // The value to subtract before exponentiating: the maximum, or 0 if that is infinite. Otherwise a part of a row that
  // is all -inf would give -inf - -inf, which is NaN.
  DEVICE static float origin(float max) { return fabsf(max) == INF ? 0.f : max; }

  // The base-2 exponent of the factor that rescales this state's terms to the higher maximum `top`.
  DEVICE float rescale_exponent(float top, float rate) const { return (max - origin(top)) * rate; }

 private:
  DEVICE float rescaled_sum(float top, float rate) const { return sum * fast_exp2(rescale_exponent(top, rate)); }
};

// The softmax state plus, for the entropy, `moment`: the sum of 2^power * power, where power = rate * (value -
// maximum).
struct EntropyState {
  SoftmaxState softmax;
  float moment;

  DEVICE static EntropyState empty() { return {SoftmaxState::empty(), 0.f}; }

  template <class Tile> DEVICE static EntropyState of(const Tile& tile, float rate) {
    const float max = tile.max(), from = SoftmaxState::origin(max);
    return tile.fold(EntropyState{{max, 0.f}, 0.f}, [&](EntropyState& state, float x, auto...) {
      const float power = (x - from) * rate, term = fast_exp2(power);
      state.softmax.sum += term, state.moment = fmaf(term, finite(power), state.moment);
    });
  }

  DEVICE EntropyState merge(EntropyState other, float rate) const {
    const SoftmaxState both = softmax.merge(other.softmax, rate);
    return {both, rescaled_moment(both.max, rate) + other.rescaled_moment(both.max, rate)};
  }

  template <class Group> DEVICE EntropyState across(Group group, float rate) const {
    const SoftmaxState all = softmax.across(group, rate);
    return {all, Group::sum(rescaled_moment(all.max, rate))};
  }

  // Clamps a power at a value whose term is zero anyway, so that 0 * -inf never arises.
  DEVICE static float finite(float power) { return fmaxf(power, -1024.f); }

 private:
  DEVICE float rescaled_moment(float top, float rate) const {
    const float exponent = softmax.rescale_exponent(top, rate);
    return fast_exp2(exponent) * fmaf(softmax.sum, finite(exponent), moment);
  }
};

// The softmax state plus two sums for label smoothing: `gap`, of weight * (maximum - value), and `mass`, of the
// weights. A plain sum of the values would lose their differences when the maximum is large. If WEIGHTED, the last row
// input holds the class weights; otherwise they are all 1.
template <bool WEIGHTED> struct SmoothingState {
  SoftmaxState softmax;
  float gap, mass;

  DEVICE static SmoothingState empty() { return {SoftmaxState::empty(), 0.f, 0.f}; }

  template <class Tile> DEVICE static SmoothingState of(const Tile& tile, float rate) {
    const SmoothingState start{SoftmaxState::of(tile, rate), 0.f, 0.f};
    const float from = SoftmaxState::origin(start.softmax.max);
    return tile.fold(start, [&](SmoothingState& state, float x, auto... rest) {
      const float weight = WEIGHTED ? nth<sizeof...(rest)>(x, rest...) : 1.f;
      state.gap = fmaf(-weight, x - from, state.gap), state.mass += weight;
    });
  }

  DEVICE SmoothingState merge(SmoothingState other, float rate) const {
    const SoftmaxState both = softmax.merge(other.softmax, rate);
    return {both, rescaled_gap(both.max) + other.rescaled_gap(both.max), mass + other.mass};
  }

  template <class Group> DEVICE SmoothingState across(Group group, float rate) const {
    const SoftmaxState all = softmax.across(group, rate);
    return {all, Group::sum(rescaled_gap(all.max)), Group::sum(mass)};
  }

 private:
  DEVICE float rescaled_gap(float top) const { return softmax.max == -INF ? gap : fmaf(mass, top - softmax.max, gap); }
};

// A maximum that ignores NaN. It takes a rate only to share the other states' interface.
struct Maximum {
  float max;

  DEVICE static Maximum empty() { return {-INF}; }
  template <class Tile> DEVICE static Maximum of(const Tile& tile, float) { return {tile.max()}; }
  DEVICE Maximum merge(Maximum other, float) const { return {fmaxf(max, other.max)}; }
  template <class Group> DEVICE Maximum across(Group, float) const { return {Group::max(max)}; }
};

// N independent sums.
template <int N> struct Sums {
  float sum[N];

  DEVICE static Sums empty() { return {}; }

  DEVICE Sums merge(Sums other) const {
    UNROLL for (int i = 0; i < N; ++i) other.sum[i] += sum[i];
    return other;
  }

  template <class Group> DEVICE Sums across(Group) const {
    Sums all;
    UNROLL for (int i = 0; i < N; ++i) all.sum[i] = Group::sum(sum[i]);
    return all;
  }
};

// A maximum and a sum of squares.
struct SquaresState {
  float max, squares;

  DEVICE static SquaresState empty() { return {-INF, 0.f}; }

  template <class Tile> DEVICE static SquaresState of(const Tile& tile) {
    return {tile.max(), tile.fold(0.f, [](float& sum, float x, auto...) { sum = fmaf(x, x, sum); })};
  }

  DEVICE SquaresState merge(SquaresState other) const { return {fmaxf(max, other.max), squares + other.squares}; }
  template <class Group> DEVICE SquaresState across(Group) const { return {Group::max(max), Group::sum(squares)}; }

  // Returns 1 / sqrt(mean square + eps), or NaN if the sum overflowed: 0 would silently make the softmax uniform.
  DEVICE float inverse_rms(float width, float eps) const {
    return 1.f / sqrtf(squares / width + eps) + (squares - squares);
  }
};
