// The tile scheduler. Blocks are persistent: one thread of each claims an item, describes it as a `Work`, and passes
// that to the block's other warps through a queue in shared memory.
//
// Only `DenseItems` and `RaggedItems` know how items map to tensors.
#pragma once
#include "attention/agenda.cuh"
#include "attention/work.cuh"

// In a ragged call a producer is a whole warp, whose lanes share the lookups of pages and the copies of terms. In a
// dense call it is lane 0 alone.
DEVICE bool leads_producer() { return !RAGGED || is_elected(); }

DEVICE void sync_producer() {
  if constexpr (RAGGED) sync_warp();
}

// The order of `items` items, of which each head has `tiles`. They are handed out in groups of heads, and within a
// group the longest first, so that the blocks finish together.
struct Order {
  u32 head, rank;  // A head's last item has rank 0.

  DEVICE Order(u32 item, u32 items, u32 tiles, u32 together) {
    // Counting from the end makes the one smaller group the first, which leaves a full group to even out the end.
    const u32 from_end = items - 1 - item, group_items = tiles * together;
    const u32 group = from_end / group_items, place = from_end % group_items;
    const u32 heads = lesser(together, items / tiles - group * together);
    head = group * together + place % heads, rank = place / heads;
  }
};

// Under a causal mask, the last queries and the first keys have the most work.
template <class Pass> DEVICE int tile_of_rank(int rank, int tiles) { return Pass::OWNS_KEYS ? tiles - 1 - rank : rank; }

// Completes a `Work` that has its head, its rows and its mask.
template <class Pass> DEVICE void find_streamed_tiles(Work& work, const Arguments& arguments) {
  work.own_head = Pass::OWNS_KEYS ? u32(work.head) / arguments.splits : work.head;
  work.streamed_heads = Pass::OWNS_KEYS ? u32(arguments.group) / arguments.splits : 1;
  work.streamed_head = Pass::OWNS_KEYS ? work.head * work.streamed_heads : u32(work.head) / arguments.group;
  const int last_row = lesser(work.first_row + Pass::BLOCK_M, work.rows) - 1;
  const u32 first = greater(work.first_column(work.first_row), 0), end = greater(work.last_column(last_row) + 1, 0);
  work.start = first / Pass::BLOCK_N;
  work.stop = greater<int>(divide_up<u32>(end, Pass::BLOCK_N), work.start + 1);
}

// The items that a block claims from a batch of equal lengths. It starts with the item of its own index.
template <class Pass> class DenseItems {
  const Arguments& arguments;
  u32 item = block_index();

  DEVICE const PassShape& shape() const { return arguments.shapes[Pass::INDEX]; }

 public:
  DEVICE explicit DenseItems(const Arguments& arguments) : arguments(arguments) {}

  DEVICE bool has_item() const { return item < u32(shape().items); }

  DEVICE void claim_next() {
    const u32 items = shape().items;
    item = items > block_count() ? block_count() + add_global(arguments.counters + Pass::INDEX, 1) : items;
  }

  DEVICE void describe(Work& work) const {
    const PassShape& shape = this->shape();
    const Order order(item, shape.items, shape.tiles, shape.together);
    work.batch = order.head / shape.heads, work.head = order.head % shape.heads;
    work.first_row = shape.first_row + tile_of_rank<Pass>(order.rank, shape.tiles) * Pass::BLOCK_M;
    work.rows = shape.rows, work.columns = shape.columns, work.low = shape.low, work.high = shape.high;
    work.flat_head = order.head, work.head_start = i64(order.head) * shape.rows;
    find_streamed_tiles<Pass>(work, arguments);
  }
};

// The items that a block claims from the agenda of a ragged batch. Each sequence is ordered like a dense batch of one.
template <class Pass> class RaggedItems {
  const Arguments& arguments;
  u32 item, end;           // The claimed item exists only if it lies before `end`, the end of its queue.
  int queue;               // the agenda's queue that the block claims from
  bool has_moved = false;  // whether the block has left the queue that it started in

  DEVICE const PassShape& shape() const { return arguments.shapes[Pass::INDEX]; }
  DEVICE Agenda* agenda() const { return Agenda::of(arguments, Pass::INDEX); }

  DEVICE void move_if_empty() {
    if (!PAGED || item < end || has_moved) return;
    has_moved = true, queue ^= 1;
    end = load_global<4>(agenda()->ends + queue).word[0];
    item = add_global(agenda()->next + queue, 1);
  }

 public:
  DEVICE explicit RaggedItems(const Arguments& arguments) : arguments(arguments) {
    const Bits<16> words = load_global<16>(agenda());
    const u32 wide_end = words.word[Agenda::WIDE], narrow_end = words.word[Agenda::NARROW];
    const u32 narrow_blocks = words.word[2];
    const bool is_narrow = block_index() < narrow_blocks;
    queue = is_narrow ? Agenda::NARROW : Agenda::WIDE, end = is_narrow ? narrow_end : wide_end;
    item = is_narrow ? wide_end + block_index() : block_index() - narrow_blocks;
    if (leads_producer()) move_if_empty();
  }

  DEVICE bool has_item() const { return item < end; }

  DEVICE void claim_next() {
    item = add_global(agenda()->next + queue, 1);
    move_if_empty();
  }

  template <class RaggedWork> DEVICE void describe(RaggedWork& work) const {
    const PassShape& shape = this->shape();
    const Sequence sequence = agenda()->load_slot(item / shape.heads);
    const int columns = greater(sequence.columns, 0), pack = PACKS_HEADS ? arguments.batch.pack : 1;
    const u32 tiles = divide_up<u32>(sequence.rows, shape.tile_tokens), splits = PAGED ? sequence.splits : 1;
    const u32 pieces = tiles * splits;
    const u32 cached = shape.cached_columns / u32(greater(columns, 1));
    const u32 together = lesser<u32>(greater(greater(cached, block_count() / pieces), 1u), shape.heads);
    const Order order(item - sequence.first_slot * shape.heads, pieces * shape.heads, pieces, together);
    const int token = tile_of_rank<Pass>(order.rank / splits, tiles) * shape.tile_tokens;

    work.batch = work.first_row = 0, work.flat_head = work.head = order.head * pack;
    work.own_origin = sequence.own_origin + token;
    // Past the tensor's end TMA reads zeros, so the tokens outside every sequence meet no NaN.
    work.streamed_origin = !PAGED && sequence.is_outside() ? shape.columns : sequence.streamed_origin;
    const int tokens = lesser(sequence.rows - token, shape.tile_tokens);
    const int diagonal = token + (!PAGED && arguments.batch.is_top_left ? 0 : columns - sequence.rows);
    work.rows = tokens * pack;
    work.low = greater(diagonal + shape.low, -Pass::BLOCK_M), work.high = lesser(diagonal + shape.high, columns);
    work.columns = greater(lesser(work.high + tokens, columns), 0);
    if constexpr (PACKS_HEADS)
      work.pack = pack, work.reciprocal = arguments.batch.reciprocal, work.is_outside = sequence.is_outside();
    find_streamed_tiles<Pass>(work, arguments);
    if constexpr (PAGED) describe_pages(work, sequence, token, order.rank % splits);
  }

 private:
  // Narrows the work to one split of its keys. If there are fewer tiles than splits, some splits have no keys.
  template <class PagedWork>
  DEVICE void describe_pages(PagedWork& work, Sequence sequence, int token, u32 split) const {
    const u32 tiles = work.stop - work.start, each = tiles / sequence.splits, longer = tiles % sequence.splits;
    work.start += split * each + lesser(split, longer);
    const int stop = work.start + each + (split < longer);
    work.stop = greater(stop, work.start + 1), work.columns = lesser(work.columns, stop * Pass::BLOCK_N);
    work.first_key = greater(work.low, work.start * Pass::BLOCK_N);

    const Batch& batch = arguments.batch;
    work.splits = sequence.splits, work.split = split, work.is_spoilt = sequence.columns < 0;
    work.first_merge = sequence.first_merge + token * batch.query_heads;
    work.first_part = sequence.first_part + token * batch.query_heads * sequence.splits;
    const auto scale_of = [&](const float* scales, int stride) {
      return scales ? as_float(load_global<4>(scales + work.streamed_head * i64(stride)).word[0]) : 1.f;
    };
    work.key_scale = scale_of(arguments.k_scale, arguments.cache.k_scale_stride);
    work.value_scale = scale_of(arguments.v_scale, arguments.cache.v_scale_stride) * arguments.cache.v_scale;
  }
};

// The scheduling producer's loop. It calls `load(work)` for each item that it hands out, and claims the next item only
// after that: an earlier claim would be made with less knowledge of which block finishes first.
template <class Pass, class Load> DEVICE void schedule(Queue& queue, const Arguments& arguments, Load load) {
  static_assert(Pass::WARPGROUPS * WARPGROUP_WARPS * sizeof(u32) <= sizeof(Work::verdicts));
  typename Choice<RAGGED, RaggedItems<Pass>, DenseItems<Pass>>::Type items(arguments);
  for (u32 n = 0, idle = 0; idle < QUEUE_SLOTS; ++n) {
    Work& work = queue[n];
    Kind kind;
    queue.ring.wait_until_empty(n);
    if (leads_producer()) {
      u32 verdict = 0;
      if (n >= QUEUE_SLOTS && work.kind != Kind::IDLE) {
        UNROLL for (int warp = 0; warp < Pass::WARPGROUPS * WARPGROUP_WARPS; ++warp) verdict |= work.verdicts[warp];
      }
      const bool repairs = verdict >> Work::REPAIR_LANE & 1, is_new = !repairs && items.has_item();
      if (is_new) items.describe(work);
      // Once every slot has come back idle, no verdict is outstanding.
      kind = repairs ? Kind::REPAIR : is_new ? Kind::FAST : idle + 1 < QUEUE_SLOTS ? Kind::IDLE : Kind::STOP;
      work.kind = kind;
      queue.ring.publish(n);
    }
    if constexpr (RAGGED) sync_warp(), kind = Kind(uniform(int(work.kind)));
    idle = kind == Kind::REPAIR || kind == Kind::FAST ? 0 : idle + 1;
    if (!idle) load(work);
    if (kind == Kind::FAST && leads_producer()) items.claim_next();
  }
}

// The loop of another producer, which calls `load(work)` for each item.
template <class Load> DEVICE void follow_schedule(Queue& queue, Load load) {
  for (u32 n = 0;; ++n) {
    queue.ring.wait_until_full(n);
    const Kind kind = queue[n].kind;
    if (kind == Kind::STOP) return;
    if (kind != Kind::IDLE) load(queue[n]);
    sync_producer();
    queue.ring.release(n);
  }
}

// A dense call that has more items than blocks launches this first.
KERNEL(WARP_THREADS, 1) softfuse_attention_reset(GRID_CONSTANT const Arguments arguments) {
  launch_dependents();
  wait_for_earlier_kernels();
  if (thread_index() < PASSES) store_global<4>(arguments.counters + thread_index(), {});
}
