// Loads a tile of keys or values from a paged cache. The lanes of a warp look up one box of rows each, and TMA gathers
// the boxes into the same layout that a dense tile has. A box lies within one page.
//
// No slot that the item does not keep is read, so such slots may hold NaN at no cost. TMA fills their rows with zeros,
// as it does for any page outside the tensor. A box that is kept only in part is loaded row by row.
#pragma once
#include "attention/agenda.cuh"
#include "attention/work.cuh"
#include "hopper/tile.cuh"

// Loads one item's tiles in order. Its instructions delay the consumer warps that share its scheduler, so it looks up
// 32 boxes at a time, whichever tiles they belong to.
template <class Rows> class PageLoader {
  static constexpr int NO_PAGE = -1;
  // The boxes that are issued together. One at a time waits for each, and more would spill uniform registers.
  static constexpr int BATCH = 2;
  static_assert(Rows::HEIGHT % (BATCH * MAX_BOX_ROWS) == 0);

  const Arguments& arguments;
  const PageMaps& maps;
  const Work& work;
  const int head, box_rows;
  int next_key;            // of the first box that has not been looked up
  int box = WARP_THREADS;  // the lane that has the next box to load
  u32 partial = 0;         // a bit for each lane whose box is kept only in part
  int page, slot, from, to;  // of this lane's box, of which the rows in [from, to) are kept

 public:
  bool is_spoilt = false;  // whether it has met a page number outside the cache

  DEVICE PageLoader(const Arguments& arguments, const PageMaps& maps, const Work& work)
      : arguments(arguments), maps(maps), work(work), head(uniform(work.streamed_head)),
        box_rows(arguments.cache.box_rows), next_key(uniform(work.start) * Rows::HEIGHT) {}

  // Calls `wait` before it writes to the tile.
  template <class Wait> DEVICE void load(Rows tile, u32 barrier, Wait wait) {
    if (box == WARP_THREADS) look_up();
    wait();
    NO_UNROLL for (int row = 0;;) {
      if (partial >> box & (1 << BATCH) - 1) {
        NO_UNROLL for (int n = 0; n < BATCH; ++n) load_rows(tile.from_row(row + n * box_rows), barrier, box + n);
      } else {
        load_boxes<BATCH>(tile.from_row(row), barrier, box);
      }
      box += BATCH, row += BATCH * box_rows;
      if (row == Rows::HEIGHT) return;
      if (box == WARP_THREADS) look_up();
    }
  }

 private:
  DEVICE void look_up() {
    const Cache& cache = arguments.cache;
    const int key = next_key + lane_index() * box_rows;
    const u32 column = u32(key) / cache.page_size;
    page = NO_PAGE, slot = key - column * cache.page_size;
    from = greater(work.first_key - key, 0), to = lesser(work.columns - key, box_rows);
    if (from < to) {
      const i64 entry = load_index(arguments.table + work.streamed_origin * cache.table_stride, cache.table, column);
      if (u64(entry) < u64(cache.pages)) page = entry;
    }
    is_spoilt |= any_lane(from < to && page == NO_PAGE);
    partial = ballot(page != NO_PAGE && to - from < box_rows);
    box = 0, next_key += WARP_THREADS * box_rows;
  }

  template <int COUNT> DEVICE void load_boxes(Rows rows, u32 barrier, int first) const {
    Coordinates at[COUNT];
    UNROLL for (int n = 0; n < COUNT; ++n) at[n] = {0, from_lane(slot, first + n), head, from_lane(page, first + n)};
    if (!is_elected()) return;
    UNROLL for (int n = 0; n < COUNT; ++n) rows.from_row(n * box_rows).load(maps.box, at[n], barrier);
  }

  DEVICE void load_rows(Rows rows, u32 barrier, int lane) const {
    if (!(partial >> lane & 1)) return load_boxes<1>(rows, barrier, lane);
    const int its_page = from_lane(page, lane), its_slot = from_lane(slot, lane);
    const int its_from = from_lane(from, lane), its_to = from_lane(to, lane);
    NO_UNROLL for (int r = 0; r < box_rows; ++r) {
      const Coordinates at{0, its_slot + r, head, r >= its_from && r < its_to ? its_page : NO_PAGE};
      if (is_elected()) rows.from_row(r).load(maps.row, at, barrier);
    }
  }
};
