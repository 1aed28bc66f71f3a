// A warpgroup's matrices in registers, and their products with tiles. The source must use DEFINE_WGMMA for each width
// of accumulator before it includes this header.
//
// A warpgroup holds 64 rows, and each of its warps 16. A lane has two of those rows, 8 apart, which it shares with the
// other three lanes of its quad. Of every 8 columns it has two adjacent ones.
#pragma once
#include "base/state.cuh"
#include "hopper/tile.cuh"

constexpr int WARP_ROWS = 16, WARPGROUP_ROWS = 64, LANE_ROWS = 2, QUAD_LANES = 4;
using Quad = Lanes<1, QUAD_LANES>;

// This lane's row r, counted from its warp's first row.
DEVICE int lane_row(int r) { return lane_index() / QUAD_LANES + 8 * r; }
// This lane's first column.
DEVICE int lane_column() { return lane_index() % QUAD_LANES * 2; }

// 64 x N float32 values. A lane's value i lies in its row `row_of(i)`, at `lane_column() + column_of(i)`.
template <int N> struct Accumulator {
  static constexpr int SIZE = N / 2;
  float values[SIZE];

  DEVICE void clear() {
    UNROLL for (int i = 0; i < SIZE; ++i) values[i] = 0.f;
  }

  DEVICE float& operator[](int i) { return values[i]; }
  DEVICE float operator[](int i) const { return values[i]; }
};

DEVICE constexpr int row_of(int i) { return i / 2 % 2; }
DEVICE constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }

// 64 x N values of type T, as the left operand of a product. Word w of a slice holds two columns of row w % 2.
template <class T, int N> struct Fragments {
  static constexpr int SLICES = N / SLICE;
  u32 slices[SLICES ? SLICES : 1][4];

  DEVICE void round_from(const Accumulator<N>& from) {
    UNROLL for (int i = 0; i < N / 2; i += 2) slices[i / 8][i / 2 % 4] = pack(T{}, from[i], from[i + 1]);
  }

  // Loads the first N columns. `rows` starts at this warp's first row.
  template <class Rows> DEVICE void load(Rows rows) {
    UNROLL for (int s = 0; s < SLICES; ++s) load_matrices(slices[s], rows.matrices(s));
  }
};

template <int N> DEVICE void pin(Accumulator<N>& x) {
  UNROLL for (int i = 0; i < x.SIZE; ++i) pin(x[i]);
}

template <class T, int N> DEVICE void pin(Fragments<T, N>& x) {
  UNROLL for (int i = 0; i < 4 * x.SLICES; ++i) pin(x.slices[i / 4][i % 4]);
}

// Waits for all but the PENDING latest groups of products, after which their `operands` may be used.
template <int PENDING, class... Operands> DEVICE void wait_for_products(Operands&... operands) {
  wgmma_wait<PENDING>();
  (pin(operands), ...);
}

// Issues d = a bᵀ. The first HELD columns of a come from registers, which spares the bandwidth of shared memory. The
// others come from `a_tile`, which starts at this warpgroup's first row.
template <class T, int N, int K, int HELD, int ROWS>
DEVICE void multiply_transposed(Accumulator<N>& d, const Fragments<T, HELD>& a, Tile<ROWS, K> a_tile, Tile<N, K> b) {
  UNROLL for (int s = 0; s < HELD / SLICE; ++s) wgmma<false>(T{}, d.values, a.slices[s], b.column_slice(s), s > 0);
  UNROLL for (int s = HELD / SLICE; s < K / SLICE; ++s)
    wgmma<false>(T{}, d.values, a_tile.column_slice(s), b.column_slice(s), s > 0);
}

// Issues d += a b if `adds`, and d = a b if not.
template <class T, int N, int K>
DEVICE void multiply(Accumulator<N>& d, const Fragments<T, K>& a, Tile<K, N> b, bool adds) {
  UNROLL for (int s = 0; s < K / SLICE; ++s) wgmma<true>(T{}, d.values, a.slices[s], b.row_slice(s), adds || s > 0);
}
