// The tile scheduler. Blocks are persistent: one thread of each claims an item, which is a tile of rows in one head,
// describes it as a `Work`, and passes that to the block's other warps through a queue in shared memory.
//
// Only `describe` knows how items map to tensors. Everything else reads lengths, masks and coordinates from the `Work`.
#pragma once
#include "attention/arguments.cuh"
#include "hopper/ring.cuh"

enum class Kind {
  FAST,    // an item's first attempt
  REPAIR,  // an item again, for the safe pass
  IDLE,    // nothing for now, but an earlier item may yet need repair
  STOP,
};

// A mask is a range of columns for each row. With low = -2 and high = 1:
//
//            column 0 1 2 3 4 5
//     row 0         x x . . . .
//     row 1         x x x . . .
//     row 2         x x x x . .
//     row 3         . x x x x .
struct Work {
  Kind kind;
  int batch, first_row;
  int own_head, head;                 // of the own rows, and of the results
  int streamed_head, streamed_heads;  // the first head whose columns are streamed, and how many are
  int start, stop;                    // the tiles of columns to stream. There is at least one, even if all is masked.
  int rows, columns, low, high;
  int flat_head;   // `head`, counted over the whole batch
  i64 head_start;  // the place of row 0 in a contiguous tensor that has a number for each row
  // Each consumer warp's ballot on the item. Lane 2 asks for repair. The forward pass has a use for lanes 0 and 1 of
  // every quad.
  u32 verdicts[12];
  static constexpr int REPAIR_LANE = 2;

  DEVICE int first_column(int row) const { return row + low; }
  DEVICE int last_column(int row) const { return lesser(row + high, columns - 1); }
  DEVICE bool has_row(int row) const { return u32(row) < u32(rows); }
  DEVICE bool is_empty(int row) const { return greater(first_column(row), 0) > last_column(row); }
};

// Consumers may hold two items at once, while the producers are ahead by another.
constexpr int QUEUE_SLOTS = 4;

struct Queue {
  Work slots[QUEUE_SLOTS];
  Ring<QUEUE_SLOTS> ring;

  DEVICE Work& operator[](u32 n) { return slots[ring.stage(n)]; }
};

// Items are handed out in groups of heads, and within a group the longest first, so that the blocks finish together.
template <class Pass> DEVICE void describe(Work& work, const Arguments& arguments, u32 item) {
  const PassShape& shape = arguments.shapes[Pass::INDEX];
  // Counting from the end makes the one smaller group the first, which leaves a full group to even out the end.
  const u32 from_end = shape.items - 1 - item, group_items = shape.tiles * shape.together;
  const u32 group = from_end / group_items, place = from_end % group_items;
  const u32 heads = lesser<u32>(shape.together, shape.items / u32(shape.tiles) - group * shape.together);
  const u32 head = group * shape.together + place % heads, rank = place / heads;
  // Under a causal mask, the last queries and the first keys have the most work.
  const int first_row = shape.first_row + (Pass::OWNS_KEYS ? shape.tiles - 1 - rank : rank) * Pass::BLOCK_M;

  work.batch = head / shape.heads, work.head = head % shape.heads, work.first_row = first_row;
  work.own_head = Pass::OWNS_KEYS ? u32(work.head) / arguments.splits : work.head;
  work.streamed_heads = Pass::OWNS_KEYS ? u32(arguments.group) / arguments.splits : 1;
  work.streamed_head = Pass::OWNS_KEYS ? work.head * work.streamed_heads : u32(work.head) / arguments.group;
  work.rows = shape.rows, work.columns = shape.columns, work.low = shape.low, work.high = shape.high;
  work.flat_head = head, work.head_start = i64(head) * shape.rows;
  const int last_row = lesser(first_row + Pass::BLOCK_M, shape.rows) - 1;
  const u32 first_column = greater(work.first_column(first_row), 0), end = greater(work.last_column(last_row) + 1, 0);
  work.start = first_column / Pass::BLOCK_N;
  work.stop = greater<int>(divide_up<u32>(end, Pass::BLOCK_N), work.start + 1);
}

// The scheduling thread's loop. It calls `load(work)` for each item that it hands out, and claims the next item only
// after that: an earlier claim would be made with less knowledge of which block finishes first.
template <class Pass, class Load> DEVICE void schedule(Queue& queue, const Arguments& arguments, Load load) {
  static_assert(Pass::WARPGROUPS * WARPGROUP_WARPS * sizeof(u32) <= sizeof(Work::verdicts));
  const u32 items = arguments.shapes[Pass::INDEX].items;
  u32 item = block_index();
  for (u32 n = 0, idle = 0; idle < QUEUE_SLOTS; ++n) {
    Work& work = queue[n];
    queue.ring.wait_until_empty(n);
    u32 verdict = 0;
    if (n >= QUEUE_SLOTS && work.kind != Kind::IDLE) {
      UNROLL for (int warp = 0; warp < Pass::WARPGROUPS * WARPGROUP_WARPS; ++warp) verdict |= work.verdicts[warp];
    }
    const bool repairs = verdict >> Work::REPAIR_LANE & 1, is_new = !repairs && item < items;
    if (is_new) describe<Pass>(work, arguments, item);
    // Once every slot has come back idle, no verdict is outstanding.
    idle = repairs || is_new ? 0 : idle + 1;
    work.kind = repairs ? Kind::REPAIR : is_new ? Kind::FAST : idle < QUEUE_SLOTS ? Kind::IDLE : Kind::STOP;
    queue.ring.publish(n);
    if (!idle) load(work);
    if (is_new) item = items > block_count() ? block_count() + add_global(arguments.counters + Pass::INDEX, 1) : items;
  }
}

// The loop of another producer thread, which calls `load(work)` for each item.
template <class Load> DEVICE void follow_schedule(Queue& queue, Load load) {
  for (u32 n = 0;; ++n) {
    queue.ring.wait_until_full(n);
    const Kind kind = queue[n].kind;
    if (kind == Kind::STOP) return;
    if (kind != Kind::IDLE) load(queue[n]);
    queue.ring.release(n);
  }
}

// A call that has more items than blocks launches this first.
KERNEL(WARP_THREADS, 1) softfuse_attention_reset(GRID_CONSTANT const Arguments arguments) {
  launch_dependents();
  wait_for_earlier_kernels();
  if (thread_index() < PASSES) store_global<4>(arguments.counters + thread_index(), {});
}
