// The producer-consumer skeleton that every pass shares. Three producers, in the block's first warpgroup, keep three
// rings of tiles full. Each further warpgroup is a consumer, and computes 64 of the block's rows. With an 8-bit cache,
// a last warpgroup converts the tiles.
#pragma once
#include "attention/producers.cuh"

// What the consumers of every pass have in common: their place in the queue and in the rings, and their own rows.
template <class Pass> struct Consumer {
  using Shared = Buffers<Pass>;
  static constexpr int HELD_QK = lesser(Pass::HELD_QK, DIM);
  // A softcap's tanh needs registers of its own, so a pass then holds at most 96 columns of dO or V.
  static constexpr int HELD_VO = lesser(Pass::HELD_VO, SOFTCAP ? lesser(VALUE_DIM, 96) : VALUE_DIM);
  // If the own rows are wholly in registers, their buffer can take the next item's at once.
  static constexpr bool HOLDS_ALL = HELD_QK == DIM && (HELD_VO == VALUE_DIM || !Pass::GIVES_QK);

  const Arguments& arguments;
  const int warp;  // among the consumers
  const Turns<Pass::WARPGROUPS> turns;
  typename Shared::WarpStaging staging;
  u32 slot = 0, own_use = 0;  // of the current item
  Fragments<Element, HELD_QK> held_qk;
  Fragments<Element, HELD_VO> held_vo;

  DEVICE Consumer(const Arguments& arguments, int warp)
      : arguments(arguments), warp(warp), turns(warp / WARPGROUP_WARPS),
        staging(shared_address(shared().staging_bytes) + warp * Shared::WarpStaging::BYTES) {}

  DEVICE static Shared& shared() { return Shared::of_block(); }
  DEVICE const PassMaps& maps() const { return arguments.maps[Pass::INDEX]; }
  DEVICE const Work& work() const { return shared().queue[slot]; }
  DEVICE int first_row(const Work& work) const { return work.first_row + warp * WARP_ROWS; }
  DEVICE Interior interior() const { return Interior::of<Pass::BLOCK_N>(work(), work().first_row + warpgroup_row()); }
  DEVICE Mask<Pass::BLOCK_N> mask_of(int tile) const { return {work(), first_row(work()), tile}; }

  DEVICE Kind wait_for_work(u32 n) const {
    shared().queue.ring.wait_until_full(n);
    return Kind(uniform(int(shared().queue[n].kind)));
  }

  // Gives slot n back to the scheduler, with this warp's verdict on its item.
  DEVICE void report(u32 n, u32 verdict) const {
    if (lane_index() == 0) shared().queue[n].verdicts[warp] = verdict;
    shared().queue.ring.release(n);
    // If a divergent branch could rejoin at the head of a loop, ptxas would use no uniform registers in that loop.
    sync_warp();
  }

  DEVICE void wait_for_own_rows() {
    shared().own_ring.wait_until_full(own_use);
    held_qk.load(shared().own_qk(own_use).from_row(warp * WARP_ROWS));
    held_vo.load(shared().own_vo(own_use).from_row(warp * WARP_ROWS));
    if constexpr (HOLDS_ALL) sync_warp(), shared().own_ring.release(own_use);
  }

  // Called after a step's products with the own rows have completed.
  DEVICE void release_own_rows(bool is_last_step) {
    if constexpr (!HOLDS_ALL) shared().own_ring.release(own_use, is_last_step);
  }

  // These issue and commit the product of the own rows with a streamed tile's transpose.
  DEVICE void multiply_qk(Accumulator<Pass::BLOCK_N>& d, u32 use) const {
    multiply_transposed(d, held_qk, shared().own_qk(own_use).from_row(warpgroup_row()), shared().qk(use));
    wgmma_commit();
  }

  DEVICE void multiply_vo(Accumulator<Pass::BLOCK_N>& d, u32 use) const {
    multiply_transposed(d, held_vo, shared().own_vo(own_use).from_row(warpgroup_row()), shared().vo(use));
    wgmma_commit();
  }

  // Stores this warp's rows of a ragged item's result.
  template <int N> DEVICE void store_rows(const Work& work, int result, const Fragments<Element, N>& rows) const {
    const int first = first_row(work);
    staging.store_rows(rows, work.rows - first, arguments.batch.result_dims[result], [&](int r) {
      const int row = first + r;
      return result_row(arguments, Pass::INDEX, result, work.head_of(row), work.own_origin + work.token_of(row));
    });
  }

 private:
  DEVICE int warpgroup_row() const { return warp / WARPGROUP_WARPS * WARPGROUP_ROWS; }
};

// The body of a kernel. `Compute` is a `Consumer` with two more methods, `run_fast` and `repair`. Each takes one or
// more items from the queue, starting with the current one.
template <class Pass, class Compute> DEVICE void run_pass(const Arguments& arguments) {
  using Shared = Buffers<Pass>;
  static_assert(sizeof(Shared) <= SHARED_BYTES, "the tiling needs too much shared memory");
  static_assert(!CONVERTS || Pass::WARPGROUPS == 2);
  constexpr int FOLLOWING_PRODUCERS = 2 + CONVERTS * WARPGROUP_WARPS, WRITERS = CONVERTS ? RING_CONVERTERS : 1;
  // Together, the warpgroups may have the registers that the block started with: 168 or 128 for each thread.
  constexpr int PRODUCER_REGISTERS = Pass::WARPGROUPS == 3 ? 32 : PAGED ? 40 : 24, CONVERTER_REGISTERS = 56;
  constexpr int CONSUMER_REGISTERS = Pass::WARPGROUPS == 3 ? 160 : CONVERTS ? 208 : PAGED ? 232 : 240;

  if (thread_index() == 0) {
    Shared& shared = Shared::of_block();
    shared.queue.ring.init(Shared::WARPS + FOLLOWING_PRODUCERS);
    shared.own_ring.init(Shared::WARPS);
    if constexpr (Shared::COPIES_TERMS) shared.qk_ring.init(Shared::WARPS * WARP_THREADS, WARP_THREADS);
    else shared.qk_ring.init(Shared::WARPS, WRITERS);
    shared.vo_ring.init(Shared::WARPS, WRITERS);
    if constexpr (CONVERTS) shared.qk_arrivals.init(1), shared.vo_arrivals.init(1);
    fence_async_proxy();
    if constexpr (RAGGED) prefetch_maps<Pass>(arguments);
  }
  sync_block();
  wait_for_earlier_kernels();
  launch_dependents();

  const int warp = uniform(u32(thread_index()) / WARP_THREADS);
  if (warp < WARPGROUP_WARPS) {
    shrink_registers<PRODUCER_REGISTERS>();
    if (RAGGED || lane_index() == 0) produce<Pass>(arguments, warp);
  } else if (CONVERTS && warp >= WARPGROUP_WARPS + Shared::WARPS) {
    shrink_registers<CONVERTER_REGISTERS>();
    if constexpr (CONVERTS) Producer<Pass>(arguments).convert(warp % WARPGROUP_WARPS);
  } else {
    grow_registers<CONSUMER_REGISTERS>();
    Compute compute(arguments, warp - WARPGROUP_WARPS);
    Consumer<Pass>& consumer = compute;
    for (Kind kind; (kind = consumer.wait_for_work(consumer.slot)) != Kind::STOP;) {
      if (kind == Kind::FAST) compute.run_fast();
      else if (kind == Kind::REPAIR) compute.repair();
      else consumer.report(consumer.slot++, 0);
    }
    consumer.staging.close();
  }
}

#define DEFINE_PASS(name, Pass, Compute)                                                                           \
  KERNEL((Pass::WARPGROUPS + 1 + CONVERTS) * WARPGROUP_THREADS, 1) name(GRID_CONSTANT const Arguments arguments) { \
    run_pass<Pass, Compute<Pass>>(arguments);                                                                      \
  }
