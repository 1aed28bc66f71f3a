// Loads a tile of keys or values from a paged cache. The lanes of a warp look up one box of rows each, and TMA gathers
// the boxes into the same layout that a dense tile has. A box lies within one page.
//
// No slot that the item does not keep is read, so such slots may hold NaN at no cost. TMA fills their rows with zeros,
// as it does for any page outside the tensor. A box that is kept only in part is loaded row by row.
#pragma once
#include "attention/agenda.cuh"
#include "attention/work.cuh"
#include "hopper/tile.cuh"

// Calls `wait` before it writes to the tile, and returns whether this lane met a page number outside the cache.
template <class Rows, class Wait>
DEVICE bool load_pages(Rows tile, const Arguments& arguments, const PageMaps& maps, const Work& work, int first_key,
                       u32 barrier, Wait wait) {
  constexpr int NO_PAGE = -1;
  const Cache& cache = arguments.cache;
  bool is_spoilt = false;
  NO_UNROLL for (int first_row = 0; first_row < Rows::HEIGHT; first_row += WARP_THREADS * cache.box_rows) {
    const int row = first_row + lane_index() * cache.box_rows, key = first_key + row;
    const int from = greater(work.first_key - key, 0), to = lesser(work.columns - key, cache.box_rows);
    const u32 column = u32(key) / cache.page_size, slot = key - column * cache.page_size;
    int page = NO_PAGE;
    if (row < Rows::HEIGHT && from < to) {
      const i64 entry = load_index(arguments.table + work.streamed_origin * cache.table_stride, cache.table, column);
      if (u64(entry) < u64(cache.pages)) page = entry;
      else is_spoilt = true;
    }
    wait();
    if (row >= Rows::HEIGHT) continue;
    if (page == NO_PAGE || to - from == cache.box_rows) {
      tile.from_row(row).load(maps.box, {0, int(slot), work.streamed_head, page}, barrier);
    } else {
      NO_UNROLL for (int r = 0; r < cache.box_rows; ++r) {
        const Coordinates at{0, int(slot) + r, work.streamed_head, r >= from && r < to ? page : NO_PAGE};
        tile.from_row(row + r).load(maps.row, at, barrier);
      }
    }
  }
  return is_spoilt;
}
