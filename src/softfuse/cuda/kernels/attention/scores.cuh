// From a tile of products q·k to scores: the scale, the softcap and the mask.
#pragma once
#include "attention/scheduler.cuh"
#include "hopper/product.cuh"

constexpr float LN_2 = 0.6931471805599453f;

// The hardware's tanh is accurate to only 11 bits, and a softcap multiplies that error.
DEVICE float accurate_tanh(float x) {
  const float far = fmaf(-2.f, fast_reciprocal(1.f + fast_exp2(x * (2 * LOG2_E))), 1.f);
  return fabsf(x) < 0.04f ? fmaf(x * x * x, -1.f / 3, x) : far;
}

struct Score {
  float value, slope;  // The slope is the softcap's derivative.
};

DEVICE Score score_of(float product, const Scaling& scaling) {
  if constexpr (!SOFTCAP) return {PRESCALED ? product * scaling.inner : product, 1.f};
  const float tanh = accurate_tanh(product * scaling.inner);
  return {tanh * scaling.softcap, fmaf(-tanh, tanh, 1.f)};
}

// Which tiles of N columns a warp has to mask. In the interior tiles, all of its rows keep every column.
template <int N> struct Band {
  int interior_start, interior_stop;

  DEVICE static Band of(const Work& work, int first_row) {
    const u32 first = greater(work.first_column(first_row + WARP_ROWS - 1), 0);
    const u32 end = greater(work.last_column(first_row) + 1, 0);
    return {uniform(divide_up<u32>(first, N)), uniform(end / N)};
  }

  DEVICE bool is_edge(int tile) const { return tile < interior_start || tile >= interior_stop; }

  // Replaces the entries that are masked out with `fill`.
  DEVICE void mask(Accumulator<N>& x, float fill, const Work& work, int first_row, int tile) const {
    const int origin = tile * N + lane_column();
    int bounds[LANE_ROWS];
    if (tile < interior_start) {
      UNROLL for (int r = 0; r < LANE_ROWS; ++r) bounds[r] = work.first_column(first_row + lane_row(r)) - origin;
      UNROLL for (int i = 0; i < x.SIZE; ++i) x[i] = column_of(i) < bounds[row_of(i)] ? fill : x[i];
    }
    if (tile >= interior_stop) {
      UNROLL for (int r = 0; r < LANE_ROWS; ++r) bounds[r] = work.last_column(first_row + lane_row(r)) - origin;
      UNROLL for (int i = 0; i < x.SIZE; ++i) x[i] = column_of(i) > bounds[row_of(i)] ? fill : x[i];
    }
  }
};
