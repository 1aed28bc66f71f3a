// The producers. Each ring has one of its own, so that no load waits behind another ring's full buffers.
#pragma once
#include "attention/buffers.cuh"
#include "attention/pages.cuh"

template <class Pass> class Producer {
  using Shared = Buffers<Pass>;
  const Arguments& arguments;
  u32 n = 0;  // the next use of this producer's ring

  DEVICE static Shared& shared() { return Shared::of_block(); }
  DEVICE const PassMaps& maps() const { return arguments.maps[Pass::INDEX]; }

 public:
  DEVICE explicit Producer(const Arguments& arguments) : arguments(arguments) {}

  // The scheduler fills the qk ring.
  DEVICE void fill_qk_ring() {
    schedule<Pass>(shared().queue, arguments, [&](auto& work) {
      if constexpr (PAGED) {
        load_pages<true>(shared().qk_ring, shared().qk_arrivals, [](u32 n) { return shared().qk(n); }, work);
      } else {
        each_streamed_tile(work, [&](int column, int head) {
          if constexpr (Shared::COPIES_TERMS) return load_with_ragged_terms(work, column, head);
          const u32 full = shared().qk_ring.full(n);
          const Coordinates at{0, work.streamed_origin + column, head, work.batch};
          load(shared().qk_ring, shared().qk(n), maps().streamed_qk, at, Shared::TERMS_BYTES);
          if (Pass::OWNS_KEYS) tma_load(shared().terms(n), maps().extra, {column, 0, head, work.batch}, full);
        });
      }
    });
  }

  DEVICE void fill_vo_ring() {
    follow_schedule(shared().queue, [&](auto& work) {
      if constexpr (PAGED) {
        load_pages<false>(shared().vo_ring, shared().vo_arrivals, [](u32 n) { return shared().vo(n); }, work);
      } else {
        const auto load_rows = [&](const TensorMap& map, int row, int head) {
          load(shared().vo_ring, shared().vo(n), map, {0, row, head, work.batch});
        };
        NO_UNROLL for (int tile = 0; tile < Shared::OUTPUT_TILES; ++tile, ++n, sync_producer())
          load_rows(maps().extra, work.own_origin + work.first_row + tile * Pass::BLOCK_N, work.head);
        each_streamed_tile(work, [&](int column, int head) {
          load_rows(maps().streamed_vo, work.streamed_origin + column, head);
        });
      }
    });
  }

  DEVICE void fill_own_ring() {
    follow_schedule(shared().queue, [&](const Work& work) {
      // With packed heads, a box is `pack` heads of each of a tile's tokens, so the map has the heads for its rows.
      const int token = work.own_origin + work.first_row;
      const int row = PACKS_HEADS ? work.own_head : token, head = PACKS_HEADS ? token : work.own_head;
      const int packed_bytes = arguments.shapes[0].tile_tokens * work.pack * (Shared::OWN_BYTES / Pass::BLOCK_M);
      if (Pass::PREFETCHES && n && leads_producer()) {
        Shared::OwnQk::prefetch(maps().own_qk, row, head, work.batch);
        Shared::OwnVo::prefetch(maps().own_vo, row, head, work.batch);
      }
      shared().own_ring.wait_until_empty(n);
      if (leads_producer()) {
        shared().own_ring.expect(n, PACKS_HEADS ? packed_bytes : Shared::OWN_BYTES);
        shared().own_qk(n).load(maps().own_qk, {0, row, head, work.batch}, shared().own_ring.full(n));
        shared().own_vo(n).load(maps().own_vo, {0, row, head, work.batch}, shared().own_ring.full(n));
      }
      ++n;
    });
  }

  // The loop of a converter: see float8.cuh.
  DEVICE void convert(int warp) {
    const auto serve = [&](auto& ring, auto& arrivals, auto tile_of) {
      follow_schedule(shared().queue, [&](const Work& work) {
        NO_UNROLL for (const u32 end = n + work.stop - work.start; n != end; ++n) {
          arrivals.wait_until_full(n);
          as_stored(tile_of(n)).widen(warp % RING_CONVERTERS);
          fence_async_proxy();
          sync_warp();
          if (leads_producer()) ring.publish(n);
        }
      });
    };
    if (warp < RING_CONVERTERS) serve(shared().qk_ring, shared().qk_arrivals, [](u32 n) { return shared().qk(n); });
    else serve(shared().vo_ring, shared().vo_arrivals, [](u32 n) { return shared().vo(n); });
  }

 private:
  // Calls visit(first column, head) for each use of the ring.
  template <class Visit> DEVICE void each_streamed_tile(const Work& work, Visit visit) {
    NO_UNROLL for (int head = 0; head < (Pass::OWNS_KEYS ? work.streamed_heads : 1); ++head) {
      NO_UNROLL for (int tile = work.start; tile < work.stop; ++tile, ++n, sync_producer())
        visit(tile * Pass::BLOCK_N, work.streamed_head + head);
    }
  }

  template <class Barriers, class Rows>
  DEVICE void load(Barriers& ring, Rows tile, const TensorMap& map, Coordinates at, int other_bytes = 0) const {
    ring.wait_until_empty(n);
    if (!leads_producer()) return;
    ring.expect(n, Rows::BYTES + other_bytes);
    tile.load(map, at, ring.full(n));
  }

  // The arrival on the barrier comes after the loads, so that it also publishes `is_spoilt` to the consumers.
  template <bool ARE_KEYS, class Barriers, class Arrivals, class TileOf, class PagedWork>
  DEVICE void load_pages(Barriers& ring, Arrivals& arrivals, TileOf tile_of, PagedWork& work) {
    using Rows = decltype(as_stored(tile_of(0)));
    PageLoader<Rows> loader(arguments, ARE_KEYS ? arguments.key_pages : arguments.value_pages, work);
    NO_UNROLL for (const u32 end = n + uniform(work.stop - work.start); n != end; ++n) {
      const u32 barrier = CONVERTS ? arrivals.full(n) : ring.full(n);
      loader.load(as_stored(tile_of(n)), barrier, [&] { ring.wait_until_empty(n); });
      if (leads_producer()) {
        if (ARE_KEYS && loader.is_spoilt) work.is_spoilt = true;
        mbarrier_arrive_expecting(barrier, Rows::BYTES);
      }
    }
  }

  // A TMA box must start on a 16-byte boundary, which a packed sequence's terms need not. So the lanes copy them.
  DEVICE void load_with_ragged_terms(const Work& work, int column, int head) const {
    constexpr int ROUNDS = 2 * Pass::BLOCK_N / WARP_THREADS;
    static_assert(Pass::BLOCK_N % WARP_THREADS == 0);
    const int token = work.streamed_origin + column;
    const float* offsets = arguments.terms + 2 * i64(head) * arguments.terms_stride + token + lane_index();
    Bits<4> terms[ROUNDS] = {};
    UNROLL for (int i = 0; i < ROUNDS; ++i) {
      const int line = i / (ROUNDS / 2), first = i % (ROUNDS / 2) * WARP_THREADS;
      if (column + first + lane_index() < work.columns)
        terms[i] = load_global<4>(offsets + line * arguments.terms_stride + first);
    }
    shared().qk_ring.wait_until_empty(n);
    if (leads_producer()) shared().qk(n).load(maps().streamed_qk, {0, token, head, 0}, shared().qk_ring.full(n));
    auto* target = reinterpret_cast<Bits<4>*>(shared().terms_bytes + shared().qk_ring.stage(n) * Shared::TERMS_BYTES);
    UNROLL for (int i = 0; i < ROUNDS; ++i) target[i * WARP_THREADS + lane_index()] = terms[i];
    shared().qk_ring.expect(n, lane_index() ? 0 : Shared::Qk::BYTES);
  }
};

// A tensor map is a kernel argument, so it can be fetched while the planner runs.
template <class Pass> DEVICE void prefetch_maps(const Arguments& arguments) {
  const PassMaps& maps = arguments.maps[Pass::INDEX];
  prefetch_map(maps.own_qk);
  prefetch_map(PAGED ? arguments.key_pages.box : maps.streamed_qk);
  prefetch_map(PAGED ? arguments.value_pages.box : maps.streamed_vo);
  if constexpr (PAGED) prefetch_map(arguments.key_pages.row), prefetch_map(arguments.value_pages.row);
}

template <class Pass> DEVICE void produce(const Arguments& arguments, int warp) {
  Producer<Pass> producer(arguments);
  if (warp == 0) producer.fill_qk_ring();
  else if (warp == 1) producer.fill_vo_ring();
  else if (warp == 2) producer.fill_own_ring();
}
