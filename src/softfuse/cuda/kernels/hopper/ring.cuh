// How the warps of a block hand work to each other: rings of buffers from producers to consumers, and turns on the
// tensor cores among the consumers.
#pragma once
#include "hopper/ptx.cuh"

constexpr int WARP_THREADS = 32, WARPGROUP_THREADS = 128, WARPGROUP_WARPS = 4;

DEVICE int lane_index() { return u32(thread_index()) % WARP_THREADS; }

// The mbarriers of STAGES buffers, in shared memory. One thread fills the buffers in order, and several warps read
// each. Both sides count the uses from 0: use n is of buffer `stage(n)`.
template <int STAGES> class Ring {
  struct { Barrier full, empty; } barriers[STAGES];

  DEVICE u32 empty(u32 n) const { return full(n) + sizeof(Barrier); }
  DEVICE static u32 parity(u32 n) { return n / STAGES % 2; }

 public:
  DEVICE static u32 stage(u32 n) { return n % STAGES; }
  DEVICE u32 full(u32 n) const { return shared_address(barriers) + stage(n) * sizeof(barriers[0]); }

  // One thread calls this, and then `fence_async_proxy`, before a block barrier.
  DEVICE void init(int readers, int writers = 1) {
    UNROLL for (int n = 0; n < STAGES; ++n) mbarrier_init(full(n), writers), mbarrier_init(empty(n), readers);
  }

  // The producer waits until the buffer has been released. Then it either starts TMA loads of the bytes that it says to
  // `expect`, which complete on `full(n)`, or writes the buffer itself and publishes it.
  DEVICE void wait_until_empty(u32 n) const { mbarrier_wait(empty(n), parity(n) ^ 1); }
  DEVICE void expect(u32 n, u32 bytes) { mbarrier_arrive_expecting(full(n), bytes); }
  DEVICE void publish(u32 n) { mbarrier_arrive_if(true, full(n)); }

  // Lane 0 releases for its warp, so a `wgmma_wait` or a `sync_warp` must follow the warp's last read.
  DEVICE void wait_until_full(u32 n) const { mbarrier_wait(full(n), parity(n)); }
  DEVICE void release(u32 n, bool condition = true) { mbarrier_arrive_if(condition & (lane_index() == 0), empty(n)); }

  // For a buffer that threads refill, and whose ring counts every reading lane. Racecheck accepts no less for that.
  DEVICE void release_lane(u32 n) { mbarrier_arrive_if(true, empty(n)); }

  // For a buffer that both blocks of a cluster load into. Each block's ring then counts the reading warps of both.
  DEVICE void release_in_pair(u32 n, bool condition) {
    mbarrier_arrive_if(condition & (lane_index() < 2), empty(n), lane_index());
  }
};

// Ping-pong scheduling: WARPGROUPS warpgroups issue their products in rotation, so that the arithmetic of one overlaps
// the products of the others. All must take the same number of turns. It uses the named barriers from 1 to WARPGROUPS.
template <int WARPGROUPS> class Turns {
  static constexpr int PAIR = 2 * WARPGROUP_THREADS;
  int warpgroup;

 public:
  DEVICE explicit Turns(int warpgroup) : warpgroup(warpgroup) {
    if (warpgroup == WARPGROUPS - 1) end();
  }

  DEVICE void begin() const { named_sync(1 + warpgroup, PAIR); }
  DEVICE void end() const { named_arrive(1 + (warpgroup + 1) % WARPGROUPS, PAIR); }
};
