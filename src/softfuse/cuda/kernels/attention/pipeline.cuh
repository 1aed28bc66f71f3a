// The producer-consumer skeleton that every pass shares. Three producer threads, in the block's first warpgroup, keep
// three rings of tiles full. Each further warpgroup is a consumer, and computes 64 of the block's rows.
//
// A `Pass` is a struct of constants: `Tiling` in cuda/attention/tuning.py describes them.
#pragma once
#include "attention/scores.cuh"
#include "hopper/staging.cuh"

template <class Pass> struct Buffers {
  static constexpr int WARPS = Pass::WARPGROUPS * WARPGROUP_WARPS;
  using OwnQk = Tile<Pass::BLOCK_M, DIM>;
  using OwnVo = Tile<Pass::BLOCK_M, Pass::GIVES_QK ? VALUE_DIM : 0>;
  using Qk = Tile<Pass::BLOCK_N, DIM>;
  using Vo = Tile<Pass::BLOCK_N, VALUE_DIM>;
  using WarpStaging = Staging<Element, Pass::STAGING_PANELS>;
  static constexpr int OWN_BYTES = OwnQk::BYTES + OwnVo::BYTES;
  static constexpr int TERMS_BYTES = Pass::OWNS_KEYS ? 2 * Pass::BLOCK_N * sizeof(float) : 0;
  // The queries pass needs its own rows of O once. They go through the vo ring, ahead of an item's values.
  static constexpr int OUTPUT_TILES = Pass::GIVES_QK && !Pass::OWNS_KEYS ? divide_up(Pass::BLOCK_M, Pass::BLOCK_N) : 0;

  char own_bytes[Pass::OWN_STAGES * OWN_BYTES];
  char qk_bytes[Pass::QK_STAGES * Qk::BYTES];
  char vo_bytes[Pass::VO_STAGES * Vo::BYTES];
  char staging_bytes[WARPS * WarpStaging::BYTES];
  char terms_bytes[greater(Pass::QK_STAGES * TERMS_BYTES, 16)];  // filled and released together with the qk ring
  float poison[Pass::BLOCK_N];                                   // see screen.cuh
  Queue queue;
  Ring<Pass::OWN_STAGES> own_ring;
  Ring<Pass::QK_STAGES> qk_ring;
  Ring<Pass::VO_STAGES> vo_ring;

  DEVICE static Buffers& of_block() { return *reinterpret_cast<Buffers*>(tile_memory()); }

  DEVICE OwnQk own_qk(u32 n) const { return {shared_address(own_bytes) + own_ring.stage(n) * OWN_BYTES}; }
  DEVICE OwnVo own_vo(u32 n) const { return {own_qk(n).address + OwnQk::BYTES}; }
  DEVICE Qk qk(u32 n) const { return {shared_address(qk_bytes) + qk_ring.stage(n) * Qk::BYTES}; }
  DEVICE Vo vo(u32 n) const { return {shared_address(vo_bytes) + vo_ring.stage(n) * Vo::BYTES}; }
  DEVICE u32 terms(u32 n) const { return shared_address(terms_bytes) + qk_ring.stage(n) * TERMS_BYTES; }
};

// Each ring has a thread of its own, so that no load waits behind another ring's full buffers.
template <class Pass> DEVICE void produce(const Arguments& arguments, int warp) {
  using Shared = Buffers<Pass>;
  Shared& shared = Shared::of_block();
  const PassMaps& maps = arguments.maps[Pass::INDEX];
  u32 n = 0;
  const auto each_streamed_tile = [&](const Work& work, auto load) {
    NO_UNROLL for (int head = 0; head < (Pass::OWNS_KEYS ? work.streamed_heads : 1); ++head) {
      NO_UNROLL for (int tile = work.start; tile < work.stop; ++tile)
        load(tile * Pass::BLOCK_N, work.streamed_head + head);
    }
  };

  if (warp == 0) {
    schedule<Pass>(shared.queue, arguments, [&](const Work& work) {
      each_streamed_tile(work, [&](int row, int head) {
        const u32 full = shared.qk_ring.full(n);
        shared.qk_ring.wait_until_empty(n);
        shared.qk_ring.expect(n, Shared::Qk::BYTES + Shared::TERMS_BYTES);
        shared.qk(n).load(maps.streamed_qk, {0, row, head, work.batch}, full);
        if (Pass::OWNS_KEYS) tma_load(shared.terms(n), maps.extra, {row, 0, head, work.batch}, full);
        ++n;
      });
    });
  } else if (warp == 1) {
    follow_schedule(shared.queue, [&](const Work& work) {
      const auto load = [&](const TensorMap& map, int row, int head) {
        shared.vo_ring.wait_until_empty(n);
        shared.vo_ring.expect(n, Shared::Vo::BYTES);
        shared.vo(n).load(map, {0, row, head, work.batch}, shared.vo_ring.full(n));
        ++n;
      };
      NO_UNROLL for (int tile = 0; tile < Shared::OUTPUT_TILES; ++tile)
        load(maps.extra, work.first_row + tile * Pass::BLOCK_N, work.head);
      each_streamed_tile(work, [&](int row, int head) { load(maps.streamed_vo, row, head); });
    });
  } else if (warp == 2) {
    follow_schedule(shared.queue, [&](const Work& work) {
      if (Pass::PREFETCHES && n) {
        Shared::OwnQk::prefetch(maps.own_qk, work.first_row, work.own_head, work.batch);
        Shared::OwnVo::prefetch(maps.own_vo, work.first_row, work.own_head, work.batch);
      }
      shared.own_ring.wait_until_empty(n);
      shared.own_ring.expect(n, Shared::OWN_BYTES);
      shared.own_qk(n).load(maps.own_qk, {0, work.first_row, work.own_head, work.batch}, shared.own_ring.full(n));
      shared.own_vo(n).load(maps.own_vo, {0, work.first_row, work.own_head, work.batch}, shared.own_ring.full(n));
      ++n;
    });
  }
}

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

 private:
  DEVICE int warpgroup_row() const { return warp / WARPGROUP_WARPS * WARPGROUP_ROWS; }
};

// The body of a kernel. `Compute` is a `Consumer` with two more methods, `run_fast` and `repair`. Each takes one or
// more items from the queue, starting with the current one.
template <class Pass, class Compute> DEVICE void run_pass(const Arguments& arguments) {
  using Shared = Buffers<Pass>;
  static_assert(sizeof(Shared) <= SHARED_BYTES, "the tiling needs too much shared memory");
  constexpr int FOLLOWING_PRODUCERS = 2;
  // Together, the warpgroups may have the registers that the block started with: 168 or 128 for each thread.
  constexpr int PRODUCER_REGISTERS = Pass::WARPGROUPS == 3 ? 32 : 24;
  constexpr int CONSUMER_REGISTERS = Pass::WARPGROUPS == 3 ? 160 : 240;

  if (thread_index() == 0) {
    Shared& shared = Shared::of_block();
    shared.queue.ring.init(Shared::WARPS + FOLLOWING_PRODUCERS);
    shared.own_ring.init(Shared::WARPS), shared.qk_ring.init(Shared::WARPS), shared.vo_ring.init(Shared::WARPS);
    fence_async_proxy();
  }
  sync_block();
  wait_for_earlier_kernels();
  launch_dependents();

  const int warp = uniform(u32(thread_index()) / WARP_THREADS);
  if (warp < WARPGROUP_WARPS) {
    shrink_registers<PRODUCER_REGISTERS>();
    if (lane_index() == 0) produce<Pass>(arguments, warp);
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

#define DEFINE_PASS(name, Pass, Compute)                                                              \
  KERNEL((Pass::WARPGROUPS + 1) * WARPGROUP_THREADS, 1) name(GRID_CONSTANT const Arguments arguments) { \
    run_pass<Pass, Compute<Pass>>(arguments);                                                         \
  }
