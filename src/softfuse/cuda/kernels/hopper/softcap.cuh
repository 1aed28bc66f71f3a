// The tanh of a softcap, in the epilogue of a product.
#pragma once
#include "base/state.cuh"

// The hardware's tanh is accurate to only 11 bits, and a softcap multiplies that error.
DEVICE float accurate_tanh(float x) {
  const float far = fmaf(-2.f, fast_reciprocal(1.f + fast_exp2(x * (2 * LOG2_E))), 1.f);
  return fabsf(x) < 0.04f ? fmaf(x * x * x, -1.f / 3, x) : far;
}
