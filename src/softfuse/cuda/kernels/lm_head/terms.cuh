// From a row's record and upstream gradients to the few numbers that its logits' gradient is made of.
#pragma once
#include "lm_head/blocks.cuh"

// In float16, a gradient is scaled so that it may just reach this size, and keeps the type's whole range below.
constexpr float FLOAT16_TOP = 0x1p14f;

struct RowGradient {
  RowTerms terms;
  // A bound on the gradients of the row's products. At the best logit it lets the terms cancel, as they do in a row
  // that is sure of its token. Such a row would otherwise set a scale at which the other rows underflow.
  float bound;
};

// Without `grads`, the upstream gradient is 1.
DEVICE float upstream(const Arguments& arguments, int row, int k) {
  const i64* strides = arguments.grad_strides;
  return arguments.grads ? read(arguments.grads + row * strides[0] + k * strides[1]) : 1.f;
}

// For a counted row. Calls visit(k, term) with what each token adds to the gradient of its own product.
template <class Visit> DEVICE RowGradient gradient_of(const Arguments& arguments, int row, Visit visit) {
  // ROUNDING bounds a probability's absolute error. For any `share` of at least ROUNDING, and any probability p up to
  // that share, p * |log2(p)| is below MAX_POWER * share.
  constexpr float ROUNDING = 0x1p-20f, MAX_POWER = 32.f;
  const int tokens = arguments.tokens_per_row;
  const auto record = [&](int field) { return read(arguments.records + i64(row) * arguments.record_fields + field); };
  const float factor = factor_of(arguments, row), slope = factor * arguments.logit_scale;
  const float second = record(tokens);  // The token's class weight, or the entropy.
  RowTerms terms{record(tokens + 1), record(tokens + 2) * LOG2_E, factor * LOG2_E, 0.f, 0.f, 0.f, {0.f, 0.f}};
  const float best = fast_exp2(-terms.log2_sum);
  float at_best = 0.f, elsewhere = 0.f;
  NO_UNROLL for (int k = 0; k < tokens; ++k) {
    const i64 at = i64(row) * tokens + k;
    if (read(arguments.tokens + at) == IGNORED) continue;
    const float u = read(arguments.token_logits + at);
    float term = upstream(arguments, row, k) * slope;
    if (arguments.is_loss) {
      terms.pull = record(4) * term, terms.spread = record(5) * term;
      term *= second * (arguments.smoothing - 1.f);
    } else {
      const float logprob = record(k);
      terms.pull -= logprob == logprob ? term : logprob;
    }
    term *= softcap_slope(u, arguments);
    visit(k, term);
    if (u == terms.max && best > .5f) at_best += term;
    else elsewhere += fabsf(term);
  }
  if (arguments.entropy_grads) {
    const float pull = read(arguments.entropy_grads + row * arguments.grad_strides[2]) * slope;
    terms.pull -= pull * second, terms.pull_per_power = pull / -LOG2_E;
  }
  at_best = fmaf(terms.pull * best, softcap_slope(terms.max, arguments), at_best);
  const float share = SMOOTHS ? 1.f : 1.f - best + ROUNDING;
  return {terms, fabsf(at_best) + (fabsf(terms.pull) + fabsf(terms.pull_per_power) * MAX_POWER) * share + elsewhere};
}

// In a single block, the greatest finite size(position) of the counted positions, raised if too small to divide by.
template <class Size> DEVICE float largest(const Arguments& arguments, Size size) {
  float found = 0x1p-102f;
  const int count = counted_positions(arguments);
  NO_UNROLL for (int position = thread_index(); position < count; position += LONE_THREADS) {
    const float each = fabsf(size(position));
    found = each < INF ? fmaxf(found, each) : found;
  }
  return Warp::max(from_each_warp(Warp::max(found)));
}

// Begins a backward pass that computes the logits again. It will store their gradient in units of `scale`.
KERNEL(LONE_THREADS, 1) softfuse_head_terms(GRID_CONSTANT const Arguments arguments) {
  start_kernel();
  const float bound = largest(arguments, [&](int position) {
    float* token_terms = arguments.token_terms + i64(position) * arguments.tokens_per_row;
    const int row = entry_at(arguments, position).row;
    const RowGradient found = gradient_of(arguments, row, [&](int k, float term) { write(token_terms + k, term); });
    write(arguments.terms + position, found.terms);
    return found.bound;
  });
  if (thread_index() == 0) write(arguments.scale, arguments.rescales ? bound / FLOAT16_TOP : 1.f);
}

// Begins a backward pass that has slopes. A product's gradient is its slope times the position's `row_scales`.
KERNEL(LONE_THREADS, 1) softfuse_head_scales(GRID_CONSTANT const Arguments arguments) {
  start_kernel();
  const float scale = largest(arguments, [&](int position) {
    const int row = entry_at(arguments, position).row;
    const float own = upstream(arguments, row, 0) * read(arguments.units + row);
    return write(arguments.row_scales + position, own), own;
  });
  if (thread_index() == 0) write(arguments.scale, scale);
}
