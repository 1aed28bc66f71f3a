// From stored values to logits: z = cap(scale * x) / temperature + mask.
//
// A logit is kept as z = `scale` * u, and `scale` is applied only after the maximum of u has been subtracted. So a
// huge value or a tiny temperature cannot overflow, and without a softcap or an additive mask u is x itself.
#pragma once
#include "rows/operations.cuh"
#include "rows/place.cuh"

// The host gives  v = softcap * tanh(inner * x),  or  v = inner * x  with inner one of 1, 0 and -1;  z = factor * v + mask.
class Transform {
  static constexpr bool MASKED = MASK >= 0, ADDS = MASKED && sizeof(Operand<greater(MASK, 0)>::Type) > 1;
  static constexpr float LEAST = 0x1p-120f, MOST = 0x1p120f;
  float inner, softcap, factor, of_value = 1.f, of_mask = 0.f;

 public:
  static constexpr bool DROPS = MASKED || CAUSAL || LENGTHS >= 0;
  float scale;

  template <class Row> DEVICE explicit Transform(const Row& row)
      : inner(SOFTCAP || SIGNED ? row.numbers().inner : 1.f), softcap(row.numbers().softcap), factor(row.numbers().factor) {
    if constexpr (TEMPERATURES >= 0) {
      const float temperature = row.template scalar<greater(TEMPERATURES, 0)>();
      factor = temperature > 0.f ? lesser(greater(factor / temperature, LEAST), MOST) : INF - INF;
    }
    scale = factor;
    if constexpr (ADDS) {
      // Neither share is over a half, so that two values of finfo.min still have a finite sum. The value's is a power
      // of two, so that a mask of zero costs it no rounding.
      const u32 bits = as_bits(factor);
      of_value = 0.5f * (factor < 1.f ? as_float(bits & 0x7f800000) : 1.f);
      scale = 2.f * (factor < 1.f ? as_float(bits & 0x007fffff | 0x3f800000) : factor);
      of_mask = 1.f / scale;
    }
  }

  // The rest take one value of each row input.

  template <class... X> DEVICE bool drops(X... x) const { return MASKED && mask(x...) == (ADDS ? -INF : 0.f); }

  // u
  template <class... X> DEVICE float operator()(X... x) const {
    const float v = SOFTCAP ? softcap * squashed(x...) : inner * stored(x...);
    return drops(x...) ? -INF : ADDS ? fmaf(mask(x...), of_mask, v * of_value) : v;
  }

  // From the gradient of z to that of x.
  template <class... X> DEVICE float backward(float grad, X... x) const {
    const float t = SOFTCAP ? squashed(x...) : 0.f;
    return drops(x...) ? 0.f : grad * (SOFTCAP ? factor * (softcap * inner) * fmaf(-t, t, 1.f) : factor * inner);
  }

  // Where u has to be computed, it is reduced a chunk at a time, so that each is computed once and few are in hand.
  template <class State, class Tile> DEVICE State state_of(const Tile& tile) const {
    const float rate = scale * LOG2_E;
    if constexpr (!MASKED && !SOFTCAP && !SIGNED) {
      return State::of(tile, rate);
    } else {
      State state = State::empty();
      UNROLL for (int j = 0; j < Tile::CHUNK_COUNT; ++j) {
        if (!tile.has(j)) continue;
        auto chunk = tile.template computed<1>(j, *this);
        chunk.filled = 1;
        state = state.merge(State::of(chunk, rate), rate);
      }
      return state;
    }
  }

 private:
  template <class... X> DEVICE static float mask(X... x) { return nth<greater(MASK, 0)>(x...); }
  template <class... X> DEVICE static float stored(X... x) { return nth<greater(LOGITS, 0)>(x...); }
  template <class... X> DEVICE float squashed(X... x) const { return tanhf(inner * stored(x...)); }
};

// What is left of the transform once u is the row's first input.
struct Transformed {
  static constexpr bool DROPS = Transform::DROPS;
  float scale;

  template <class... X> DEVICE float operator()(float u, X...) const { return u; }
  template <class State, class Tile> DEVICE State state_of(const Tile& tile) const { return State::of(tile, scale * LOG2_E); }
};

// Calls formula(a row, its transform). With KEEPS_LOGITS, u waits in registers, and is not computed again to be stored.
template <class Row, class Formula> DEVICE void with_transform(Row& row, Formula formula) {
  const Transform transform(row);
  if constexpr (KEEPS_LOGITS) {
    auto logits = row.computed(transform);
    formula(logits, Transformed{transform.scale});
  } else {
    formula(row, transform);
  }
}
