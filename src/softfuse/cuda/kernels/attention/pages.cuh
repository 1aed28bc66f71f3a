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
  const int box_rows = 1 << cache.log2_box_rows;
  bool is_spoilt = false;
  NO_UNROLL for (int first_row = 0; first_row < Rows::HEIGHT; first_row += WARP_THREADS * box_rows) {
    const int row = first_row + lane_index() * box_rows, key = first_key + row;
    const int from = greater(work.first_key - key, 0), to = lesser(work.columns - key, box_rows);
    const u32 column = u32(key) / cache.page_size, slot = key - column * cache.page_size;
    int page = NO_PAGE;
    if (row < Rows::HEIGHT && from < to) {
      const i64 entry = load_index(arguments.table + work.streamed_origin * cache.table_stride, cache.table, column);
      if (u64(entry) < u64(cache.pages)) page = entry;
      else is_spoilt = true;
    }
    const int head = uniform(work.streamed_head), boxes = lesser(WARP_THREADS, (Rows::HEIGHT - first_row) >> cache.log2_box_rows);
    const u32 partial = ballot(page != NO_PAGE && to - from < box_rows);
    wait();
    if (!partial && box_rows == MAX_BOX_ROWS) {
      constexpr int BOXES = Rows::HEIGHT / MAX_BOX_ROWS;
      Coordinates at[BOXES];
      UNROLL for (int box = 0; box < BOXES; ++box) at[box] = {0, from_lane(slot, box), head, from_lane(page, box)};
      if (is_elected()) {
        UNROLL for (int box = 0; box < BOXES; ++box) tile.from_row(box * MAX_BOX_ROWS).load(maps.box, at[box], barrier);
      }
      continue;
    }
    NO_UNROLL for (int box = 0; box < boxes; ++box) {
      const Rows rows = tile.from_row(first_row + box * box_rows);
      const int own_slot = from_lane(slot, box), own_page = from_lane(page, box);
      if (!(partial >> box & 1)) {
        if (is_elected()) rows.load(maps.box, {0, own_slot, head, own_page}, barrier);
        continue;
      }
      const int own_from = from_lane(from, box), own_to = from_lane(to, box);
      NO_UNROLL for (int r = 0; r < box_rows; ++r) {
        const Coordinates at{0, own_slot + r, head, r >= own_from && r < own_to ? own_page : NO_PAGE};
        if (is_elected()) rows.from_row(r).load(maps.row, at, barrier);
      }
    }
  }
  return is_spoilt;
}
