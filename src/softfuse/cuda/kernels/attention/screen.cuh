// How the safe pass keeps a masked NaN out of a product, where it would leak through 0 * NaN: it zeroes the streamed
// rows that are not finite, in shared memory. A qk row has by then spoilt its own column of scores. For a vo row, NaN
// is added to that column as poison. Either way, the mask removes the NaN from the rows that do not keep the column.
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

// Screens the chosen tiles of a step. All the consumers call this together: after their products for the scores have
// completed if QK is set, and before any other product with the tiles.
template <class Pass, bool QK, bool VO> DEVICE void screen(u32 qk_use, u32 vo_use) {
  constexpr int THREADS = Pass::WARPGROUPS * WARPGROUP_THREADS, BARRIER = 1 + Pass::WARPGROUPS;
  static_assert(Pass::BLOCK_N <= THREADS);
  Buffers<Pass>& shared = Buffers<Pass>::of_block();
  const int row = thread_index() - WARPGROUP_THREADS;
  named_sync(BARRIER, THREADS);  // No one is still reading the tiles, or the previous step's poison.
  if (row < Pass::BLOCK_N) {
    if constexpr (QK) zero_non_finite(shared.qk(qk_use), row);
    shared.poison[row] = VO && zero_non_finite(shared.vo(vo_use), row) ? as_float(0x7fffffff) : 0.f;
    fence_async_proxy();
  }
  named_sync(BARRIER, THREADS);
}

// What to add to a lane's score i: NaN if `screen` zeroed a part of that column's vo row, and otherwise 0.
template <class Pass> DEVICE float poison_of(int i) {
  return Buffers<Pass>::of_block().poison[lane_column() + column_of(i)];
}
