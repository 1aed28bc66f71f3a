// From a tile of products q·k to scores: the scale, the softcap and the mask.
#pragma once
#include "attention/scheduler.cuh"
#include "hopper/product.cuh"
#include "hopper/softcap.cuh"

constexpr float LN_2 = 0.6931471805599453f;
// The fast loops subtract one rounded number from a row's scaled scores. Below this size, its rounding changes a weight
// by a small part of what rounding that weight to `Element` does.
constexpr float MAX_OFFSET = IS_SAME<Element, Half> ? 0x1p11f : 0x1p14f;

struct Score {
  float value, slope;  // The slope is the softcap's derivative.
};

DEVICE Score score_of(float product, const Scaling& scaling) {
  if constexpr (!SOFTCAP) return {PRESCALED ? product * scaling.inner : product, 1.f};
  const float tanh = accurate_tanh(product * scaling.inner);
  return {tanh * scaling.softcap, fmaf(-tanh, tanh, 1.f)};
}

// The tiles of N columns in which all of a warpgroup's rows keep every column. The others are edge tiles.
struct Interior {
  int start, stop;

  template <int N> DEVICE static Interior of(const Work& work, int first_row) {
    const u32 first = greater(work.first_column(first_row + WARPGROUP_ROWS - 1), 0);
    // Rows outside the tensor need no weights, so a warpgroup that has only those may as well skip every strip.
    const bool has_rows = first_row + WARPGROUP_ROWS > 0 && !work.ends_before(first_row);
    const u32 end = has_rows ? greater(work.last_column(first_row) + 1, 0) : 0;
    return {uniform(divide_up<u32>(first, N)), uniform(lesser<int>(end / N, work.stop))};
  }

  DEVICE bool has(int tile) const { return (tile >= start) & (tile < stop); }
};

// A warp's mask in an edge tile. It works in strips of 32 columns, since a mask's edge crosses only one or two of them.
template <int N> class Mask {
  int firsts[LANE_ROWS], lasts[LANE_ROWS];  // that this lane's rows keep, counted from `lane_column()`

 public:
  static constexpr int STRIP = 32, STRIPS = divide_up(N, STRIP);
  // A bit for each strip: whether any of its entries is kept, and whether any is masked out.
  u32 kept, masked;

  DEVICE Mask(const Work& work, int first_row, int tile) {
    UNROLL for (int r = 0; r < LANE_ROWS; ++r) {
      firsts[r] = work.first_column(first_row + lane_row(r)) - tile * N - lane_column();
      lasts[r] = work.last_column(first_row + lane_row(r)) - tile * N - lane_column();
    }
    const int last_row = first_row + WARP_ROWS - 1, left = tile * N + lane_index() * STRIP, right = left + STRIP - 1;
    const bool has_rows = (last_row >= 0) & !work.ends_before(first_row);
    kept = ballot((work.first_column(first_row) <= right) & (work.last_column(last_row) >= left) & has_rows);
    masked = ballot((work.first_column(last_row) > left) | (work.last_column(first_row) < right));
  }

  // Replaces the entries that are masked out with `fill`, in those of the `strips` that have any.
  DEVICE void apply(Accumulator<N>& x, float fill, u32 strips = ~0u) const {
    UNROLL for (int strip = 0; strip < STRIPS; ++strip) {
      if (!((masked & strips) >> strip & 1)) continue;
      UNROLL for (int n = 0; n < STRIP / 2; ++n) {
        const int i = strip * STRIP / 2 + n;
        if (i < x.SIZE) x[i] = (column_of(i) < firsts[row_of(i)]) | (column_of(i) > lasts[row_of(i)]) ? fill : x[i];
      }
    }
  }
};
