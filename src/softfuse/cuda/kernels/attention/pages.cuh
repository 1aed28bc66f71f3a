// Loads a tile of keys or values from a paged cache. The lanes of a warp look up one box of rows each, and TMA gathers
// the boxes into the same layout that a dense tile has. A box lies within one page.
//
// No slot that the item does not keep is read, so such slots may hold NaN at no cost. TMA fills their rows with zeros,
// as it does for any page outside the tensor. A box that is kept only in part is loaded row by row.
#pragma once
#include "attention/agenda.cuh"
#include "attention/work.cuh"
#include "hopper/tile.cuh"

template <class Rows> class PageLoader {
  static constexpr int NO_PAGE = -1;
  // A loop takes about 70 cycles for each TMA instruction, and straight code far less. So the boxes go in unrolled
  // batches, one of which is a whole tile of the largest boxes. A round has at most one box for each lane.
  static constexpr int BATCH = Rows::HEIGHT / MAX_BOX_ROWS, ROUND = 4 * BATCH;
  static_assert(ROUND <= WARP_THREADS);

  const Arguments& arguments;
  const PageMaps& maps;
  const Work& work;
  const u32 barrier;
  const int head, box_rows;
  int page, slot, from, to;  // of this lane's box, of which the rows in [from, to) are kept

 public:
  DEVICE PageLoader(const Arguments& arguments, const PageMaps& maps, const Work& work, u32 barrier)
      : arguments(arguments), maps(maps), work(work), barrier(barrier), head(uniform(work.streamed_head)),
        box_rows(arguments.cache.box_rows) {}

  // Calls `wait` before it writes to the tile, and returns whether it met a page number outside the cache.
  template <class Wait> DEVICE bool load(Rows tile, int first_key, Wait wait) {
    bool is_spoilt = false;
    NO_UNROLL for (int first = 0; first < Rows::HEIGHT; first += ROUND * box_rows) {
      const int end = lesser(first + ROUND * box_rows, Rows::HEIGHT), own_row = first + lane_index() * box_rows;
      is_spoilt |= !look_up(first_key + own_row, own_row < end);
      const u32 partial = ballot(page != NO_PAGE && to - from < box_rows);
      wait();
      if (partial) {
        NO_UNROLL for (int box = 0, row = first; row < end; ++box, row += box_rows) {
          if (partial >> box & 1) load_rows(tile.from_row(row), box);
          else load_boxes<1>(tile.from_row(row), box);
        }
      } else {
        NO_UNROLL for (int box = 0, row = first; row < end; box += BATCH, row += BATCH * box_rows)
          load_boxes<BATCH>(tile.from_row(row), box);
      }
    }
    return any_lane(is_spoilt);
  }

 private:
  // Finds the box that starts at this key. Returns false if its page number is outside the cache.
  DEVICE bool look_up(int key, bool has_box) {
    const Cache& cache = arguments.cache;
    const u32 column = u32(key) / cache.page_size;
    page = NO_PAGE, slot = key - column * cache.page_size;
    from = greater(work.first_key - key, 0), to = lesser(work.columns - key, box_rows);
    if (!has_box || from >= to) return true;
    const i64 entry = load_index(arguments.table + work.streamed_origin * cache.table_stride, cache.table, column);
    if (u64(entry) < u64(cache.pages)) page = entry;
    return page != NO_PAGE;
  }

  template <int COUNT> DEVICE void load_boxes(Rows rows, int first) const {
    Coordinates at[COUNT];
    UNROLL for (int n = 0; n < COUNT; ++n) at[n] = {0, from_lane(slot, first + n), head, from_lane(page, first + n)};
    if (!is_elected()) return;
    UNROLL for (int n = 0; n < COUNT; ++n) rows.from_row(n * box_rows).load(maps.box, at[n], barrier);
  }

  DEVICE void load_rows(Rows rows, int box) const {
    const int its_page = from_lane(page, box), its_slot = from_lane(slot, box);
    const int its_from = from_lane(from, box), its_to = from_lane(to, box);
    NO_UNROLL for (int r = 0; r < box_rows; ++r) {
      const Coordinates at{0, its_slot + r, head, r >= its_from && r < its_to ? its_page : NO_PAGE};
      if (is_elected()) rows.from_row(r).load(maps.row, at, barrier);
    }
  }
};
