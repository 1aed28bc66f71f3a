// The study's retained variants. Each tile is read once and kept in shared memory. Blocks exchange only their states,
// through global memory, and spin until all have arrived. That is safe only under a cooperative launch, which makes
// all blocks resident at once.
#include "lab/tiles.cuh"

constexpr u32 PHASE = 1u << 31;
constexpr int COUNTER_STRIDE = 32;  // each row's counter has a cache line to itself

// A sense-reversing barrier for `blocks` blocks. Each block adds 1 to the counter, except for the leader, which adds
// enough to make the total PHASE. So the last arrival flips the top bit and clears the rest, and the counter is ready
// for the next barrier, launch or graph replay without being reset.
struct CounterBarrier {
  u32* counter;
  u32 blocks;
  bool leads;

  DEVICE CounterBarrier(const Job& job, i64 row, u32 blocks)
      : counter(job.counters + COUNTER_STRIDE * row), blocks(blocks), leads(block_index() % blocks == 0) {}

  // Also makes thread 0's earlier writes visible to the other blocks. That is the thread that stores states in a Table.
  DEVICE void wait() const {
    if (thread_index() == 0) {
      const u32 before = add_release(counter, leads ? PHASE - (blocks - 1) : 1);
      while (((load_acquire(counter) ^ before) & PHASE) == 0) {}
    }
    sync_block();
  }
};

template <class State> DEVICE State across_row(const Place& own, int table, State state, CounterBarrier barrier) {
  const Table<State> states(own.job, table, own.row);
  states.leave(own.part, state);
  barrier.wait();
  return states.merged();
}

DEVICE void retained(const Place& own, CounterBarrier barrier) {
  const ChunkSpan<false> input = own.tile_of(own.job.x);
  // A thread reads back only the chunks that it wrote, so the tile needs no barrier of its own.
  const ChunkSpan<true> kept{reinterpret_cast<Chunk*>(dynamic_shared()), input.count};
  const SquaresState squares = reduce<SquaresState>(Pass(input), [&](int first, const Batch& batch) {
    kept.put(first, batch, [](float x) { return x; });
    return SquaresState::of(batch);
  });
  const Scaled scaled(own.job, across_row(own, 0, squares, barrier));
  const Sum sum = across_row(own, 1, scaled.sum_of(Pass(kept)), barrier);
  scaled.write(Pass(kept), sum, own.tile_of(own.job.y));
}

LAB_KERNEL(retained_grid_barrier)(const Job job) { retained(Place(job), CounterBarrier(job, 0, block_count())); }

LAB_KERNEL(retained_row_barrier)(const Job job) {
  const Place own(job);
  retained(own, CounterBarrier(job, own.row, job.tiles));
}
