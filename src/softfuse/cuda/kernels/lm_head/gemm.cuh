// The persistent matrix product under all three of the head's products. Each has its own epilogue.
//
//   product   result (M x N)         A (M x K)              B (K x N)
//   logits    positions x classes    the chunk              the head, transposed
//   input     positions x features   the logits' gradient   the head
//   head      classes x features     the same, transposed   the chunk
//
// The two blocks of a cluster take adjacent tiles of 128 rows, and the same tile of B. Each loads half of that tile
// into both, since the L2 cache cannot feed the tensor cores otherwise. One thread produces, and two warpgroups
// consume. They share a tile or, with TURNS, have a tile each and multiply during each other's epilogue.
//
// The source defines PRODUCT, BLOCK_N, TURNS, STAGES and STAGING_PANELS. See cuda/lm_head/tuning.py.
#pragma once
#include "hopper/staging.cuh"
#include "lm_head/arguments.cuh"
#include "lm_head/lockstep.cuh"

enum class Product { LOGITS, INPUT, HEAD };
constexpr Product KIND = Product::PRODUCT;
constexpr bool A_IS_TRANSPOSED = KIND == Product::HEAD, B_IS_ROW_MAJOR = KIND != Product::LOGITS;
constexpr int CONSUMERS = 2, CONSUMER_WARPS = CONSUMERS * WARPGROUP_WARPS;
constexpr int HALVES = TURNS ? 2 : 1;  // of a tile, for each consumer

using TileA = Choice<A_IS_TRANSPOSED, Tile<BLOCK_K, BLOCK_M>, Tile<BLOCK_M, BLOCK_K>>::Type;
using TileB = Choice<B_IS_ROW_MAJOR, Tile<BLOCK_K, BLOCK_N>, Tile<BLOCK_N, BLOCK_K>>::Type;
using WarpStaging = Staging<Element, STAGING_PANELS>;
using Results = Accumulator<BLOCK_N>;

struct Buffers {
  static constexpr int STAGE_BYTES = TileA::BYTES + TileB::BYTES;
  char stage_bytes[STAGES * STAGE_BYTES];
  char staging_bytes[CONSUMER_WARPS * WarpStaging::BYTES];
  Ring<STAGES> ring;

  DEVICE static Buffers& of_block() { return *reinterpret_cast<Buffers*>(tile_memory()); }
  DEVICE TileA a(u32 n) const { return {shared_address(stage_bytes) + ring.stage(n) * STAGE_BYTES}; }
  DEVICE TileB b(u32 n) const { return {a(n).address + TileA::BYTES}; }
};

DEVICE int cluster_rank() { return block_index() % PAIR; }

// One block's tile of the result, and the steps of its sum.
struct Item { int row, column, split, first_step, steps; };

class Schedule {
  int pairs, columns, group, steps, splits;

 public:
  int rows, items;  // The result has this many rows, and the launch this many items.

  DEVICE explicit Schedule(const Arguments& arguments) : group(arguments.group) {
    const int count = uniform(counted_positions(arguments));
    rows = KIND == Product::HEAD ? arguments.width : count;
    const int n = KIND == Product::LOGITS ? arguments.width : arguments.features;
    const int k = KIND == Product::LOGITS ? arguments.features : KIND == Product::INPUT ? arguments.width : count;
    pairs = divide_up(rows, PAIR_ROWS), columns = divide_up(n, BLOCK_N), steps = divide_up(k, BLOCK_K);
    splits = KIND == Product::INPUT ? uniform(input_splits(arguments, count)) : 1;
    items = pairs * columns * splits;
  }

  DEVICE static int first() { return block_index() / PAIR; }
  DEVICE static int stride() { return block_count() / PAIR; }
  DEVICE u32 most_steps() const { return u32(divide_up(items, stride())) * divide_up(steps, splits); }

  // A group of pairs goes through all the columns before the next group starts, so that its A stays in the L2 cache.
  DEVICE Item operator[](u32 index) const {
    const u32 split = KIND == Product::INPUT ? index / (pairs * columns) : 0, tile = index - split * pairs * columns;
    const u32 first_pair = tile / (group * columns) * group, within = tile - first_pair * columns;
    const u32 size = lesser<u32>(group, pairs - first_pair);
    const int each = divide_up(steps, splits), first_step = split * each;
    const int row = (first_pair + within % size) * PAIR_ROWS + cluster_rank() * BLOCK_M;
    return {row, int(within / size * BLOCK_N), int(split), first_step, lesser(greater(steps - first_step, 0), each)};
  }
};

// Where a row of a gradient product's float32 sums lies, in a result of this many rows.
DEVICE float* sums_at(const Arguments& arguments, int rows, int split, int row) {
  return arguments.sums + i64(arguments.first_sum + split * rows + row) * arguments.features;
}

// In an item's last steps, brings the sums that its epilogue will add to into the L2 cache. All blocks end their items
// together, and would otherwise wait for DRAM together.
DEVICE void prefetch_sums(const Arguments& arguments, int rows, const Item& item, int step) {
  constexpr int ROWS_PER_STEP = 4;
  const int first = (item.steps - 1 - step) * ROWS_PER_STEP;
  if (KIND == Product::LOGITS || !arguments.adds || first >= BLOCK_M) return;
  const u32 bytes = lesser(BLOCK_N, arguments.features - item.column) * sizeof(float);
  NO_UNROLL for (int row = item.row + first; row < lesser(item.row + first + ROWS_PER_STEP, rows); ++row)
    prefetch(sums_at(arguments, rows, item.split, row) + item.column, bytes);
}

DEVICE void produce(const Arguments& arguments, const Schedule& schedule) {
  constexpr int HALF_B = (B_IS_ROW_MAJOR ? BLOCK_K : BLOCK_N) / PAIR;  // rows
  Buffers& shared = Buffers::of_block();
  const int half = cluster_rank() * HALF_B, b_row = half + (KIND == Product::HEAD ? 0 : arguments.first_column);
  Lockstep lockstep(arguments.arrivals, schedule.stride());
  u32 n = 0;
  NO_UNROLL for (int index = schedule.first(); index < schedule.items; index += schedule.stride()) {
    const Item item = schedule[index];
    NO_UNROLL for (int step = 0; step < item.steps; ++step, ++n) {
      const int k = (item.first_step + step) * BLOCK_K;
      const Coordinates a = A_IS_TRANSPOSED ? Coordinates{item.row, k} : Coordinates{k, item.row};
      const Coordinates b = B_IS_ROW_MAJOR ? Coordinates{item.column, b_row + k} : Coordinates{k, b_row + item.column};
      if (cluster_rank() == 0) lockstep.before_step(n);
      shared.ring.wait_until_empty(n);
      shared.ring.expect(n, Buffers::STAGE_BYTES);
      shared.a(n).load(arguments.a, a, shared.ring.full(n));
      shared.b(n).from_row(half).load_into_pair(arguments.b, b, shared.ring.full(n));
      prefetch_sums(arguments, schedule.rows, item, step);
    }
  }
  if (cluster_rank() == 0) lockstep.finish(n, schedule.most_steps());
  // The other block's warps release this block's buffers, so it must not exit before they have.
  NO_UNROLL for (int stage = 0; stage < STAGES; ++stage) shared.ring.wait_until_empty(n + stage);
}

// Issues the product of one slice of a step, for the given half of the tile.
DEVICE void multiply_slice(Results& d, TileA a, int half, TileB b, int slice) {
  const u64 left = A_IS_TRANSPOSED ? TileA{a.address + half * TileA::PANEL_BYTES}.row_slice(slice)
                                   : a.from_row(half * WARPGROUP_ROWS).column_slice(slice);
  const u64 right = B_IS_ROW_MAJOR ? b.row_slice(slice) : b.column_slice(slice);
  wgmma<B_IS_ROW_MAJOR, A_IS_TRANSPOSED>(Element{}, d.values, left, right, true);
}

// What an epilogue gets, besides its results: one warp's 16 rows of a tile.
struct Place {
  const Arguments& arguments;
  WarpStaging& staging;
  int rows;  // of the whole result
  int row, column, split;
};

template <class Epilogue> DEVICE void consume(const Arguments& arguments, const Schedule& schedule, int warp) {
  Buffers& shared = Buffers::of_block();
  WarpStaging staging(shared_address(shared.staging_bytes) + warp * WarpStaging::BYTES);
  const int warpgroup = warp / WARPGROUP_WARPS, first_half = TURNS ? 0 : warpgroup;
  const Turns<CONSUMERS> turns(warpgroup);
  int index = schedule.first() + (TURNS ? warpgroup * schedule.stride() : 0);
  u32 n = 0, others = warpgroup;  // With TURNS, the other warpgroup has this many items before the next of this one.
  NO_UNROLL for (; index < schedule.items; index += HALVES * schedule.stride(), others = 1) {
    const Item item = schedule[index];
    Results results[HALVES];
    UNROLL for (int h = 0; h < HALVES; ++h) results[h].clear(), pin(results[h]);
    if constexpr (TURNS) n += others * item.steps, turns.begin();  // All items then have the same steps.
    NO_UNROLL for (int step = 0; step < item.steps; ++step, ++n) {
      shared.ring.wait_until_full(n);
      wgmma_fence();
      UNROLL for (int slice = 0; slice < BLOCK_K / SLICE; ++slice) {
        UNROLL for (int h = 0; h < HALVES; ++h)
          multiply_slice(results[h], shared.a(n), first_half + h, shared.b(n), slice);
      }
      wgmma_commit();
      wgmma_wait<1>();
      shared.ring.release_in_pair(n - 1, step > 0);
    }
    if constexpr (TURNS) turns.end();
    wgmma_wait<0>();
    shared.ring.release_in_pair(n - 1, item.steps > 0);

    UNROLL for (int h = 0; h < HALVES; ++h) pin(results[h]);
    UNROLL for (int h = 0; h < HALVES; ++h) {
      const int row = item.row + (first_half + h) * WARPGROUP_ROWS + warp % WARPGROUP_WARPS * WARP_ROWS;
      Epilogue::run({arguments, staging, schedule.rows, row, item.column, item.split}, results[h]);
    }
    sync_warp();
  }
  staging.close();
}

template <class Epilogue> DEVICE void run_product(const Arguments& arguments) {
  static_assert(sizeof(Buffers) <= SHARED_BYTES, "the tiling needs too much shared memory");
  // Together, the warpgroups may have the registers that the block started with: 168 for each thread.
  constexpr int PRODUCER_REGISTERS = 40, CONSUMER_REGISTERS = 232;
  if (thread_index() == 0) {
    Buffers::of_block().ring.init(PAIR * CONSUMER_WARPS / HALVES);
    fence_async_proxy(), publish_to_cluster();
  }
  cluster_arrive(), cluster_wait();
  wait_for_earlier_kernels();
  launch_dependents();

  const Schedule schedule(arguments);
  const int warp = uniform(u32(thread_index()) / WARP_THREADS);
  if (warp < WARPGROUP_WARPS) {
    shrink_registers<PRODUCER_REGISTERS>();
    if (thread_index() == 0) produce(arguments, schedule);
  } else {
    grow_registers<CONSUMER_REGISTERS>();
    consume<Epilogue>(arguments, schedule, warp - WARPGROUP_WARPS);
  }
}

#define DEFINE_PRODUCT(name, Epilogue)                                                           \
  KERNEL((CONSUMERS + 1) * WARPGROUP_THREADS, 1) name(GRID_CONSTANT const Arguments arguments) { \
    run_product<Epilogue>(arguments);                                                            \
  }
