// How the safe pass keeps a masked NaN out of a product, where it would leak through 0 * NaN. A streamed row that is
// not finite is zeroed in shared memory. Its column of scores becomes NaN instead, which the mask can then remove.
#pragma once
#include "attention/pipeline.cuh"

// Zeroes those 16-byte chunks of a tile's row that hold a value that is not finite, and returns whether there were any.
template <int ROWS, int COLUMNS> DEVICE bool zero_non_finite(Tile<ROWS, COLUMNS> tile, int row) {
  bool found = false;
  UNROLL for (int index = 0; index < COLUMNS * sizeof(Element) / CHUNK_BYTES; ++index) {
    const Bits<CHUNK_BYTES> bits = load_tile_bits<CHUNK_BYTES>(tile.chunk(row, index));
    Finiteness<Element> finiteness;
    UNROLL for (int w = 0; w < bits.WORDS; ++w) finiteness.include(0, bits.word[w]);
    if (!finiteness.is_finite(0)) store_tile_bits(tile.chunk(row, index), {}), found = true;
  }
  return found;
}

// All the consumers call this together, before any of them multiplies the tiles.
template <class Pass, class... Tiles> DEVICE void screen(Tiles... tiles) {
  constexpr int THREADS = Pass::WARPGROUPS * WARPGROUP_THREADS, BARRIER = 1 + Pass::WARPGROUPS;
  static_assert(Pass::BLOCK_N <= THREADS);
  const int row = thread_index() - WARPGROUP_THREADS;
  named_sync(BARRIER, THREADS);  // The previous step's poison has been read.
  if (row < Pass::BLOCK_N) {
    Buffers<Pass>::of_block().poison[row] = (zero_non_finite(tiles, row) + ...) ? as_float(0x7fffffff) : 0.f;
    fence_async_proxy();
  }
  named_sync(BARRIER, THREADS);
}

// What to add to a lane's score i: NaN if `screen` zeroed a part of that column's row, and otherwise 0.
template <class Pass> DEVICE float poison_of(int i) {
  return Buffers<Pass>::of_block().poison[lane_column() + column_of(i)];
}
