// What the logits' epilogues share with the kernels that follow them.
//
// A product x·w + bias becomes u = inner * product, or softcap * tanh(inner * product). A logit is u over the row's
// temperature, so a probability p is proportional to 2^(rate * u).
#pragma once
#include "hopper/softcap.cuh"
#include "lm_head/arguments.cuh"

constexpr int LOGITS_N = 192;  // the classes in a tile of logits

DEVICE float u_of(float product, const Arguments& arguments) {
  return SOFTCAP ? arguments.softcap * accurate_tanh(product * arguments.inner) : product * arguments.inner;
}

// The reciprocal of a row's temperature, as in reference/transform.py.
DEVICE float factor_of(const Arguments& arguments, int row) {
  if (!arguments.temperatures) return arguments.factor;
  const float temperature = read(arguments.temperatures + row);
  return temperature > 0.f ? fminf(fmaxf(arguments.factor / temperature, 0x1p-120f), 0x1p120f) : INF - INF;
}

// The derivative of the tanh that gave u.
DEVICE float softcap_slope(float u, const Arguments& arguments) {
  const float tanh = u * fast_reciprocal(arguments.softcap);
  return SOFTCAP ? fmaf(-tanh, tanh, 1.f) : 1.f;
}

// One row's state in one tile. Each has its own maximum, so the results never depend on a reference.
using State = Choice<ENTROPY, EntropyState, Choice<SMOOTHS, SmoothingState<true>, SoftmaxState>::Type>::Type;
struct alignas(sizeof(State) > 8 ? 16 : 8) TileState { State state; };

DEVICE TileState* tile_states_at(const Arguments& arguments, int position) {
  return reinterpret_cast<TileState*>(arguments.tile_states) + i64(position) * divide_up(arguments.width, LOGITS_N);
}

// The forward pass may store a tile's exponentials as the row's slopes. If all tiles of a row measure them from one
// reference, the row differs from its probabilities by one factor, which the small operands of the gradient products
// can take. The reference is at most the token's u, so it is at most the maximum, and nothing of weight underflows.
//
// A tile whose maximum is too far above the reference measures from that maximum, and its row is rescaled afterwards.
// Float16 has too little range for a common reference, so all its rows are.
constexpr float HEADROOM = 64.f;     // how far above the reference a tile's maximum may be, in powers of two
constexpr float OWN_GAIN = 0x1p15f;  // what a tile that measures from its own maximum stores for that maximum

DEVICE bool shares_reference(float max, float reference, float rate) {
  return IS_SAME<Element, BFloat16> && (max - reference) * rate <= HEADROOM;
}
