// The kernels between the products, each of which works on one row at a time.
#pragma once
#include "lm_head/records.cuh"
#include "lm_head/terms.cuh"

constexpr int VECTOR = 8;
using Values = Vector<Element, VECTOR>;

// Starts a kernel that has a warp for each position, and returns this warp's position.
DEVICE int start_warp() { return start_kernel(), block_index() * (THREADS / WARP_THREADS) + warp_index(); }

DEVICE Values read_input(const Arguments& arguments, const Element* row, int feature) {
  if (arguments.is_input_aligned) return {load_global<16>(row + feature)};
  Values values;
  UNROLL for (int i = 0; i < VECTOR; ++i)
    values.append(i, load_global<sizeof(Element)>(row + (feature + i) * arguments.input_strides[2]));
  return values;
}

// Copies the counted rows of the input into the chunk, and fills their last pair of tiles with zeros. Given
// `row_scales`, it multiplies each row by that row's scale divided by `scale`. Given `weight`, it also finds each row's
// reference: see logits.cuh.
KERNEL(THREADS, 1) softfuse_head_gather(GRID_CONSTANT const Arguments arguments) {
  const int position = start_warp(), count = counted_positions(arguments);
  if (position >= lesser(divide_up(count, PAIR_ROWS) * PAIR_ROWS, arguments.height)) return;
  Element* copy = arguments.chunk + i64(position) * arguments.features;
  const auto each_vector = [&](auto visit) {
    for (int feature = lane_index() * VECTOR; feature < arguments.features; feature += WARP_THREADS * VECTOR)
      visit(feature);
  };
  if (position >= count) return each_vector([&](int feature) { store_global<16>(copy + feature, {}); });

  const Entry entry = entry_at(arguments, position);
  const int row = entry.row, token = greater(entry.token, 0), length = arguments.sequence_length;
  const i64* strides = arguments.input_strides;
  const Element* input = arguments.input + row / length * strides[0] + row % length * strides[1];
  const float scale = arguments.row_scales ? read(arguments.row_scales + position) / read(arguments.scale) : 1.f;
  float product = 0.f, size = 0.f;
  each_vector([&](int feature) {
    const Values x = read_input(arguments, input, feature);
    if (arguments.weight) {
      const Values w{load_global<16>(arguments.weight + token * arguments.weight_stride + feature)};
      UNROLL for (int i = 0; i < VECTOR; ++i) product = fmaf(x[i], w[i], product), size += fabsf(x[i] * w[i]);
    }
    float scaled[VECTOR];
    UNROLL for (int i = 0; i < VECTOR; ++i) scaled[i] = x[i] * scale;
    store_global<16>(copy + feature, Values::of(scaled).bits);
  });
  if (!arguments.weight) return;

  // The tensor cores sum in another order, and truncate. The reference must not exceed their result.
  constexpr float RELATIVE_ERROR = 0x1p-12f;
  const float bias = BIAS ? read(arguments.bias + token) : 0.f;
  const float logit = Warp::sum(product) + bias, error = (Warp::sum(size) + fabsf(bias)) * RELATIVE_ERROR;
  const float reference = fminf(u_of(logit - error, arguments), u_of(logit + error, arguments));
  if (lane_index() == 0) write(&arguments.entries[position].reference, reference);
}

DEVICE void write_state(float* fields, float*, SoftmaxState state) {
  write(fields, state.max), write(fields + 1, state.sum);
}

DEVICE void write_state(float* fields, float* rest, EntropyState state) {
  write_state(fields, rest, state.softmax), write(rest, state.moment / LOG2_E);
}

DEVICE void write_state(float* fields, float* rest, SmoothingState<true> state) {
  write_state(fields, rest, state.softmax), write(rest, state.gap), write(rest + 1, state.mass);
}

// Merges the states of a row's tiles into the state that reference/logits.py describes.
KERNEL(THREADS, 1) softfuse_head_merge(GRID_CONSTANT const Arguments arguments) {
  const int position = start_warp();
  if (position >= counted_positions(arguments)) return;
  const Entry entry = entry_at(arguments, position);
  const int row = entry.row, tokens = arguments.tokens_per_row, tiles = divide_up(arguments.width, LOGITS_N);
  const float rate = entry.rate;
  const TileState* tile_states = tile_states_at(arguments, position);
  State state = State::empty();
  for (int tile = lane_index(); tile < tiles; tile += WARP_THREADS)
    state = state.merge(read(tile_states + tile).state, rate);
  state = state.across(Warp{}, rate);
  float* fields = arguments.states + i64(row) * arguments.state_fields;
  if (lane_index() == 0) write_state(fields, fields + 2 + tokens, state);
  for (int k = lane_index(); k < tokens; k += WARP_THREADS)
    if (read(arguments.tokens + i64(row) * tokens + k) < 0) write(fields + 2 + k, 0.f);  // No tile has held this token.
}

// Turns a row's stored exponentials into its slopes, and writes their unit to `units`. Usually only the token's
// entry changes. A block takes one position.
KERNEL(THREADS, 1) softfuse_head_finish_slopes(GRID_CONSTANT const Arguments arguments) {
  start_kernel();
  const int position = block_index();
  const Entry entry = entry_at(arguments, position);
  const int row = entry.row, token = entry.token;
  if (position >= counted_positions(arguments)) {
    if (thread_index() == 0) write(arguments.units + row, 0.f);
    return;
  }
  float token_term = 0.f;
  const RowGradient gradient = gradient_of(arguments, row, [&](int, float term) { token_term = term; });
  const RowTerms& terms = gradient.terms;
  const float reference = entry.reference;
  const auto pulled = [&](float u) { return terms.pull * fast_exp2(fmaf(u - terms.max, terms.rate, -terms.log2_sum)); };
  const float u = read(arguments.token_logits + row);
  const float at_token = fmaf(pulled(u), softcap_slope(u, arguments), token_term);
  Element* slopes = arguments.slopes + position * arguments.slopes_stride;

  // A unit above 1 / RANGE keeps the token's slope from overflowing bfloat16, and the scaled chunk from underflowing.
  constexpr float RANGE = 0x1p90f;
  const float shared_unit = pulled(reference);
  const bool is_in_range = fabsf(shared_unit) * RANGE >= fmaxf(fabsf(token_term), 1.f);
  if (!SMOOTHS && shares_reference(terms.max, reference, terms.rate) && is_in_range) {
    if (thread_index() > 0) return;
    if (token >= 0) store_global<sizeof(Element)>(slopes + token, {{pack(Element{}, at_token / shared_unit, 0.f)}});
    return write(arguments.units + row, shared_unit);
  }

  // The repair rescales every entry, so that the largest is at most FLOAT16_TOP.
  const float unit = gradient.bound / FLOAT16_TOP;
  const float per_unit = unit >= 0x1p-126f ? 1.f / unit : 0.f;
  const TileState* tile_states = tile_states_at(arguments, position);
  for (int first = thread_index() * VECTOR; first < arguments.width; first += THREADS * VECTOR) {
    const Values stored{load_global<16>(slopes + first)};
    const float max = read(reinterpret_cast<const float*>(tile_states + first / LOGITS_N));
    const float factor = shares_reference(max, reference, terms.rate) ? shared_unit : pulled(max) / OWN_GAIN;
    float values[VECTOR];
    UNROLL for (int i = 0; i < VECTOR; ++i) {
      const float spread = SMOOTHS ? terms.spread * read(arguments.class_weights + first + i) : 0.f;
      values[i] = ((first + i == token ? at_token : stored[i] * factor) - spread) * per_unit;
    }
    store_global<16>(slopes + first, Values::of(values).bits);
  }
  if (thread_index() == 0) write(arguments.units + row, unit);
}

// Adds up the splits of the input's gradient, and writes each row to its place, scaled and rounded.
KERNEL(THREADS, 1) softfuse_head_scatter(GRID_CONSTANT const Arguments arguments) {
  const int position = start_warp(), count = counted_positions(arguments), features = arguments.features;
  if (position >= arguments.height) return;
  const int row = entry_at(arguments, position).row, splits = position < count ? input_splits(arguments, count) : 0;
  const float scale = splits ? read(arguments.row_scales ? arguments.row_scales + position : arguments.scale) : 0.f;
  for (int feature = lane_index() * VECTOR; feature < features; feature += WARP_THREADS * VECTOR) {
    float values[VECTOR] = {};
    NO_UNROLL for (int split = 0; split < splits; ++split) {
      const float* sums = arguments.sums + i64(split * count + position) * features + feature;
      const Vector<float, 4> low{load_global<16>(sums)}, high{load_global<16>(sums + 4)};
      UNROLL for (int i = 0; i < 4; ++i) values[i] += low[i], values[4 + i] += high[i];
    }
    UNROLL for (int i = 0; i < VECTOR; ++i) values[i] *= scale;
    store_global<16>(arguments.input_grad + i64(row) * features + feature, Values::of(values).bits);
  }
}
