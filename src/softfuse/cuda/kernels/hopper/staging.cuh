// The way out of an accumulator: rounded, through shared memory, and from there by TMA or in rows.
#pragma once
#include "hopper/product.cuh"

// Whether a lane's two rows held a value that is not finite, among the lane's own columns.
template <class T> class Finiteness {
  u32 sums[LANE_ROWS] = {};

 public:
  DEVICE void include(int r, u32 pair) { sums[r] = add_zero_times(T{}, sums[r], pair); }
  DEVICE bool is_finite(int r) const { return (sums[r] & 0x7fff7fff) == 0; }
};

// Rounds each row of `x` times its factor.
template <class T, int N>
DEVICE Fragments<T, N> rounded(const Accumulator<N>& x, const float (&factors)[LANE_ROWS], Finiteness<T>& finiteness) {
  Fragments<T, N> rows;
  UNROLL for (int i = 0; i < x.SIZE; i += 2) {
    const u32 pair = pack(T{}, x[i] * factors[row_of(i)], x[i + 1] * factors[row_of(i)]);
    rows.slices[i / 8][i / 2 % 4] = pair, finiteness.include(row_of(i), pair);
  }
  return rows;
}

// One warp's ring of PANELS panels of 16 rows. Since no other warp uses it, a store needs no barrier.
template <class T, int PANELS> class Staging {
  using Panel = Tile<WARP_ROWS, PANEL_COLUMNS>;
  u32 address, used = 0;

 public:
  static constexpr int BYTES = PANELS * Panel::BYTES;

  DEVICE explicit Staging(u32 address) : address(address) {}

  // Stores this warp's rows of `x`, each times its factor. The map's box must be one panel. If the row is negative, all
  // 16 rows must lie before the tensor.
  template <int N>
  DEVICE void store(const TensorMap& map, Coordinates at, const Accumulator<N>& x, const float (&factors)[LANE_ROWS]) {
    Finiteness<T> unused;
    store(map, at, x, factors, unused);
  }

  template <int N>
  DEVICE void store(const TensorMap& map, Coordinates at, const Accumulator<N>& x, const float (&factors)[LANE_ROWS],
                    Finiteness<T>& finiteness) {
    // A fence is slow, so one serves as many panels as the ring holds.
    constexpr int COUNT = divide_up(N, PANEL_COLUMNS), BATCH = PANELS % COUNT ? 1 : COUNT;
    UNROLL for (int first = 0; first < COUNT; first += BATCH) {
      const auto panel = [&](int n) { return Panel{address + (used + n) % PANELS * Panel::BYTES}; };
      tma_wait_read<PANELS - BATCH>();
      sync_warp();
      UNROLL for (int slice = 0; slice < BATCH * Panel::PANEL_SLICES; ++slice) {
        const int column = first * PANEL_COLUMNS + slice * SLICE;
        if (column >= N) continue;
        u32 words[4];
        UNROLL for (int w = 0; w < 4; ++w) {
          const int i = column / 2 + 2 * w;
          words[w] = pack(T{}, x[i] * factors[row_of(i)], x[i + 1] * factors[row_of(i)]);
          finiteness.include(row_of(i), words[w]);
        }
        store_matrices(panel(slice / Panel::PANEL_SLICES).matrices(slice % Panel::PANEL_SLICES), words);
      }
      fence_async_proxy();
      sync_warp();
      if (is_elected()) {
        UNROLL for (int n = 0; n < BATCH; ++n) {
          if (at.row >= 0) tma_store(map, panel_at(at, first + n), panel(n).address);
          tma_commit();
        }
      }
      used += BATCH;
    }
  }

  // Stores the first `rows` rows and `columns` columns of this warp's part of `x` without TMA, 16 bytes to a lane.
  // Row r goes to `address_of(r)`.
  template <int N, class AddressOf>
  DEVICE void store_rows(const Fragments<T, N>& x, int rows, int columns, AddressOf address_of) const {
    constexpr int ROWS_AT_ONCE = WARP_THREADS / Panel::PANEL_CHUNKS, ROUNDS = WARP_ROWS / ROWS_AT_ONCE;
    const int first_row = lane_index() / Panel::PANEL_CHUNKS, chunk = lane_index() % Panel::PANEL_CHUNKS;
    char* targets[ROUNDS];
    UNROLL for (int n = 0; n < ROUNDS; ++n) targets[n] = address_of(first_row + n * ROWS_AT_ONCE) + chunk * CHUNK_BYTES;
    UNROLL for (int p = 0; p < divide_up(N, PANEL_COLUMNS); ++p) {
      const Panel panel{address + p % PANELS * Panel::BYTES};
      if (p % PANELS == 0) sync_warp();
      UNROLL for (int slice = 0; slice < Panel::PANEL_SLICES; ++slice) {
        const int s = p * Panel::PANEL_SLICES + slice;
        if (s < x.SLICES) store_matrices(panel.matrices(slice), x.slices[s]);
      }
      sync_warp();
      const bool has_columns = p * PANEL_COLUMNS + chunk * int(CHUNK_BYTES / sizeof(T)) < columns;
      Bits<CHUNK_BYTES> chunks[ROUNDS];
      UNROLL for (int n = 0; n < ROUNDS; ++n)
        chunks[n] = load_tile_bits<CHUNK_BYTES>(panel.chunk(first_row + n * ROWS_AT_ONCE, chunk));
      UNROLL for (int n = 0; n < ROUNDS; ++n) {
        const bool has_row = first_row + n * ROWS_AT_ONCE < rows;
        store_global_if(has_row & has_columns, targets[n] + p * PANEL_ROW_BYTES, chunks[n]);
      }
    }
  }

  // Stores to the same address have no order, so this must come between them.
  DEVICE void wait_until_written() const { tma_wait_written(); }

  // A block must not exit while TMA still reads its shared memory.
  DEVICE void close() const { tma_wait_read<0>(); }
};
