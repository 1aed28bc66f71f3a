// The kernel that writes a ragged call's agenda: it reads the lengths, decides on split-KV, and sorts the sequences.
// Its constants in capitals are explained in cuda/attention/tuning.py.
#pragma once
#include "attention/agenda.cuh"

class Planner {
 public:
  static constexpr int MAX_WARPS = 32;

 private:
  static constexpr int QUEUE_BUCKETS = WARP_THREADS, BUCKETS = 2 * QUEUE_BUCKETS;

  // The totals over the sequences. They are summed in a fixed order, because they decide the splits, which change the
  // last bit of a result. A step is one tile of columns in one item, and ROW_STEPS counts it once for each of its rows.
  enum { TILES, STEPS, NARROW_STEPS, ROW_STEPS, MOST_STEPS, TOTALS };

  struct Shared {
    float totals[TOTALS][MAX_WARPS];
    u32 counts[BUCKETS], cursors[BUCKETS];  // in slots
    u32 ends[2], parts, merges;
  };

  // A sequence's work in each head.
  struct Size {
    u32 tiles, steps;  // The steps are those of its longest tile.
    bool is_narrow;
  };

  struct Entry {
    Sequence sequence;
    Size size;
  };

  const Arguments& arguments;
  const PassShape& shape;
  const Batch& batch;
  Shared& shared = block_shared<Shared>();
  float totals[TOTALS] = {};
  // A thread keeps its first sequence. Only a large batch gives it more, which `each_sequence` reads again each time.
  Entry first;
  // The thread's last sequence that may have rows. Later walks stop there, since boundaries often end in empty padding.
  int last;
  bool has_boundaries = true;  // If false, the boundaries are ignored, and every token lies outside the sequences.
  u32 split_steps = ~0u >> 1;  // A tile with more steps than this is split.

 public:
  DEVICE explicit Planner(const Arguments& arguments)
      : arguments(arguments), shape(arguments.shapes[PASSES > 1 ? block_index() : 0]), batch(arguments.batch) {}

  DEVICE void run() {
    if (thread_index() < WARP_THREADS) shared.counts[lane_index()] = shared.counts[QUEUE_BUCKETS + lane_index()] = 0;
    if (thread_index() == 0) shared.parts = shared.merges = 0;
    start();
    add_up();
    // Only boundaries that fall can make the sequences overlap, and need more slots than the host has allowed.
    if (totals[TILES] > batch.most_tiles) has_boundaries = false, start();
    else if (PAGED && batch.part_rows) split_steps = choose_split_steps();

    each_sequence([&](Sequence, Size size) { add_shared(shared.counts[bucket_of(size)], slots_of(size)); });
    sync_block();
    if (thread_index() < WARP_THREADS) set_cursors();
    sync_block();
    each_sequence([&](Sequence sequence, Size size) { place(sequence, size); });
    if constexpr (PAGED) sync_block();
    if (thread_index() == 0) write_header();
  }

 private:
  DEVICE void start() { first = entry_of(thread_index() - 1), last = batch.sequences; }

  // Boundary n, where boundary -1 is the tensor's start and the one after the last is its end.
  DEVICE int boundary(const char* boundaries, IndexLayout layout, int n, int tokens) const {
    if (n > batch.sequences) return tokens;
    if (n < 0 || !has_boundaries) return 0;
    return boundaries ? lesser<i64>(greater<i64>(load_index(boundaries, layout, n), 0), tokens) : n;
  }

  // Sequence n, where the tokens before the first boundary count as sequence -1, and those after the last as one more.
  DEVICE Entry entry_of(int n) const {
    const bool owns_keys = PASSES > 1 && block_index() > 0, is_outside = n < 0 || n >= batch.sequences;
    const auto of_queries = [&](int n) {
      return boundary(arguments.cu_seq_q, batch.cu_seq_q, n, owns_keys ? shape.columns : shape.rows);
    };
    const auto of_keys = [&](int n) {
      return boundary(arguments.cu_seq_k, batch.cu_seq_k, n, owns_keys ? shape.rows : shape.columns);
    };
    const i64 length = PAGED && !is_outside ? load_index(arguments.lengths, batch.lengths, n) : 0;
    const int first_query = of_queries(n), queries = greater(of_queries(n + 1) - first_query, 0);
    const int first_key = PAGED ? n : of_keys(n), paged_keys = length > shape.columns ? -1 : greater(length, 0ll);
    const int keys = PAGED ? paged_keys : greater(of_keys(n + 1) - first_key, 0);
    Sequence sequence{first_query, queries, first_key, keys, 0, 1, 0, 0};
    if (owns_keys) sequence = {first_key, keys, first_query, queries, 0, 1, 0, 0};
    if (is_outside) sequence.streamed_origin = -1, sequence.columns = 0;
    return {sequence, size_of(sequence)};
  }

  // Calls visit(sequence, size) for each of this thread's sequences that has any rows.
  template <class Visit> DEVICE void each_sequence(Visit visit) {
    const int limit = last;
    Entry entry = first;
    last = -1;
    NO_UNROLL for (int n = thread_index() - 1;; entry = entry_of(n)) {
      if (entry.sequence.rows) visit(entry.sequence, entry.size), last = n;
      if ((n += batch.planner_warps * WARP_THREADS) > limit) return;
    }
  }

  DEVICE Size size_of(const Sequence& sequence) const {
    const u32 band = u32(shape.high) - shape.low + lesser(sequence.rows, shape.tile_tokens);
    const u32 steps = divide_up<u32>(lesser<u32>(greater(sequence.columns, 1), band), shape.block_n);
    const bool is_narrow = PAGED && i64(sequence.rows) * batch.pack <= NARROW_ROWS;
    return {divide_up<u32>(sequence.rows, shape.tile_tokens), steps, is_narrow};
  }

  DEVICE u32 splits_of(Size size) const { return PAGED ? divide_up(size.steps, split_steps) : 1; }
  DEVICE u32 slots_of(Size size) const { return size.tiles * splits_of(size); }

  // Each queue has three buckets for each doubling of the steps, with the most steps first.
  DEVICE int bucket_of(Size size) const {
    const int length = lesser(int(3.f * fast_log2(float(size.steps) / splits_of(size)) + 0.5f), QUEUE_BUCKETS - 1);
    return size.is_narrow * QUEUE_BUCKETS + QUEUE_BUCKETS - 1 - length;
  }

  DEVICE void add_up() {
    each_sequence([&](Sequence sequence, Size size) {
      const float steps = float(size.tiles) * size.steps * shape.heads;
      totals[TILES] += size.tiles, totals[STEPS] += steps, totals[NARROW_STEPS] += size.is_narrow ? steps : 0.f;
      totals[ROW_STEPS] += float(sequence.rows) * batch.query_heads * size.steps;
      totals[MOST_STEPS] = fmaxf(totals[MOST_STEPS], size.steps);
    });
    using Warp = Lanes<1, WARP_THREADS>;
    const auto over_warp = [](int n, float x) { return n == MOST_STEPS ? Warp::max(x) : Warp::sum(x); };
    constexpr int NEEDED = PAGED ? TOTALS : TILES + 1;
    UNROLL for (int n = 0; n < NEEDED; ++n) {
      const float total = over_warp(n, totals[n]);
      if (lane_index() == 0) shared.totals[n][thread_index() / WARP_THREADS] = total;
    }
    sync_block();
    UNROLL for (int n = 0; n < NEEDED; ++n)
      totals[n] = over_warp(n, lane_index() < batch.planner_warps ? shared.totals[n][lane_index()] : 0.f);
  }

  // One item for each block is best, if the longest is then near a block's fair share of the steps. Otherwise each
  // block gets several short items, so that the last to finish is not much later than the rest.
  DEVICE u32 choose_split_steps() const {
    const float blocks = batch.blocks, items = totals[TILES] * shape.heads, fair = totals[STEPS] / blocks;
    const float one_each = ceilf(totals[STEPS] / fmaxf(blocks - items, 1.f));
    const float longest = ceilf(totals[MOST_STEPS] / ceilf(totals[MOST_STEPS] / one_each));
    const float steps = items <= blocks && longest <= 1.25f * fair + 1.f ? one_each : fair / ITEMS_PER_BLOCK;
    // A split tile has fewer than 2 * steps / split_steps splits, which bounds the parts. 0.01 is for rounding.
    const float least = fmaxf(2.01f * totals[ROW_STEPS] / batch.part_rows, MIN_SPLIT_STEPS);
    return u32(fminf(ceilf(fmaxf(steps, least)), 0x1p30f));
  }

  // A prefix sum of the counts by one warp, in which each lane has one bucket of each queue.
  DEVICE void set_cursors() const {
    u32 before = 0;
    UNROLL for (int queue = 0; queue < 2; ++queue) {
      const int bucket = queue * QUEUE_BUCKETS + lane_index();
      u32 total = shared.counts[bucket], cursor = before;
      UNROLL for (int bit = 1; bit < WARP_THREADS; bit *= 2) {
        const u32 other = shuffle_xor(total, bit);
        cursor += lane_index() & bit ? other : 0, total += other;
      }
      shared.cursors[bucket] = cursor, before += total;
      if (lane_index() == 0) shared.ends[queue] = before * shape.heads;
    }
  }

  DEVICE void place(Sequence sequence, Size size) const {
    sequence.splits = splits_of(size);
    const u32 slots = slots_of(size);
    sequence.first_slot = add_shared(shared.cursors[bucket_of(size)], slots);
    if (sequence.splits > 1) {
      const u32 rows = sequence.rows * batch.query_heads;
      sequence.first_merge = add_shared(shared.merges, rows);
      sequence.first_part = add_shared(shared.parts, rows * sequence.splits);
    }
    Agenda::of(arguments, block_index())->fill_slots(sequence, slots);
  }

  // The narrow queue gets a little less than its share of the blocks, so that its short items are left for the end.
  DEVICE void write_header() const {
    const u32 wide_end = shared.ends[Agenda::WIDE], narrow_end = shared.ends[Agenda::NARROW];
    const u32 blocks = batch.blocks;
    const u32 share = 0.01f * NARROW_PERCENT * blocks * totals[NARROW_STEPS] / fmaxf(totals[STEPS], 1.f);
    const u32 narrow_blocks = PAGED ? greater(share, blocks - lesser(wide_end, blocks)) : 0;
    Agenda* agenda = Agenda::of(arguments, block_index());
    store_global<16>(agenda, {{wide_end, narrow_end, narrow_blocks, shared.merges}});
    store_global<8>(agenda->next, {{blocks - narrow_blocks, wide_end + narrow_blocks}});
  }
};

KERNEL(Planner::MAX_WARPS * WARP_THREADS, 1) softfuse_attention_plan(GRID_CONSTANT const Arguments arguments) {
  launch_dependents();
  wait_for_earlier_kernels();
  Planner(arguments).run();
}
