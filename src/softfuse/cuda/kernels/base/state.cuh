// Partial results of a reduction. Each has an `empty()` value, joins another with `merge`, and joins
// those of a group of lanes with `across`. Merging with the empty state changes no bit.
// Where those two take a rate, it is the same throughout a row.
#pragma once
#include "base/vector.cuh"

constexpr float LOG2_E = 1.4426950408889634f;

DEVICE float fast_exp(float x) { return fast_exp2(x * LOG2_E); }

// The lanes of a warp whose numbers differ only in the bits from FIRST up to, but not including, END.
template <int FIRST, int END> struct Lanes {
  // The farthest lanes first. See `Computed::sum` in kernel.cuh.
  DEVICE static float sum(float value) {
    UNROLL for (int bit = END / 2; bit >= FIRST; bit /= 2) value += as_float(shuffle_xor(as_bits(value), bit));
    return value;
  }

  // The value is never NaN.
  DEVICE static float max(float value) {
    if constexpr (FIRST == 1 && END == 32) {
      // A whole warp has one instruction for it, on integers; flipping negative floats orders them alike.
      const auto flip = [](int bits) { return bits ^ (bits >> 31 & 0x7fffffff); };
      return as_float(flip(warp_max(flip(as_bits(value)))));
    } else {
      UNROLL for (int bit = FIRST; bit < END; bit *= 2) value = fmaxf(value, as_float(shuffle_xor(as_bits(value), bit)));
      return value;
    }
  }
};

// The online softmax: a maximum, and the sum of exp(value - maximum). A NaN travels in the sum.
// With a `rate`, each term is 2^(rate * (value - maximum)): a scale waits until the maximum has been subtracted.
struct SoftmaxState {
  float max, sum;

  DEVICE static SoftmaxState empty() { return {-INF, 0.f}; }

  template <class Tile> DEVICE static SoftmaxState of(const Tile& tile, float rate) {
    const float max = tile.max(), from = origin(max);
    return {max, tile.fold(0.f, [&](float& sum, float x, auto...) { sum += fast_exp2((x - from) * rate); })};
  }

  DEVICE SoftmaxState merge(SoftmaxState other, float rate = LOG2_E) const {
    const float top = fmaxf(max, other.max);
    return {top, sum_under(top, rate) + other.sum_under(top, rate)};
  }

  template <class Group> DEVICE SoftmaxState across(Group, float rate = LOG2_E) const {
    const float top = Group::max(max);
    return {top, Group::sum(sum_under(top, rate))};
  }

  // For softmax, which is NaN throughout a row whose maximum is infinite.
  DEVICE SoftmaxState nan_unless_finite() const { return {max, sum + (max - max)}; }

  // Subtracting an infinite maximum from itself would make NaN out of a share that is all -inf.
  DEVICE static float origin(float max) { return fabsf(max) == INF ? 0.f : max; }

  // The power of two that carries this state's terms over to a higher maximum.
  DEVICE float drop_to(float top, float rate) const { return (max - origin(top)) * rate; }

 private:
  DEVICE float sum_under(float top, float rate) const { return sum * fast_exp2(drop_to(top, rate)); }
};

// For the entropy: also the sum of 2^power * power over the same terms.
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
    return {both, moment_under(both.max, rate) + other.moment_under(both.max, rate)};
  }

  template <class Group> DEVICE EntropyState across(Group group, float rate) const {
    const SoftmaxState all = softmax.across(group, rate);
    return {all, Group::sum(moment_under(all.max, rate))};
  }

  // A power whose term is zero anyway, so that 0 * -inf never arises.
  DEVICE static float finite(float power) { return fmaxf(power, -1024.f); }

 private:
  DEVICE float moment_under(float top, float rate) const {
    const float drop = softmax.drop_to(top, rate);
    return fast_exp2(drop) * fmaf(softmax.sum, finite(drop), moment);
  }
};

// For label smoothing: also the sum of weight * (maximum - value), and that of the weights. A plain sum of the values
// would lose their differences beside a large maximum. If WEIGHTED, the last row input holds the weights.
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
    return {both, gap_under(both.max) + other.gap_under(both.max), mass + other.mass};
  }

  template <class Group> DEVICE SmoothingState across(Group group, float rate) const {
    const SoftmaxState all = softmax.across(group, rate);
    return {all, Group::sum(gap_under(all.max)), Group::sum(mass)};
  }

 private:
  DEVICE float gap_under(float top) const { return softmax.max == -INF ? gap : fmaf(mass, top - softmax.max, gap); }
};

// It ignores NaN, and the rate.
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

  // 1 / sqrt(mean square + eps). NaN if the sum overflowed, where 0 would give a quietly uniform row.
  DEVICE float inverse_rms(float width, float eps) const {
    return 1.f / sqrtf(squares / width + eps) + (squares - squares);
  }
};
