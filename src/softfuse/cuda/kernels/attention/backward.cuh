// The backward passes. Each recomputes P from S = Q Kᵀ, and dS = P (dP - mean) from dP = dO Vᵀ. The queries pass then sums
// dQ = dS K. The keys pass holds the transposes, with a key in each row, and sums dK = dSᵀ Q and dV = Pᵀ dO. So every sum
// has one owner and a fixed order.
#pragma once
#include "attention/screen.cuh"
#include "attention/terms.cuh"

template <class Pass> class Backward : public Consumer<Pass> {
  using Base = Consumer<Pass>;
  using Base::arguments, Base::shared, Base::slot, Base::own_use, Base::turns, Base::work, Base::first_row;
  static constexpr int BLOCK_N = Pass::BLOCK_N;
  static constexpr bool OWNS_KEYS = Pass::OWNS_KEYS, GIVES_QK = Pass::GIVES_QK, GIVES_VO = Pass::GIVES_VO;
  using Scores = Accumulator<BLOCK_N>;

  u32 qk_use = 0, vo_use = 0;

  // What one item's steps share.
  struct Item {
    int tile, start, stop;
    int step, steps;  // over the tiles of all the streamed heads
    Band<BLOCK_N> band;
    RowTerms terms;  // only in the queries pass
    Fragments<Element, GIVES_VO ? BLOCK_N : 0> p;
    Fragments<Element, GIVES_QK ? BLOCK_N : 0> ds;
    Accumulator<DIM> qk_sum;
    Accumulator<VALUE_DIM> vo_sum;
  };

 public:
  using Base::Base;

  DEVICE void run_fast() {
    Item item;
    open(item);
    if constexpr (Pass::LAGS) {
      lagging_step<false>(item);
      NO_UNROLL while (item.step < item.steps) lagging_step<true>(item);
      wgmma_fence();
      accumulate(item, 1);
      wait_for_sums(item, 1);
    } else {
      if constexpr (!OWNS_KEYS) item.terms.complete(arguments, work(), first_row(work()));
      NO_UNROLL do step<false>(item);
      while (item.step < item.steps);
    }
    finish<false>(item);
  }

  // The safe pass. It screens the streamed tiles, masks dS as well as P, and takes huge scores.
  DEVICE void repair() {
    Item item;
    open(item);
    if constexpr (!OWNS_KEYS) item.terms.complete(arguments, work(), first_row(work()));
    NO_UNROLL do step<true>(item);
    while (item.step < item.steps);
    this->staging.wait_until_written();
    finish<true>(item);
  }

 private:
  DEVICE void open(Item& item) {
    item.tile = item.start = uniform(work().start), item.stop = uniform(work().stop);
    item.step = 0, item.steps = (item.stop - item.start) * (OWNS_KEYS ? uniform(work().streamed_heads) : 1);
    item.qk_sum.clear(), item.vo_sum.clear();
    item.band = Band<BLOCK_N>::of(work(), first_row(work()));
    if constexpr (!OWNS_KEYS) item.terms.start_loading(arguments, work(), first_row(work()));
    this->wait_for_own_rows();
    if constexpr (!OWNS_KEYS) {
      const int row = this->warp * WARP_ROWS;
      NO_UNROLL for (int tile = 0; tile < Base::Shared::OUTPUT_TILES; ++tile, ++vo_use) {
        shared().vo_ring.wait_until_full(vo_use);
        if (tile == row / BLOCK_N) {
          item.terms.sum_mean(this->held_vo, shared().own_vo(own_use).from_row(row), shared().vo(vo_use).from_row(row % BLOCK_N));
          fence_async_proxy();
        }
        sync_warp();
        shared().vo_ring.release(vo_use);
      }
    }
  }

  // A step with two turns: one for S and dP, and one for the sums.
  template <bool IS_SAFE> DEVICE void step(Item& item) {
    Scores p, ds;
    shared().qk_ring.wait_until_full(qk_use);
    shared().vo_ring.wait_until_full(vo_use);
    if constexpr (!IS_SAFE) turns.begin();
    else if constexpr (OWNS_KEYS) screen<Pass>(shared().qk(qk_use), shared().vo(vo_use));
    else screen<Pass>(shared().qk(qk_use));
    multiply_scores(p, ds);
    if constexpr (!IS_SAFE) turns.end();
    differentiate<IS_SAFE, 0>(item, p, ds);
    round(item, p, ds);

    if constexpr (!IS_SAFE) turns.begin();
    wgmma_fence();
    accumulate(item, 0);
    if constexpr (!IS_SAFE) turns.end();
    wait_for_sums(item, 0);
    advance(item);
  }

  // A step with one turn, in which the sums lag behind by a tile. It takes more registers, and overlaps more.
  template <bool FOLLOWS> DEVICE void lagging_step(Item& item) {
    Scores p, ds;
    shared().qk_ring.wait_until_full(qk_use);
    shared().vo_ring.wait_until_full(vo_use);
    turns.begin();
    multiply_scores(p, ds);
    if constexpr (FOLLOWS) accumulate(item, 1);
    turns.end();
    if constexpr (!FOLLOWS && !OWNS_KEYS) item.terms.complete(arguments, work(), first_row(work()));
    differentiate<false, FOLLOWS>(item, p, ds);
    if constexpr (FOLLOWS) wait_for_sums(item, 1);
    round(item, p, ds);
    advance(item);
  }

  DEVICE void multiply_scores(Scores& s, Scores& dp) const {
    wgmma_fence();
    this->multiply_qk(s, qk_use);
    if constexpr (GIVES_QK) this->multiply_vo(dp, vo_use);
  }

  // Waits for S and turns it into P, then for dP and turns it into dS. LATER groups of products were issued after them.
  template <bool IS_SAFE, int LATER> DEVICE void differentiate(const Item& item, Scores& p, Scores& ds) {
    const auto terms = terms_of(item);
    const float rate = arguments.scaling.unit * LOG2_E;
    const auto mask = [&](Scores& x) {
      if (item.band.is_edge(item.tile)) item.band.mask(x, 0.f, work(), first_row(work()), item.tile);
    };
    // There are no registers to keep a softcap's slopes in, so they need dP at once.
    constexpr bool AT_ONCE = SOFTCAP && GIVES_QK;

    const auto offsets = terms.offsets();
    if constexpr (AT_ONCE) wait_for_products<LATER>(p, ds);
    else wait_for_products<LATER + GIVES_QK>(p);
    UNROLL for (int i = 0; i < p.SIZE; ++i) {
      const Score score = score_of(p[i], arguments.scaling);
      if constexpr (AT_ONCE) ds[i] = (ds[i] - terms.mean(i)) * score.slope;
      if constexpr (IS_SAFE) p[i] = fast_exp2(terms.safe_exponent(i, score.value + poison_of<Pass>(i), rate, offsets[i]));
      else p[i] = fast_exp2(fmaf(score.value, rate, -offsets[i]));
    }
    pin(p);
    mask(p);

    if constexpr (GIVES_QK) {
      if constexpr (!AT_ONCE) {
        const auto means = terms.means();
        wait_for_products<LATER>(ds);
        UNROLL for (int i = 0; i < ds.SIZE; ++i) ds[i] -= means[i];
      }
      UNROLL for (int i = 0; i < ds.SIZE; ++i) ds[i] *= p[i];
      if constexpr (IS_SAFE) mask(ds);
      if constexpr (LATER) pin(ds);
    }
    if constexpr (!GIVES_VO) shared().vo_ring.release(vo_use);
    if (item.step == item.steps - 1) this->release_own_rows();
  }

  DEVICE auto terms_of(const Item& item) const {
    if constexpr (!OWNS_KEYS) {
      return item.terms;
    } else {
      const int head = work().streamed_head + item.step / (item.stop - item.start);
      const float* state = arguments.state + 2 * (query_index(arguments, work().batch, head) + item.tile * BLOCK_N);
      return ColumnTerms<BLOCK_N>{shared().terms(qk_use), state};
    }
  }

  DEVICE static void round(Item& item, const Scores& p, const Scores& ds) {
    if constexpr (GIVES_VO) item.p.round_from(p), pin(item.p);
    if constexpr (GIVES_QK) item.ds.round_from(ds), pin(item.ds);
  }

  // Issues the sums of the step that lies `lag` steps back.
  DEVICE void accumulate(Item& item, int lag) const {
    if constexpr (GIVES_VO) multiply(item.vo_sum, item.p, shared().vo(vo_use - lag), true);
    if constexpr (GIVES_QK) multiply(item.qk_sum, item.ds, shared().qk(qk_use - lag), true);
    wgmma_commit();
  }

  DEVICE void wait_for_sums(Item& item, int lag) const {
    wait_for_products<0>(item.p, item.ds);
    if constexpr (GIVES_QK) pin(item.qk_sum);
    if constexpr (GIVES_VO) pin(item.vo_sum), shared().vo_ring.release(vo_use - lag);
    shared().qk_ring.release(qk_use - lag);
  }

  DEVICE void advance(Item& item) {
    ++qk_use, ++vo_use, ++item.step, ++item.tile;
    if (OWNS_KEYS && item.tile == item.stop) item.tile = item.start;
  }

  template <bool IS_SAFE> DEVICE void finish(const Item& item) {
    const int first = first_row(work()), head = work().head, batch = work().batch;
    const float scale = arguments.scaling.scale;
    Finiteness<Element> finiteness;
    if constexpr (GIVES_VO) this->staging.store(this->maps().result_vo, first, head, batch, item.vo_sum, {1.f, 1.f}, finiteness);
    if constexpr (GIVES_QK) this->staging.store(this->maps().result_qk, first, head, batch, item.qk_sum, {scale, scale}, finiteness);
    const auto is_wrong = [&](int r) { return work().has_row(first + lane_row(r)) & !finiteness.is_finite(r); };
    const bool needs_repair = any_lane(!IS_SAFE && (is_wrong(0) | is_wrong(1)));
    ++own_use;
    this->report(slot++, needs_repair << Work::REPAIR_LANE);
  }
};
