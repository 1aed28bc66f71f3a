// Keeps the clusters of a persistent product at about the same step.
//
// Clusters that share an operand find it in the L2 cache only if they ask for it at about the same time. They drift
// apart, because the clocks of a GPU's GPCs differ by a few percent, and the operand then comes from DRAM several
// times. The product is bound by power, so that traffic lowers its clock.
//
// This is only a hint: no result depends on it. A cluster gives up waiting if another does not come, as when other
// kernels hold some of the SMs.
#pragma once
#include "hopper/ptx.cuh"

// One thread of each cluster holds a Lockstep. A cluster adds 1 to the shared counter `arrivals` as it begins each
// period of steps but the first. The last cluster to finish resets the counter to 0, for the next launch.
class Lockstep {
  static constexpr int PERIOD = 8;      // in steps
  static constexpr int PATIENCE = 256;  // in loads of the counter, each of which takes about a microsecond
  u32 *arrivals, clusters, seen = 0;
  bool has_given_up = false;

  DEVICE void look() { seen = load_relaxed(arrivals).word[0]; }

 public:
  DEVICE Lockstep(u32* arrivals, u32 clusters) : arrivals(arrivals), clusters(clusters) {}

  // A cluster may begin a period once all have begun the one before.
  DEVICE void before_step(u32 n) {
    if (n % PERIOD == PERIOD - 2) look();  // The early look hides the load's latency.
    if (n % PERIOD || n == 0) return;
    NO_UNROLL for (int looks = 1; seen < (n / PERIOD - 1) * clusters && !has_given_up; ++looks)
      look(), has_given_up = looks == PATIENCE;
    add_global(arrivals, 1);
  }

  // Arrives for all remaining periods, given this cluster's steps and a bound on any cluster's. That loosens the
  // lockstep of those that are still at work, which matters only in the last wave.
  DEVICE void finish(u32 steps, u32 most_steps) {
    const u32 periods = most_steps / PERIOD + 1, left = periods - (steps ? (steps - 1) / PERIOD : 0);
    if (add_global(arrivals, left) + left == periods * clusters) store_global<4>(arrivals, {{0}});
  }
};
