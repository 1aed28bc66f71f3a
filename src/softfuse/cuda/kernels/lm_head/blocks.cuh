// What the kernels between the products share.
#pragma once
#include "hopper/ring.cuh"
#include "lm_head/logits.cuh"

constexpr int THREADS = 256;
// A kernel that needs all the rows at once has a single block of this size.
constexpr int LONE_THREADS = WARP_THREADS * WARP_THREADS;
using Warp = Lanes<1, WARP_THREADS>;

DEVICE void start_kernel() {
  wait_for_earlier_kernels();
  launch_dependents();
}

DEVICE int warp_index() { return u32(thread_index()) / WARP_THREADS; }

// In a single block, gives lane w of every warp the value of warp w.
DEVICE float from_each_warp(float value) {
  struct Values { float of[WARP_THREADS]; };
  Values& shared = block_shared<Values>();
  if (lane_index() == 0) shared.of[warp_index()] = value;
  sync_block();
  const float found = shared.of[lane_index()];
  sync_block();
  return found;
}
