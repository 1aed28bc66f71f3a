// From the state of a whole row of logits to its cross-entropy.
#pragma once
#include "base/state.cuh"

// reference/logits.py names these fields.
struct LossRecord { float loss, weight, max, log_sum, pull, spread; };

struct LossToken {
  float u, weight;
  bool is_valid;
};

// The loss is -sum(target * log p) over the classes. Each class's target is `spread` times its weight, and the token's
// class gets `aim` = (1 - smoothing) * weight in addition. `pull` is the derivative of the loss, including the z-loss,
// with respect to the logsumexp.
template <bool SMOOTHS, class State>
DEVICE LossRecord loss_record(const State& state, LossToken token, float classes, float smoothing, float z_loss) {
  const float max = state.softmax.max, log_sum = logf(state.softmax.nan_unless_finite().sum), logsumexp = max + log_sum;
  const float aim = (1.f - smoothing) * token.weight, spread = SMOOTHS ? smoothing / classes : 0.f;
  const float u = token.is_valid ? token.u : INF - INF;
  float loss = aim * (log_sum - (u - max)), pull = token.is_valid ? aim : INF - INF;
  if constexpr (SMOOTHS) loss += spread * fmaf(state.mass, log_sum, state.gap), pull += spread * state.mass;
  if (z_loss != 0.f) loss += z_loss * logsumexp * logsumexp, pull += 2.f * z_loss * logsumexp;
  return {loss, token.weight, max, log_sum, pull, spread};
}
