// Partial results of a reduction. Each has an `empty()` value, joins another with `merge`, and joins
// those of a group of lanes with `across`. Merging with the empty state changes no bit.
#pragma once
#include "vector.cuh"

constexpr float LOG2_E = 1.4426950408889634f;

DEVICE float fast_exp(float x) { return fast_exp2(x * LOG2_E); }

// The lanes of a warp whose numbers differ only in the bits from FIRST up to, but not including, END.
template <int FIRST, int END> struct Lanes {
  DEVICE static float sum(float value) {
    UNROLL for (int bit = FIRST; bit < END; bit *= 2) value += as_float(shuffle_xor(as_bits(value), bit));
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
struct SoftmaxState {
  float max, sum;

  DEVICE static SoftmaxState empty() { return {-INF, 0.f}; }

  template <class Tile, class Transform> DEVICE static SoftmaxState of(const Tile& tile, Transform transform) {
    const float max = transform.max(tile), from = origin(max);
    return {max, tile.fold(0.f, [&](float& sum, auto... x) { sum += fast_exp(transform(x...) - from); })};
  }

  DEVICE SoftmaxState merge(SoftmaxState other) const {
    const float top = fmaxf(max, other.max);
    return {top, sum_under(top) + other.sum_under(top)};
  }

  template <class Group> DEVICE SoftmaxState across(Group) const {
    const float top = Group::max(max);
    return {top, Group::sum(sum_under(top))};
  }

  // For softmax, which is NaN throughout a row whose maximum is infinite.
  DEVICE SoftmaxState nan_unless_finite() const { return {max, sum + (max - max)}; }

 private:
  // Subtracting an infinite maximum from itself would make NaN out of a share that is all -inf.
  DEVICE static float origin(float max) { return fabsf(max) == INF ? 0.f : max; }
  DEVICE float sum_under(float top) const { return sum * fast_exp(max - origin(top)); }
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
