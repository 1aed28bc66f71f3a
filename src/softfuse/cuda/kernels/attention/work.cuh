// A `Work` describes an item, which is a tile of rows in one head, to all the warps of a block. They read lengths,
// masks and coordinates only from there, so one main loop serves dense, packed and paged keys.
#pragma once
#include "attention/arguments.cuh"
#include "hopper/ring.cuh"

enum class Kind {
  FAST,    // an item's first attempt
  REPAIR,  // an item again, for the safe pass
  IDLE,    // nothing for now, but an earlier item may yet need repair
  STOP,
};

// Where an item's rows and columns lie. A part that a call does not need is made of constants, and costs nothing.

template <bool IS_RAGGED> struct Origins {
  static constexpr int own_origin = 0, streamed_origin = 0;
};

template <> struct Origins<true> {
  int own_origin;       // The token of row 0. A ragged item counts its rows from the start of its own tile.
  int streamed_origin;  // The token of column 0, or with paged keys the row of the block table.
};

template <bool PACKS> struct HeadPacking {
  static constexpr int pack = 1;
  static constexpr bool is_outside = false;

  DEVICE static int token_of(int row) { return row; }
};

// A ragged forward pass gives each token `pack` adjacent rows, for that many query heads of one group. So a few queries
// can fill a tile, and a decode step reads its keys once for the whole group.
template <> struct HeadPacking<true> {
  int pack;
  u32 reciprocal;   // 2^16 / pack, rounded up, which divides any row of a tile exactly
  bool is_outside;  // whether the rows belong to no sequence, and so have no sink

  DEVICE int token_of(int row) const { return row * reciprocal >> 16; }
};

template <bool IS_PAGED> struct Paging {
  static constexpr int first_key = 0, splits = 1;
  static constexpr float key_scale = 1.f, value_scale = 1.f;
  static constexpr bool is_spoilt = false;
};

template <> struct Paging<true> {
  int first_key;      // The first column that any row keeps. No key before it is read, nor any from `columns` on.
  int splits, split;  // How many items share these rows' keys, and which of them this is.
  int first_part, first_merge;  // of the tile's first token: see split.cuh
  float key_scale, value_scale;
  bool is_spoilt;  // whether the length or a page number is out of range, which makes the results NaN
};

// A mask is a range of columns for each row. With low = -2 and high = 1:
//
//            column 0 1 2 3 4 5
//     row 0         x x . . . .
//     row 1         x x x . . .
//     row 2         x x x x . .
//     row 3         . x x x x .
struct Work : Origins<RAGGED>, HeadPacking<PACKS_HEADS>, Paging<PAGED> {
  Kind kind;
  int batch, first_row;
  int own_head, head;                 // of the own rows, and of the results
  int streamed_head, streamed_heads;  // the first head whose columns are streamed, and how many are
  int start, stop;                    // the tiles of columns to stream. There is at least one, even if all is masked.
  int rows, columns, low, high;
  int flat_head;   // `head`, counted over the whole batch
  i64 head_start;  // dense: the place of row 0 in a contiguous tensor that has a number for each row
  // Each consumer warp's ballot on the item. Lane 2 asks for repair. The forward pass has a use for lanes 0 and 1 of
  // every quad.
  u32 verdicts[12];
  static constexpr int REPAIR_LANE = 2;

  DEVICE int first_column(int row) const { return token_of(row) + low; }
  DEVICE int last_column(int row) const { return lesser(token_of(row) + high, columns - 1); }
  DEVICE bool has_row(int row) const { return u32(row) < u32(rows); }
  DEVICE bool is_empty(int row) const { return greater(first_column(row), first_key) > last_column(row); }
  DEVICE int head_of(int row) const { return head + row - token_of(row) * pack; }

  // Whether all the rows from this one on lie past the end. Only packed heads leave many such rows.
  DEVICE bool ends_before(int row) const { return PACKS_HEADS && row >= rows; }
};

// Consumers may hold two items at once, while the producers are ahead by another.
constexpr int QUEUE_SLOTS = 4;

struct Queue {
  Work slots[QUEUE_SLOTS];
  Ring<QUEUE_SLOTS> ring;

  DEVICE Work& operator[](u32 n) { return slots[ring.stage(n)]; }
};
