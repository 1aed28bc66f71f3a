// The forward pass. A consumer treats its items as one stream of key tiles. In each step it issues S = Q Kᵀ for this
// tile and O += P V for the one before, which may belong to the previous item, and exponentiates S while P V runs.
#pragma once
#include "attention/results.cuh"
#include "attention/screen.cuh"

template <class Pass> class Forward : public Consumer<Pass> {
  using Base = Consumer<Pass>;
  using Base::arguments, Base::shared, Base::slot, Base::own_use, Base::turns, Base::work;
  static constexpr int BLOCK_N = Pass::BLOCK_N;
  using Scores = Accumulator<BLOCK_N>;

  u32 use = 0;  // of both streamed rings

  // What one item's steps share.
  struct Item {
    int tile, start, stop;
    Interior interior;
    Scaling scaling;
  };

  struct Registers {
    Softmax softmax;
    Fragments<Element, BLOCK_N> weights;
    Accumulator<VALUE_DIM> output;

    // If the output started undefined, ptxas would keep its registers alive through the whole kernel.
    DEVICE Registers() { output.clear(); }
  };

  // What a step leaves to be done before the next one.
  struct Aftermath {
    bool has_moved, has_leapt;
    float decay[LANE_ROWS];
    Softmax earlier;
  };

 public:
  using Base::Base;

  // Takes items for as long as they are FAST.
  DEVICE void run_fast() {
    Registers registers;
    Item item = open();
    first_step<false>(item, registers, false);
    for (;;) {
      NO_UNROLL while (item.tile < item.stop) {
        // The rare work after a step comes behind the loop's exit. Inside, the jump over it would cost every step.
        Aftermath after;
        if (item.interior.has(item.tile)) {
          NO_UNROLL do after = later_step<false>(item, registers);
          while ((item.tile < item.interior.stop) & !after.has_moved & !after.has_leapt);
        } else {
          after = later_step<true>(item, registers);
        }
        if (after.has_leapt) registers.softmax.account_for_rounding(registers.weights, after.earlier);
        if (after.has_moved) rescale(registers.output, after.decay);
        pin(registers.output);
      }
      const bool adds = item.stop > item.start + 1;
      ++own_use;
      if (this->wait_for_work(++slot) != Kind::FAST) {
        shared().vo_ring.wait_until_full(use - 1);
        wgmma_fence();
        multiply_values(registers, use - 1, adds);
        wait_for_values(registers, use - 1);
        return finish<false>(slot - 1, registers.softmax, registers.output, {});
      }
      item = open();
      first_step<true>(item, registers, adds);
    }
  }

  // The safe pass. It screens the values, and gives the exact arithmetic to the rows that the last verdict marked.
  DEVICE void repair() {
    Registers registers;
    Softmax& softmax = registers.softmax;
    const u32 verdict = work().verdicts[this->warp] >> lane_index() / QUAD_LANES * QUAD_LANES;
    const bool is_exact[LANE_ROWS] = {bool(verdict & 1), bool(verdict & 2)};
    UNROLL for (int r = 0; r < LANE_ROWS; ++r) {
      if (is_exact[r]) softmax.make_exact(r);
    }
    NO_UNROLL for (Item item = open(); item.tile < item.stop; ++item.tile, ++use) {
      Scores scores;
      shared().qk_ring.wait_until_full(use);
      wgmma_fence();
      this->multiply_qk(scores, use);
      shared().vo_ring.wait_until_full(use);
      screen<Pass, false, true>(use, use);
      wait_for_products<0>(scores);
      shared().qk_ring.release(use);

      UNROLL for (int i = 0; i < scores.SIZE; ++i)
        scores[i] = score_of(scores[i], item.scaling).value + poison_of<Pass>(i);
      this->mask_of(item.tile).apply(scores, -INF);
      const bool is_first = item.tile == item.start;
      float decay[LANE_ROWS] = {1.f, 1.f};
      UNROLL for (int r = 0; r < LANE_ROWS; ++r) {
        const float top = Quad::max(Softmax::maximum(scores, r));
        if (is_exact[r]) decay[r] = softmax.move_shift(r, top, rate());
        else if (is_first || tracks(!item.interior.has(item.tile))) decay[r] = softmax.move_reference(r, top * rate());
      }
      const Softmax earlier = softmax;
      softmax.template exponentiate<BLOCK_N, true>(scores, rate());
      registers.weights.round_from(scores);
      if (!is_first && softmax.has_leapt(earlier)) softmax.account_for_rounding(registers.weights, earlier);
      rescale(registers.output, decay);

      pin(registers.weights), pin(registers.output);
      wgmma_fence();
      multiply_values(registers, use, !is_first);
      wait_for_values(registers, use);
    }
    this->release_own_rows(true);
    this->staging.wait_until_written();
    ++own_use;
    finish<true>(slot++, softmax, registers.output, is_exact);
  }

 private:
  DEVICE float rate() const { return arguments.scaling.rate; }

  // Whether a tile after an item's first may move the reference. Float16 weights cannot pass 65,504, so their
  // reference always follows the maximum. Under a window, some rows find their first key late.
  DEVICE static constexpr bool tracks(bool is_edge) { return IS_SAME<Element, Half> || (WINDOW && is_edge); }

  DEVICE Item open() {
    const int start = uniform(work().start);
    Item item{start, start, uniform(work().stop), this->interior(), arguments.scaling};
    if constexpr (KEY_SCALES) item.scaling.inner *= work().key_scale;
    item.interior.start += WINDOW;  // Some rows have no key before the first interior tile, so it counts as an edge.
    this->wait_for_own_rows();
    return item;
  }

  // Issues both products, and waits for the scores. FOLLOWS says that the previous tile's weights have yet to be
  // multiplied, and `adds` that they are not an item's first.
  template <bool FOLLOWS> DEVICE void begin_step(const Item& item, Scores& scores, Registers& registers, bool adds) {
    shared().qk_ring.wait_until_full(use);
    turns.begin();
    wgmma_fence();
    this->multiply_qk(scores, use);
    if constexpr (FOLLOWS) {
      shared().vo_ring.wait_until_full(use - 1);
      wgmma_fence();
      multiply_values(registers, use - 1, adds);
    }
    turns.end();
    wait_for_products<FOLLOWS>(scores);
    shared().qk_ring.release(use);
    this->release_own_rows(item.tile == item.stop - 1);
    UNROLL for (int i = 0; i < scores.SIZE; ++i) scores[i] = score_of(scores[i], item.scaling).value;
  }

  DEVICE void end_step(Item& item, Registers& registers) {
    pin(registers.weights), pin(registers.output);
    ++use, ++item.tile;
  }

  // If it FOLLOWS another item, this step also finishes that one.
  template <bool FOLLOWS> DEVICE void first_step(Item& item, Registers& registers, bool adds) {
    Scores scores;
    begin_step<FOLLOWS>(item, scores, registers, adds);
    if (!item.interior.has(item.tile)) this->mask_of(item.tile).apply(scores, -INF);
    const Softmax previous = registers.softmax;
    registers.softmax = {};
    registers.softmax.start(scores, rate());
    if constexpr (FOLLOWS) wait_for_values(registers, use - 1);
    registers.softmax.template exponentiate<BLOCK_N>(scores, rate());
    registers.weights.round_from(scores);
    if constexpr (FOLLOWS) finish<false>(slot - 1, previous, registers.output, {});
    end_step(item, registers);
  }

  template <bool IS_EDGE> DEVICE Aftermath later_step(Item& item, Registers& registers) {
    Softmax& softmax = registers.softmax;
    Scores scores;
    begin_step<true>(item, scores, registers, item.tile > item.start + 1);
    Aftermath after{};
    const auto track = [&] {
      if constexpr (tracks(IS_EDGE)) after.has_moved = softmax.track(scores, rate(), after.decay);
      after.earlier = softmax;
    };
    if constexpr (IS_EDGE) {
      const Mask<BLOCK_N> mask = this->mask_of(item.tile);
      mask.apply(scores, -INF, tracks(IS_EDGE) ? ~0u : mask.kept);
      track();
      softmax.exponentiate_kept(scores, rate(), mask);
      wait_for_values(registers, use - 1);
    } else {
      constexpr int EARLY = BLOCK_N - Pass::LATE_COLUMNS;
      track();
      softmax.template exponentiate<EARLY>(scores, rate());
      pin(scores);
      if constexpr (Pass::DELAYS_WAIT && !tracks(IS_EDGE)) end_basic_block(softmax.sum[0] + softmax.sum[1] < 0.f);
      wait_for_values(registers, use - 1);
      softmax.template exponentiate<Pass::LATE_COLUMNS>(scores, rate(), EARLY);
    }
    after.has_leapt = softmax.has_leapt(after.earlier);
    registers.weights.round_from(scores);
    end_step(item, registers);
    return after;
  }

  DEVICE static void multiply_values(Registers& registers, u32 use, bool adds) {
    multiply(registers.output, registers.weights, shared().vo(use), adds);
    wgmma_commit();
  }

  DEVICE static void wait_for_values(Registers& registers, u32 use) {
    wait_for_products<0>(registers.output, registers.weights);
    shared().vo_ring.release(use);
  }

  DEVICE static void rescale(Accumulator<VALUE_DIM>& output, const float (&decay)[LANE_ROWS]) {
    UNROLL for (int i = 0; i < output.SIZE; ++i) output[i] *= decay[row_of(i)];
  }

  template <bool IS_SAFE>
  DEVICE void finish(u32 n, Softmax softmax, const Accumulator<VALUE_DIM>& output, const bool (&was_exact)[LANE_ROWS]) {
    this->report(n, Results<Pass, IS_SAFE>(*this, shared().queue[n], softmax).store(output, was_exact));
  }
};
