// The transform from stored values x to logits: z = cap(scale * x) / temperature + mask.
//
// A logit is represented as z = `Transform::scale` * u, and that scale is applied only after the maximum of u has been
// subtracted. So a huge value or a tiny temperature cannot overflow. Without a softcap or an additive mask, u is x
// itself.
#pragma once
#include "rows/operations.cuh"
#include "rows/place.cuh"

// The host expresses the transform as z = factor * v + mask. With a softcap, v = softcap * tanh(inner * x). Without
// one, v = inner * x, where inner is 1, 0 or -1.
class Transform {
  static constexpr bool MASKED = MASK >= 0, ADDS = MASKED && sizeof(Operand<greater(MASK, 0)>::Type) > 1;
  static constexpr float LEAST = 0x1p-120f, MOST = 0x1p120f;
  float inner, softcap, factor, value_scale = 1.f, mask_scale = 0.f;

 public:
  static constexpr bool CAN_MASK = MASKED || CAUSAL || LENGTHS >= 0;
  float scale;

  template <class Row> DEVICE explicit Transform(const Row& row)
      : inner(SOFTCAP || SIGNED ? row.numbers().inner : 1.f), softcap(row.numbers().softcap), factor(row.numbers().factor) {
    if constexpr (TEMPERATURES >= 0) {
      const float temperature = row.template scalar<greater(TEMPERATURES, 0)>();
      factor = temperature > 0.f ? lesser(greater(factor / temperature, LEAST), MOST) : INF - INF;
    }
    scale = factor;
    if constexpr (ADDS) {
      // u = value_scale * v + mask_scale * mask. Neither coefficient exceeds 1/2, so that two values of finfo.min still
      // have a finite sum. value_scale is a power of two, so that a mask of zero adds no rounding error.
      const u32 bits = as_bits(factor);
      value_scale = 0.5f * (factor < 1.f ? as_float(bits & 0x7f800000) : 1.f);
      scale = 2.f * (factor < 1.f ? as_float(bits & 0x007fffff | 0x3f800000) : factor);
      mask_scale = 1.f / scale;
    }
  }

  // `is_masked`, `operator()` and `backward` take one value of each row input as `x`.

  template <class... X> DEVICE bool is_masked(X... x) const { return MASKED && mask(x...) == (ADDS ? -INF : 0.f); }

  // Returns u, which is -inf where the entry is masked out.
  template <class... X> DEVICE float operator()(X... x) const {
    const float v = SOFTCAP ? softcap * tanh_of(x...) : inner * stored(x...);
    return is_masked(x...) ? -INF : ADDS ? fmaf(mask(x...), mask_scale, v * value_scale) : v;
  }

  // Converts the gradient of z into the gradient of x.
  template <class... X> DEVICE float backward(float grad, X... x) const {
    const float t = SOFTCAP ? tanh_of(x...) : 0.f;
    return is_masked(x...) ? 0.f : grad * (SOFTCAP ? factor * (softcap * inner) * fmaf(-t, t, 1.f) : factor * inner);
  }

  // Reduces a tile's u to a state. If u differs from x, this goes chunk by chunk, so that each u is computed only once
  // and few of them occupy registers at a time.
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
  template <class... X> DEVICE float tanh_of(X... x) const { return tanhf(inner * stored(x...)); }
};

// The transform of a row whose first input is already u. Only the scale remains to be applied.
struct Transformed {
  static constexpr bool CAN_MASK = Transform::CAN_MASK;
  float scale;

  template <class... X> DEVICE float operator()(float u, X...) const { return u; }
  template <class State, class Tile> DEVICE State state_of(const Tile& tile) const { return State::of(tile, scale * LOG2_E); }
};

// Calls formula(row, transform). With KEEPS_LOGITS, u stays in registers, so the epilogue does not compute it again.
template <class Row, class Formula> DEVICE void with_transform(Row& row, Formula formula) {
  const Transform transform(row);
  if constexpr (KEEPS_LOGITS) {
    auto logits = row.computed(transform);
    formula(logits, Transformed{transform.scale});
  } else {
    formula(row, transform);
  }
}
