// The two terms of each query in a backward pass. The queries pass computes them, and leaves them for the keys pass.
//
// - The offset gives a probability as 2^(rate * score - offset). It is the saved state, rounded into one number. If
//   that would lose too much, the offset is NaN. Then every tile that uses it goes to the safe pass, which reads the
//   state.
// - The mean is the probability-weighted mean of dP, O·dO (FlashAttention's D), less any upstream gradient of the lse.
//
// `RowTerms` and `ColumnTerms` give them for a lane's score i, where the queries are the rows or the columns.
#pragma once
#include "attention/scores.cuh"

DEVICE Vector<float, 2> load_state(const float* state) { return {load_global<8>(state)}; }

DEVICE float exponent_from_state(float score, float rate, Vector<float, 2> state) {
  return fmaf(score - state[0], rate, -state[1]);
}

class RowTerms {
  struct ByRow {
    float values[LANE_ROWS];
    DEVICE float operator[](int i) const { return values[row_of(i)]; }
  };

  Vector<float, 2> states[LANE_ROWS];
  float lse_grads[LANE_ROWS];
  ByRow offset_of, mean_of;

 public:
  // The loads take as long as the first products, so nothing uses them before `complete`.
  DEVICE void start_loading(const Arguments& arguments, const Work& work, int first_row) {
    UNROLL for (int r = 0; r < LANE_ROWS; ++r) {
      const int row = lesser(greater(first_row + lane_row(r), 0), work.rows - 1);
      const i64(&strides)[3] = arguments.grad_lse_strides;
      const int token = work.own_origin + row;
      const i64 index = RAGGED ? ragged_index(arguments, token, work.head) : work.head_start + row;
      states[r] = load_state(arguments.state + 2 * index);
      const i64 offset = work.batch * strides[0] + work.head * strides[1] + token * strides[2];
      lse_grads[r] = GRAD_LSE ? as_float(load_global<4>(arguments.grad_lse + offset).word[0]) : 0.f;
    }
  }

  // Both tiles start at this warp's first row. The first columns of dO are taken from `held`.
  template <int HELD, class Grad, class Output>
  DEVICE void sum_mean(const Fragments<Element, HELD>& held, Grad grad, Output output) {
    float sums[4] = {};
    UNROLL for (int s = 0; s < VALUE_DIM / SLICE; ++s) {
      u32 grads[4], outputs[4];
      if (s >= held.SLICES) load_matrices(grads, grad.matrices(s));
      load_matrices(outputs, output.matrices(s));
      UNROLL for (int i = 0; i < 8; ++i) {
        const u32 pair = s < held.SLICES ? held.slices[s][i / 2] : grads[i / 2];
        sums[i / 2] = fmaf(unpack(Element{}, pair, i % 2), unpack(Element{}, outputs[i / 2], i % 2), sums[i / 2]);
      }
    }
    UNROLL for (int r = 0; r < LANE_ROWS; ++r) mean_of.values[r] = Quad::sum(sums[r] + sums[r + 2]);
  }

  DEVICE void complete(const Arguments& arguments, const Work& work, int first_row) {
    UNROLL for (int r = 0; r < LANE_ROWS; ++r) {
      const int row = first_row + lane_row(r);
      const float offset = fmaf(states[r][0], arguments.scaling.rate, states[r][1]);
      const bool is_empty = states[r][0] == -INF;
      offset_of.values[r] = is_empty ? INF : fabsf(offset) < MAX_OFFSET ? offset : as_float(0x7fffffff);
      mean_of.values[r] -= lse_grads[r];
      const int term = lane_index() % QUAD_LANES;
      const i64 line = 2 * i64(work.flat_head) + term;
      const float value = term ? mean_of.values[r] : offset_of.values[r];
      float* target = arguments.terms + line * arguments.terms_stride + work.own_origin + row;
      store_global_if((term < 2) & work.has_row(row), target, value);
    }
  }

  DEVICE ByRow offsets() const { return offset_of; }
  DEVICE ByRow means() const { return mean_of; }

  DEVICE float safe_exponent(int i, float score, float rate, float offset) const {
    return offset == offset ? fmaf(score, rate, -offset) : exponent_from_state(score, rate, states[row_of(i)]);
  }
};

// Queries past the last have terms of 0, as the producer fills them in.
template <int N> struct ColumnTerms {
  u32 address;         // of N offsets and then N means, in shared memory
  const float* state;  // of the tile's first query
  i64 state_stride;    // in queries

  struct ByColumn {
    Vector<float, 2> pairs[N / 8];
    DEVICE float operator[](int i) const { return pairs[i / 4][i % 2]; }
  };

  DEVICE ByColumn offsets() const { return load(0); }
  DEVICE ByColumn means() const { return load(1); }

  DEVICE float safe_exponent(int i, float score, float rate, float offset) const {
    if (offset == offset) return fmaf(score, rate, -offset);
    return exponent_from_state(score, rate, load_state(state + 2 * state_stride * (lane_column() + column_of(i))));
  }

 private:
  DEVICE ByColumn load(int term) const {
    ByColumn loaded;
    UNROLL for (int n = 0; n < N / 8; ++n)
      loaded.pairs[n] = {load_tile_bits<8>(address + (term * N + 8 * n + lane_column()) * u32(sizeof(float)))};
    return loaded;
  }
};
