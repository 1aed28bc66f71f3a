// The end of a forward item: a warp stores its rows' results, and gives its verdict on them.
#pragma once
#include "attention/pipeline.cuh"
#include "attention/split.cuh"

template <class Pass, bool IS_SAFE> class Results {
  using Output = Accumulator<VALUE_DIM>;
  Consumer<Pass>& consumer;
  const Arguments& arguments;
  const Work& work;
  const int first;  // row of this warp
  Softmax::Totals totals[LANE_ROWS];
  float sums[LANE_ROWS];
  Finiteness<Element> finiteness;

  // Lane r of each quad stores the numbers of the quad's row r, and votes on that row.
  DEVICE static int place() { return lane_index() % QUAD_LANES; }
  DEVICE int own_row() const { return first + lane_row(place() % LANE_ROWS); }
  DEVICE bool speaks() const { return (place() < LANE_ROWS) & work.has_row(own_row()); }
  template <class T> DEVICE static T own(T of_row_0, T of_row_1) { return place() % LANE_ROWS ? of_row_1 : of_row_0; }

 public:
  DEVICE Results(Consumer<Pass>& consumer, const Work& work, Softmax softmax)
      : consumer(consumer), arguments(consumer.arguments), work(work), first(uniform(consumer.first_row(work))) {
    const float first_sink = sink(0), sinks[LANE_ROWS] = {first_sink, PACKS_HEADS ? sink(1) : first_sink};
    softmax.sum_over_quad();
    UNROLL for (int r = 0; r < LANE_ROWS; ++r)
      totals[r] = softmax.totals(r, arguments.scaling, sinks[r]), sums[r] = softmax.sum[r];
  }

  // Returns the verdict. `was_exact` says which rows had the exact arithmetic.
  DEVICE u32 store(const Output& output, const bool (&was_exact)[LANE_ROWS]) {
    if constexpr (RAGGED) {
      return store_ragged(output, was_exact);
    } else {
      const Coordinates at{0, first, uniform(work.head), uniform(work.batch)};
      consumer.staging.store(consumer.maps().result_vo, at, output, {totals[0].factor, totals[1].factor}, finiteness);
      // If these stores came first, the fence in `Staging::store` would wait for them.
      store_numbers(work.head_start + own_row());
      return verdict(was_exact);
    }
  }

 private:
  // A split's sink is left to the merge.
  DEVICE float sink(int r) const {
    if constexpr (!SINKS) return 0.f;
    const float logit = sink_of(arguments, PACKS_HEADS ? work.head_of(first + lane_row(r)) : uniform(work.head));
    return work.is_outside || work.splits > 1 ? -INF : logit;
  }

  DEVICE void store_state(float* target) const {
    store_global_if(speaks(), target, own(totals[0].origin, totals[1].origin),
                    own(totals[0].log2_denominator, totals[1].log2_denominator));
  }

  DEVICE void store_numbers(i64 index) const {
    store_global_if(speaks(), arguments.lse + index, own(totals[0].lse, totals[1].lse));
    if constexpr (!PAGED) store_state(arguments.state + 2 * index);
  }

  DEVICE u32 store_ragged(const Output& output, const bool (&was_exact)[LANE_ROWS]) {
    // A paged call's output may be its query. So a warp stores its rows only once they are final, and then leaves them
    // alone, because the safe pass would find them in the place of their queries.
    if (PAGED && IS_SAFE && !(work.verdicts[consumer.warp] >> Work::REPAIR_LANE & 1)) return 0;
    if (uniform(work.ends_before(first))) return 0;
    UNROLL for (int r = 0; r < LANE_ROWS; ++r) {
      constexpr u32 NAN_BITS = 0x7fffffff;
      // The fast arithmetic's factor may be as small as 2^-100, so that a small scale makes it underflow.
      const float factor = totals[r].factor;
      totals[r].factor *= work.value_scale;
      if (PAGED && factor > 0.f && fabsf(totals[r].factor) < 0x1p-126f) totals[r].is_reliable = false;
      if (work.is_spoilt) totals[r] = {as_float(NAN_BITS), as_float(NAN_BITS), 0.f, as_float(NAN_BITS), true};
    }
    const bool is_split = PAGED && uniform(work.splits) > 1;
    if constexpr (PAGED) {
      if (is_split) store_parts(work, output);
    }
    const auto rows = rounded(output, {totals[0].factor, totals[1].factor}, finiteness);
    const u32 votes = verdict(was_exact) & (work.is_spoilt ? 0 : ~0u);
    if (is_split || (PAGED && votes >> Work::REPAIR_LANE & 1)) return votes;
    consumer.store_rows(work, RESULT_VO, rows);
    store_numbers(ragged_index(arguments, work.own_origin + work.token_of(own_row()), work.head_of(own_row())));
    return votes;
  }

  template <class PagedWork> DEVICE void store_parts(const PagedWork& work, const Output& output) const {
    const auto index_of = [&](int row) { return work.token_of(row) * arguments.batch.query_heads + work.head_of(row); };
    const auto first_part = [&](int row) { return work.first_part + index_of(row) * work.splits; };
    UNROLL for (int r = 0; r < LANE_ROWS; ++r) {
      const int row = first + lane_row(r);
      float* target = part_at(arguments, first_part(row) + work.split)->output + lane_column();
      const bool has_row = work.has_row(row);
      UNROLL for (int i = 2 * r; i < output.SIZE; i += 4)
        store_global_if(has_row, target + column_of(i), output[i] * totals[r].factor, output[i + 1] * totals[r].factor);
    }
    const int row = own_row();
    store_state(&part_at(arguments, first_part(row) + work.split)->origin);
    const Bits<16> merge{{u32(first_part(row)), u32(work.splits), u32(work.own_origin + work.token_of(row)),
                          u32(work.head_of(row))}};
    Merge* merges = reinterpret_cast<Merge*>(arguments.merges) + work.first_merge;
    store_global_if(speaks() & (work.split == 0), merges + index_of(row), merge);
  }

  DEVICE u32 verdict(const bool (&was_exact)[LANE_ROWS]) const {
    const u32 not_finite = own(ballot(!finiteness.is_finite(0)), ballot(!finiteness.is_finite(1)));
    const bool is_finite = (not_finite >> (lane_index() - place()) & 0xf) == 0;
    const bool is_reliable = own(totals[0].is_reliable, totals[1].is_reliable) | work.is_empty(own_row());
    // If the sum of a row that was reliable is now NaN, the row attends to a value that is not finite.
    const float sum = own(sums[0], sums[1]);
    const bool is_exact = own(was_exact[0], was_exact[1]), is_final = is_exact | (IS_SAFE & (sum != sum));
    // A reliable row that is not finite has probably met a masked NaN, and keeps its arithmetic. If screening does not
    // help it, its weighted values may have overflowed, so it gets one more attempt with the exact arithmetic.
    const bool needs_exact = speaks() & (is_exact | !is_reliable | (IS_SAFE & !is_finite));
    const bool needs_repair = speaks() & !is_final & !(is_reliable & is_finite);
    return ballot(needs_exact) | any_lane(needs_repair) << Work::REPAIR_LANE;
  }
};
