// The epilogues of the logits' product. The logits stay in the float32 accumulators, and never reach memory.
#pragma once
#include "lm_head/gemm.cuh"
#include "lm_head/logits.cuh"

// A lane's two rows of a tile of logits.
struct LaneRows {
  const Arguments& arguments;
  // A position that is not counted stands for the chunk's first, so that its loads stay in bounds.
  int positions[LANE_ROWS];
  Entry entries[LANE_ROWS];
  bool is_counted[LANE_ROWS];
  int first_class;  // of this lane

  DEVICE explicit LaneRows(const Place& place) : arguments(place.arguments) {
    static_assert(BLOCK_N == LOGITS_N);
    first_class = arguments.first_column + place.column + lane_column();
    UNROLL for (int r = 0; r < LANE_ROWS; ++r) {
      is_counted[r] = place.row + lane_row(r) < place.rows;
      positions[r] = is_counted[r] ? place.row + lane_row(r) : 0, entries[r] = entry_at(arguments, positions[r]);
    }
  }

  // Calls visit(i, value) for each of a lane's results, with its class's value in `vector`, or with 0 unless USED.
  template <bool USED, class Visit> DEVICE void with_classes(const float* vector, Visit visit) const {
    UNROLL for (int first = 0; first < Results::SIZE; first += 4) {
      const Bits<8> pair = USED ? load_global<8>(vector + first_class + column_of(first)) : Bits<8>{};
      UNROLL for (int i = first; i < first + 4; ++i) visit(i, as_float(pair.word[i % 2]));
    }
  }

  // Turns products into u, which is -inf past the last class.
  DEVICE void transform(Results& x) const {
    if (BIAS || SOFTCAP || arguments.inner != 1.f)
      with_classes<BIAS>(arguments.bias, [&](int i, float bias) { x[i] = u_of(BIAS ? x[i] + bias : x[i], arguments); });
    fill_past_last_class(x, -INF);
  }

  DEVICE void fill_past_last_class(Results& x, float fill) const {
    const int left = arguments.first_column + arguments.width - first_class;
    if (!any_lane(left <= column_of(Results::SIZE - 1))) return;
    UNROLL for (int i = 0; i < Results::SIZE; ++i) x[i] = column_of(i) < left ? x[i] : fill;
  }

  // Calls visit(k, is_token) for each token of row r that this lane holds, which is rare. `is_token(i)` says which
  // result is the token's. An index that varies would put the results in local memory.
  template <class Visit> DEVICE void at_tokens(int r, Visit visit) const {
    NO_UNROLL for (int k = 0; k < arguments.tokens_per_row; ++k) {
      const int* tokens = arguments.tokens + i64(entries[r].row) * arguments.tokens_per_row;
      const u32 column = (k ? read(tokens + k) : entries[r].token) - first_class;
      if (is_counted[r] && column < BLOCK_N && column % 8 < 2)
        visit(k, [&](int i) { return row_of(i) == r && column_of(i) == column; });
    }
    sync_warp();
  }

  // Stores the results, rounded. The head's product sums over whole tiles, so a row that is not counted gets zeros.
  // That takes only a factor of 0: `gather` has zeroed such a row in the chunk, so its results are finite.
  DEVICE void store(const Place& place, const Results& x, const float (&factors)[LANE_ROWS]) const {
    const float kept[LANE_ROWS] = {is_counted[0] ? factors[0] : 0.f, is_counted[1] ? factors[1] : 0.f};
    place.staging.store(arguments.result, {place.column, place.row}, x, kept);
  }
};

// The forward pass: each row's state in this tile, its tokens' logits and, if it KEEPS them, its exponentials.
template <bool KEEPS> struct TileStates {
  DEVICE static void run(const Place& place, Results& x) {
    const Arguments& arguments = place.arguments;
    const LaneRows lane(place);
    lane.transform(x);
    float max[LANE_ROWS] = {-INF, -INF}, from[LANE_ROWS], rate[LANE_ROWS];
    UNROLL for (int i = 0; i < x.SIZE; ++i) max[row_of(i)] = fmaxf(max[row_of(i)], x[i]);
    UNROLL for (int r = 0; r < LANE_ROWS; ++r) {
      float* token_logits = arguments.states + i64(lane.entries[r].row) * arguments.state_fields + 2;
      lane.at_tokens(r, [&](int k, auto is_token) {
        float u = 0.f;
        UNROLL for (int i = 0; i < x.SIZE; ++i) u = is_token(i) ? x[i] : u;
        write(token_logits + k, u);
      });
      rate[r] = lane.entries[r].rate;
      max[r] = Quad::max(max[r]), from[r] = SoftmaxState::origin(max[r]);
    }

    float sum[LANE_ROWS] = {}, other[LANE_ROWS] = {}, mass = 0.f;  // `other` is the entropy's moment, or the gap.
    lane.with_classes<SMOOTHS>(arguments.class_weights, [&](int i, float weight) {
      const int r = row_of(i);
      const float below = x[i] - from[r], power = below * rate[r], term = fast_exp2(power);
      if constexpr (ENTROPY) other[r] = fmaf(term, EntropyState::finite(power), other[r]);
      if constexpr (SMOOTHS) other[r] = weight == 0.f ? other[r] : fmaf(-weight, below, other[r]);
      if (SMOOTHS && r == 0) mass += weight;
      sum[r] += term;
      x[i] = KEEPS && SOFTCAP ? term * fmaxf(softcap_slope(x[i], arguments), 0.f) : term;
    });

    if constexpr (KEEPS) {
      float factors[LANE_ROWS];
      UNROLL for (int r = 0; r < LANE_ROWS; ++r) {
        const float reference = lane.entries[r].reference;
        const bool is_shared = shares_reference(max[r], reference, rate[r]);
        factors[r] = is_shared ? fast_exp2((max[r] - reference) * rate[r]) : OWN_GAIN;
      }
      lane.store(place, x, factors);
    }
    // The states come last, because the fence before a TMA store would wait for them.
    UNROLL for (int r = 0; r < LANE_ROWS; ++r) {
      const float fields[] = {max[r], Quad::sum(sum[r]), ENTROPY || SMOOTHS ? Quad::sum(other[r]) : 0.f,
                              SMOOTHS ? Quad::sum(mass) : 0.f};
      Bits<sizeof(TileState)> bits;
      UNROLL for (int w = 0; w < bits.WORDS; ++w) bits.word[w] = as_bits(fields[w]);
      TileState* to = tile_states_at(arguments, place.row + lane_row(r)) + place.column / BLOCK_N;
      if (lane.is_counted[r] && lane_index() % QUAD_LANES == r) store_global<sizeof(TileState)>(to, bits);
    }
    sync_warp();
  }
};

// The backward pass, if the forward pass kept no slopes that it can use: the gradient of the products.
struct LogitGradients {
  DEVICE static void run(const Place& place, Results& x) {
    const Arguments& arguments = place.arguments;
    const LaneRows lane(place);
    const float per_unit = 1.f / read(arguments.scale);
    RowTerms terms[LANE_ROWS];
    UNROLL for (int r = 0; r < LANE_ROWS; ++r) {
      terms[r] = read(arguments.terms + arguments.first_row + lane.positions[r]);
      // A row that is not counted has another row's maximum, and could overflow. This makes its probabilities zero.
      terms[r].log2_sum = lane.is_counted[r] ? terms[r].log2_sum : INF;
    }
    lane.transform(x);
    lane.with_classes<SMOOTHS>(arguments.class_weights, [&](int i, float weight) {
      const RowTerms& row = terms[row_of(i)];
      const float power = fmaf(x[i] - row.max, row.rate, -row.log2_sum), p = fast_exp2(power);
      float gradient = SMOOTHS ? fmaf(p, row.pull, -row.spread * weight) : p * row.pull;
      // At a tiny temperature, `pull_per_power` times the power alone could overflow.
      if constexpr (ENTROPY) gradient = fmaf(p * EntropyState::finite(power), row.pull_per_power, gradient);
      x[i] = SOFTCAP ? gradient * fmaxf(softcap_slope(x[i], arguments), 0.f) : gradient;
    });
    UNROLL for (int r = 0; r < LANE_ROWS; ++r) {
      const i64 first = i64(arguments.first_row + lane.positions[r]) * arguments.tokens_per_row;
      lane.at_tokens(r, [&](int k, auto is_token) {
        const float term = read(arguments.token_terms + first + k);
        UNROLL for (int i = 0; i < x.SIZE; ++i) x[i] = is_token(i) ? x[i] + term : x[i];
      });
    }
    lane.store(place, x, {per_unit, per_unit});
  }
};
