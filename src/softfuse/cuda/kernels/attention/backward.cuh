// The backward passes. Each recomputes P from S = Q Kᵀ, and dS = P (dP - mean) from dP = dO Vᵀ. The queries pass then
// sums dQ = dS K. The keys pass holds the transposes, with a key in each row, and sums dK = dSᵀ Q and dV = Pᵀ dO. So
// every sum has one owner and a fixed order.
#pragma once
#include "attention/screen.cuh"
#include "attention/terms.cuh"

template <class Pass> class Backward : public Consumer<Pass> {
  using Base = Consumer<Pass>;
  using Base::arguments, Base::shared, Base::slot, Base::own_use, Base::turns, Base::work, Base::first_row;
  static constexpr int BLOCK_N = Pass::BLOCK_N;
  static constexpr bool OWNS_KEYS = Pass::OWNS_KEYS, GIVES_QK = Pass::GIVES_QK, GIVES_VO = Pass::GIVES_VO;
  static constexpr bool STAGGERS = GIVES_QK && GIVES_VO && (Pass::STAGGERS || SOFTCAP);
  using Scores = Accumulator<BLOCK_N>;

  u32 qk_use = 0, vo_use = 0;

  // What one item's steps share.
  struct Item {
    int tile, start, stop;
    int step, steps;  // over the tiles of all the streamed heads
    Interior interior;
    RowTerms terms;  // only in the queries pass
    Fragments<Element, GIVES_VO ? BLOCK_N : 0> p;
    Fragments<Element, GIVES_QK ? BLOCK_N : 0> ds;
    Scores slopes;
    Accumulator<DIM> qk_sum;
    Accumulator<VALUE_DIM> vo_sum;
  };

 public:
  using Base::Base;

  DEVICE void run_fast() {
    Item item;
    open(item);
    fast_step<false>(item);
    NO_UNROLL while (item.step < item.steps) fast_step<true>(item);
    wgmma_fence();
    if constexpr (!STAGGERS) sum_vo(item, 1);
    sum_qk(item, 1);
    wgmma_commit();
    if constexpr (!STAGGERS) wait_for_vo_sum(item, 1);
    wait_for_qk_sum(item, 1);
    finish<false>(item);
  }

  // The safe pass. It screens the streamed tiles, masks dS as well as P, and takes huge scores.
  DEVICE void repair() {
    Item item;
    open(item);
    if constexpr (!OWNS_KEYS) item.terms.complete(arguments, work(), first_row(work()));
    NO_UNROLL do {
      Scores p, ds;
      wait_for_tiles();
      wgmma_fence();
      this->multiply_qk(p, qk_use);
      wait_for_products<0>(p);
      screen<Pass, GIVES_QK, GIVES_VO>(qk_use, vo_use);
      probabilities<true, 0>(item, p);
      round_probabilities(item, p);
      if constexpr (GIVES_QK) {
        wgmma_fence();
        this->multiply_vo(ds, vo_use);
        score_gradients<0>(item, p, ds);
        this->mask_of(item.tile).apply(ds, 0.f);
        round_gradients(item, ds);
      }
      wgmma_fence();
      sum_vo(item, 0), sum_qk(item, 0);
      wgmma_commit();
      wait_for_vo_sum(item, 0), wait_for_qk_sum(item, 0);
      advance(item);
    } while (item.step < item.steps);
    this->staging.wait_until_written();
    finish<true>(item);
  }

 private:
  DEVICE void open(Item& item) {
    item.tile = item.start = uniform(work().start), item.stop = uniform(work().stop);
    item.step = 0, item.steps = (item.stop - item.start) * (OWNS_KEYS ? uniform(work().streamed_heads) : 1);
    if constexpr (GIVES_QK) item.qk_sum.clear(), pin(item.qk_sum);
    if constexpr (GIVES_VO) item.vo_sum.clear(), pin(item.vo_sum);
    item.interior = this->interior();
    if constexpr (!OWNS_KEYS) item.terms.start_loading(arguments, work(), first_row(work()));
    this->wait_for_own_rows();
    if constexpr (!OWNS_KEYS) {
      const int row = this->warp * WARP_ROWS;
      NO_UNROLL for (int tile = 0; tile < Base::Shared::OUTPUT_TILES; ++tile, ++vo_use) {
        shared().vo_ring.wait_until_full(vo_use);
        const auto grad = shared().own_vo(own_use).from_row(row);
        const auto output = shared().vo(vo_use).from_row(row % BLOCK_N);
        if (tile == row / BLOCK_N) item.terms.sum_mean(this->held_vo, grad, output);
        sync_warp();
        shared().vo_ring.release(vo_use);
      }
    }
  }

  // FOLLOWS says that this is not the item's first step.
  template <bool FOLLOWS> DEVICE void fast_step(Item& item) {
    Scores p, ds;
    wait_for_tiles();
    if constexpr (STAGGERS) staggered_step<FOLLOWS>(item, p, ds);
    else lagging_step<FOLLOWS>(item, p, ds);
    advance(item);
  }

  // One turn: S and dP, and then the previous step's sums.
  template <bool FOLLOWS> DEVICE void lagging_step(Item& item, Scores& p, Scores& ds) {
    turns.begin();
    wgmma_fence();
    this->multiply_qk(p, qk_use);
    if constexpr (GIVES_QK) this->multiply_vo(ds, vo_use);
    if constexpr (FOLLOWS) sum_vo(item, 1), sum_qk(item, 1), wgmma_commit();
    turns.end();
    if constexpr (!FOLLOWS && !OWNS_KEYS) item.terms.complete(arguments, work(), first_row(work()));
    probabilities<false, GIVES_QK + FOLLOWS>(item, p);
    if constexpr (GIVES_QK) score_gradients<FOLLOWS>(item, p, ds);
    if constexpr (FOLLOWS) wait_for_vo_sum(item, 1), wait_for_qk_sum(item, 1);
    round_probabilities(item, p), round_gradients(item, ds);
  }

  // Two turns, which take fewer registers: S with the previous step's dK, and then dP with this step's dV.
  template <bool FOLLOWS> DEVICE void staggered_step(Item& item, Scores& p, Scores& ds) {
    turns.begin();
    wgmma_fence();
    this->multiply_qk(p, qk_use);
    if constexpr (FOLLOWS) sum_qk(item, 1), wgmma_commit();
    turns.end();
    probabilities<false, FOLLOWS>(item, p);
    if constexpr (FOLLOWS) wait_for_qk_sum(item, 1);
    round_probabilities(item, p);

    turns.begin();
    wgmma_fence();
    this->multiply_vo(ds, vo_use);
    sum_vo(item, 0), wgmma_commit();
    turns.end();
    score_gradients<1>(item, p, ds);
    round_gradients(item, ds);
    wait_for_vo_sum(item, 0);
  }

  DEVICE void wait_for_tiles() const {
    shared().qk_ring.wait_until_full(qk_use);
    shared().vo_ring.wait_until_full(vo_use);
  }

  // Waits for S, after which LATER groups of products were issued, and turns it into P.
  template <bool IS_SAFE, int LATER> DEVICE void probabilities(Item& item, Scores& p) {
    const auto terms = terms_of(item);
    const auto offsets = terms.offsets();
    const float rate = arguments.scaling.rate;
    wait_for_products<LATER>(p);
    if constexpr (!GIVES_QK) this->release_own_rows(item.step == item.steps - 1);
    // The mask's branch ends a basic block. Placed after the exponentials, it keeps ptxas from lifting the next wait
    // above them.
    constexpr bool MASKS_FIRST = !Pass::DELAYS_WAIT && !PRESCALED && !IS_SAFE;
    const auto mask = [&](float fill) {
      if (!item.interior.has(item.tile)) this->mask_of(item.tile).apply(p, fill);
    };
    if constexpr (MASKS_FIRST) mask(-INF);
    UNROLL for (int i = 0; i < p.SIZE; ++i) {
      const Score score = score_of(p[i], arguments.scaling);
      p[i] = fast_exp2(IS_SAFE ? terms.safe_exponent(i, score.value + poison_of<Pass>(i), rate, offsets[i])
                               : fmaf(score.value, rate, -offsets[i]));
      // A softcap's slope is a factor of dS, and waits in `slopes` if P is needed without it first.
      if constexpr (SOFTCAP && GIVES_QK && GIVES_VO) item.slopes[i] = score.slope;
      else if constexpr (SOFTCAP && GIVES_QK) p[i] *= score.slope;
    }
    pin(p);
    if constexpr (!MASKS_FIRST) mask(0.f);
  }

  DEVICE static void round_probabilities(Item& item, Scores& p) {
    if constexpr (GIVES_VO) item.p.round_from(p), pin(item.p);
    if constexpr (SOFTCAP && GIVES_QK && GIVES_VO) {
      UNROLL for (int i = 0; i < p.SIZE; ++i) p[i] *= item.slopes[i];
      pin(p);
    }
  }

  // Waits for dP, after which LATER groups of products were issued, and turns it into dS.
  template <int LATER> DEVICE void score_gradients(const Item& item, const Scores& p, Scores& ds) {
    const auto means = terms_of(item).means();
    wait_for_products<LATER>(ds);
    if constexpr (!GIVES_VO) shared().vo_ring.release(vo_use);
    this->release_own_rows(item.step == item.steps - 1);
    UNROLL for (int i = 0; i < ds.SIZE; ++i) ds[i] = (ds[i] - means[i]) * p[i];
    pin(ds);
  }

  DEVICE static void round_gradients(Item& item, const Scores& ds) {
    if constexpr (GIVES_QK) item.ds.round_from(ds), pin(item.ds);
  }

  DEVICE auto terms_of(const Item& item) const {
    if constexpr (!OWNS_KEYS) {
      return item.terms;
    } else {
      const i64 head = i64(work().flat_head) * work().streamed_heads + item.step / (item.stop - item.start);
      const int query = work().streamed_origin + item.tile * BLOCK_N;
      const i64 index = RAGGED ? ragged_index(arguments, query, head) : head * work().columns + query;
      const float* state = arguments.state + 2 * index;
      return ColumnTerms<BLOCK_N>{shared().terms(qk_use), state, RAGGED ? arguments.batch.query_heads : 1};
    }
  }

  // These issue, and wait for, the sums of the step that lies `lag` steps back.
  DEVICE void sum_vo(Item& item, int lag) const {
    if constexpr (GIVES_VO) multiply(item.vo_sum, item.p, shared().vo(vo_use - lag), true);
  }

  DEVICE void sum_qk(Item& item, int lag) const {
    if constexpr (GIVES_QK) multiply(item.qk_sum, item.ds, shared().qk(qk_use - lag), true);
  }

  DEVICE void wait_for_vo_sum(Item& item, int lag) const {
    if constexpr (GIVES_VO) wait_for_products<0>(item.vo_sum, item.p), shared().vo_ring.release(vo_use - lag);
  }

  DEVICE void wait_for_qk_sum(Item& item, int lag) const {
    if constexpr (GIVES_QK) wait_for_products<0>(item.qk_sum, item.ds);
    if constexpr (Base::Shared::COPIES_TERMS) shared().qk_ring.release_lane(qk_use - lag);
    else shared().qk_ring.release(qk_use - lag);
  }

  DEVICE void advance(Item& item) {
    ++qk_use, ++vo_use, ++item.step, ++item.tile;
    if (OWNS_KEYS && item.tile == item.stop) item.tile = item.start;
  }

  template <bool IS_SAFE> DEVICE void finish(const Item& item) {
    const int first = uniform(first_row(work())), head = uniform(work().head), batch = uniform(work().batch);
    Finiteness<Element> finiteness;
    const auto store = [&](int result, const TensorMap& map, const auto& sum, float factor) {
      if constexpr (RAGGED) this->store_rows(work(), result, rounded(sum, {factor, factor}, finiteness));
      else this->staging.store(map, {0, first, head, batch}, sum, {factor, factor}, finiteness);
    };
    if constexpr (GIVES_VO) store(RESULT_VO, this->maps().result_vo, item.vo_sum, 1.f);
    if constexpr (GIVES_QK) store(RESULT_QK, this->maps().result_qk, item.qk_sum, arguments.scaling.scale);
    const auto is_wrong = [&](int r) { return work().has_row(first + lane_row(r)) & !finiteness.is_finite(r); };
    const bool needs_repair = any_lane(!IS_SAFE && (is_wrong(0) | is_wrong(1)));
    ++own_use;
    this->report(slot++, needs_repair << Work::REPAIR_LANE);
  }
};
