// The kernels that begin and end a forward pass: from the tokens to the order of the rows, and from states to results.
#pragma once
#include "base/loss.cuh"
#include "lm_head/blocks.cuh"

// Writes a row's tokens, counted from this rank's first class. Returns the first, and says whether any is not ignored.
DEVICE int localise_tokens(const Arguments& arguments, int row, i64 start, bool& is_counted) {
  int token = IGNORED;
  NO_UNROLL for (int k = arguments.tokens_per_row - 1; k >= 0; --k) {
    const i64 at = i64(row) * arguments.tokens_per_row + k, target = read(arguments.targets + at);
    const bool is_ignored = arguments.ignores && target == arguments.ignore_index;
    token = is_ignored ? IGNORED : target >= start && target < start + arguments.width ? target - start : ELSEWHERE;
    write(arguments.tokens + at, token);
    is_counted |= !is_ignored;
  }
  return token;
}

// Writes `tokens`, `entries` and `counted`, and zeroes `arrivals`. The counted rows fill `entries` in order from its
// front, and the ignored rows from its back. A backward pass begins with this kernel too.
KERNEL(LONE_THREADS, 1) softfuse_head_order(GRID_CONSTANT const Arguments arguments) {
  start_kernel();
  const i64 start = arguments.start ? read(arguments.start) : 0;
  int counted = 0;
  NO_UNROLL for (int first = 0; first < arguments.height; first += LONE_THREADS) {
    const int row = first + thread_index();
    bool is_counted = false;
    Entry entry{row, IGNORED, 0.f, 0.f};
    if (row < arguments.height)
      entry.rate = factor_of(arguments, row) * LOG2_E, entry.token = localise_tokens(arguments, row, start, is_counted);
    const u32 votes = ballot(is_counted);
    const float in_warp = from_each_warp(count_bits(votes));
    const int before = counted + int(Warp::sum(lane_index() < warp_index() ? in_warp : 0.f)) +
                       count_bits(votes & ((1u << lane_index()) - 1));
    if (row < arguments.height)
      write(arguments.entries + (is_counted ? before : arguments.height - 1 - (row - before)), entry);
    counted += int(Warp::sum(in_warp));
  }
  if (thread_index() == 0) write(arguments.counted, counted), write(arguments.arrivals, 0u);
}

// The outputs that reference/lm_head.py calls `results`, for one row. Those of an ignored row are zeros.
struct RowResults {
  const Arguments& arguments;
  int row, tokens;
  bool is_counted;

  DEVICE float state(int field) const {
    return is_counted ? read(arguments.states + i64(row) * arguments.state_fields + field) : 0.f;
  }

  DEVICE float put(float* to, float value) const { return write(to, is_counted ? value : 0.f), value; }
  DEVICE float* record() const { return arguments.records + i64(row) * arguments.record_fields; }

  DEVICE void write_loss() const {
    const SmoothingState<true> whole{{state(0), state(1)}, SMOOTHS ? state(3) : 0.f, SMOOTHS ? state(4) : 0.f};
    const float weight = arguments.token_weights ? read(arguments.token_weights + row) : 1.f;
    const LossToken token{put(arguments.token_logits + row, state(2)), weight, read(arguments.tokens + row) >= 0};
    const auto found = loss_record<SMOOTHS>(whole, token, arguments.width, arguments.smoothing, arguments.z_loss);
    const float fields[] = {found.loss, found.weight, found.max, found.log_sum, found.pull, found.spread};
    UNROLL for (int field = 0; field < 6; ++field) put(record() + field, fields[field]);
    put(arguments.values + row, found.loss), put(arguments.counts + row, weight);
  }

  DEVICE void write_logprobs() const {
    const SoftmaxState whole = SoftmaxState{state(0), state(1)}.nan_unless_finite();
    const float log_sum = logf(whole.sum), entropy = log_sum - state(2 + tokens) / whole.sum;
    const float factor = factor_of(arguments, row);
    NO_UNROLL for (int k = 0; k < tokens; ++k) {
      const i64 at = i64(row) * tokens + k;
      const int token = read(arguments.tokens + at);
      const float u = put(arguments.token_logits + at, state(2 + k));
      const float logprob = token >= 0 ? (u - whole.max) * factor - log_sum : token == IGNORED ? 0.f : INF - INF;
      put(arguments.values + at, logprob), put(record() + k, logprob);
      store_global<1>(arguments.is_top1 + at, {{token >= 0 && u >= whole.max && logprob == logprob}});
    }
    put(arguments.entropies + row, entropy);
    put(record() + tokens, entropy), put(record() + tokens + 1, whole.max), put(record() + tokens + 2, log_sum);
  }
};

// For a head that is not sharded. A thread takes one position at a time.
KERNEL(THREADS, 1) softfuse_head_results(GRID_CONSTANT const Arguments arguments) {
  start_kernel();
  const int count = counted_positions(arguments), stride = block_count() * THREADS;
  int position = block_index() * THREADS + thread_index();
  NO_UNROLL for (; position < arguments.height; position += stride) {
    const int row = entry_at(arguments, position).row;
    const RowResults results{arguments, row, arguments.tokens_per_row, position < count};
    if constexpr (ENTROPY) results.write_logprobs();
    else results.write_loss();
  }
}
