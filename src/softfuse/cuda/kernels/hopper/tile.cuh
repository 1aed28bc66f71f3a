// A matrix of 16-bit values in shared memory, in the layout that TMA writes and wgmma reads.
//
// A tile is a row of panels, and a panel is ROWS x 64 values: 128 bytes a row. Under the 128-byte swizzle, the 16-byte
// chunk c of row r lies at position c ^ (r % 8) of that row. A slice is 16 columns or 16 rows: what one wgmma sums
// over.
#pragma once
#include "hopper/ring.cuh"

constexpr int PANEL_COLUMNS = 64, PANEL_ROW_BYTES = 128, CHUNK_BYTES = 16, SLICE = 16;
constexpr int SWIZZLE_ROWS = 8, SWIZZLE_BYTES = SWIZZLE_ROWS * PANEL_ROW_BYTES;

// Where panel p starts, in a tile that starts `at`.
DEVICE Coordinates panel_at(Coordinates at, int p) {
  return {at.column + p * PANEL_COLUMNS, at.row, at.head, at.batch};
}

template <int ROWS, int COLUMNS> struct Tile {
  static constexpr int HEIGHT = ROWS, PANELS = (COLUMNS + PANEL_COLUMNS - 1) / PANEL_COLUMNS;
  static constexpr int PANEL_BYTES = ROWS * PANEL_ROW_BYTES, BYTES = PANELS * PANEL_BYTES;
  static constexpr int PANEL_SLICES = PANEL_COLUMNS / SLICE, PANEL_CHUNKS = PANEL_ROW_BYTES / CHUNK_BYTES;
  static_assert(ROWS % SLICE == 0 && COLUMNS % SLICE == 0);

  u32 address;  // a multiple of SWIZZLE_BYTES

  // The same panels, from a row that is a multiple of SWIZZLE_ROWS. For `load` any row will do, because TMA swizzles by
  // the address.
  DEVICE Tile from_row(int row) const { return {address + row * PANEL_ROW_BYTES}; }

  // Starts to load BYTES bytes. The map's box must be one panel.
  DEVICE void load(const TensorMap& map, Coordinates at, u32 barrier) const {
    UNROLL for (int p = 0; p < PANELS; ++p) tma_load(address + p * PANEL_BYTES, map, panel_at(at, p), barrier);
  }

  // Starts to load as many rows as the map's box has, into both blocks of a cluster.
  DEVICE void load_into_pair(const TensorMap& map, Coordinates at, u32 barrier) const {
    UNROLL for (int p = 0; p < PANELS; ++p)
      tma_load_into_pair(address + p * PANEL_BYTES, map, panel_at(at, p), barrier);
  }

  DEVICE static void prefetch(const TensorMap& map, int row, int head, int batch) {
    UNROLL for (int p = 0; p < PANELS; ++p) tma_prefetch(map, {p * PANEL_COLUMNS, row, head, batch});
  }

  // The address of a row's columns from 8 * index on.
  DEVICE u32 chunk(int row, int index) const {
    const int position = index % PANEL_CHUNKS ^ row % SWIZZLE_ROWS;
    return address + index / PANEL_CHUNKS * PANEL_BYTES + row * PANEL_ROW_BYTES + position * CHUNK_BYTES;
  }

  // This lane's address for `load_matrices` or `store_matrices`, to move the first 16 rows of a slice of columns.
  DEVICE u32 matrices(int slice) const {
    const u32 lane = lane_index();
    return chunk(lane % SLICE, 2 * (slice % PANEL_SLICES) + lane / SLICE) + slice / PANEL_SLICES * PANEL_BYTES;
  }

  // The descriptor of a slice of columns, for a product that sums over this tile's columns (K-major).
  DEVICE u64 column_slice(int slice) const {
    return descriptor(CHUNK_BYTES, slice / PANEL_SLICES * PANEL_BYTES + slice % PANEL_SLICES * 2 * CHUNK_BYTES);
  }

  // The descriptor of a slice of rows, for a product that sums over this tile's rows (MN-major).
  DEVICE u64 row_slice(int slice) const { return descriptor(PANEL_BYTES, slice * SLICE * PANEL_ROW_BYTES); }

 private:
  // The fields count 16 bytes. From bit 0: the start. From bit 16: the leading offset, between panels, which K-major
  // operands ignore. From bit 32: the stride, between groups of 8 rows. From bit 62: the swizzle, where 1 is 128 bytes.
  DEVICE u64 descriptor(u32 leading_bytes, u32 offset) const {
#if SOFTFUSE_CLUSTER > 1
    const u32 start = address % (1 << 18);  // The high bits hold the block's rank, and would spill into the next field.
#else
    const u32 start = address;
#endif
    const u32 low = start / 16 + (leading_bytes / 16 << 16) + offset / 16;
    return 1ull << 62 | u64(SWIZZLE_BYTES / 16) << 32 | low;
  }
};
