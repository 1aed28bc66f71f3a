// `Exchange`: repeated all-gathers of a few values among the blocks of a row. A team (rows/teams.cuh) has a number of
// rounds that the plan fixes; here the number of rounds depends on the data.
#pragma once
#include "base/ptx.cuh"
#include "rows/place.cuh"

// Each block posts up to BYTES in a round. Rounds alternate between two sets of slots, so a block must finish reading
// round n before it finishes posting round n + 1, unless n + 1 is the last round.
template <int BYTES, int MAX_ROUNDS> class Exchange {
  struct Mailbox {
    Bits<16> slots[2][CLUSTER * BYTES / 16];
    Barrier full[MAX_ROUNDS];
  };
  int round = 0;

  template <class T> DEVICE Bits<sizeof(T)>* slots() const {
    return reinterpret_cast<Bits<sizeof(T)>*>(block_shared<Mailbox>().slots[round % 2]);
  }

 public:
  DEVICE Exchange() {
    if constexpr (CLUSTER > 1) {
      if (thread_index() < MAX_ROUNDS) barrier_set_up(block_shared<Mailbox>().full[thread_index()]), publish_to_cluster();
      cluster_arrive();
    }
  }

  // Waits until every block has set up its mbarriers. Call this before the first post.
  DEVICE void open() const {
    if constexpr (CLUSTER > 1) cluster_wait();
  }

  // Writes `value` to a slot of one block of the cluster.
  template <class T> DEVICE void post_to(int block, int slot, const T& value) const {
    Bits<sizeof(T)> bits;
    memcpy(&bits, &value, sizeof(T));
    if constexpr (CLUSTER > 1) send_to_peer(block, slots<T>()[slot], bits, block_shared<Mailbox>().full[round]);
    else slots<T>()[slot] = bits;
  }

  // Broadcasts this block's value `index`, of the COUNT that it posts in this round, to every block. REPLICAS
  // neighbouring threads hold the same value, and each sends it to a different block.
  template <int COUNT, int REPLICAS, class T> DEVICE void post(int index, const T& value) const {
    static_assert(COUNT * sizeof(T) <= BYTES && REPLICAS >= CLUSTER);
    const int to = thread_index() % u32(REPLICAS);
    if (to < CLUSTER) post_to(to, block_index() % CLUSTER * COUNT + index, value);
  }

  // Waits for a round in which every block sent COUNT values to this one. Returns a function from slot index to value.
  template <int COUNT, class T> DEVICE auto collect() { return receive<T>(CLUSTER * COUNT); }

  // The same for a round in which the blocks together sent `count` values to this one.
  template <class T> DEVICE auto receive(int count) {
    if constexpr (CLUSTER > 1) {
      Barrier& full = block_shared<Mailbox>().full[round];
      if (thread_index() == 0) barrier_expect(full, count * sizeof(T));
      barrier_wait_for_peers(full);
    } else {
      sync_block();
    }
    const auto* posted = slots<T>();
    ++round;
    return [posted](int i) {
      const auto bits = posted[i];
      T value;
      memcpy(&value, &bits, sizeof(T));
      return value;
    };
  }
};

// Warp-level helpers for integer sums, which, unlike float sums, do not depend on the order of addition.

DEVICE int warp_lane() { return thread_index() % 32u; }
DEVICE u64 shuffle_xor_wide(u64 value, int mask) { return u64(shuffle_xor(value >> 32, mask)) << 32 | shuffle_xor(value, mask); }
DEVICE u64 from_lane(u64 value, int lane) { return shuffle_xor_wide(value, warp_lane() ^ lane); }
DEVICE int last_lane_where(bool condition) { return warp_max(condition ? warp_lane() : -1); }

// The warp sums three pieces of each value, none of which can overflow a word.
DEVICE u64 warp_sum_wide(u64 value) {
  const auto piece = [&](int shift) { return u64(warp_sum(value >> shift & 0x3fffff)) << shift; };
  return piece(0) + piece(22) + piece(44);
}

// A scan over each group of GROUP lanes: `before` is the exclusive prefix sum, and `total` is the group's sum.
template <int GROUP = 32> struct Prefix {
  u64 before = 0, total;

  DEVICE explicit Prefix(u64 own) : total(own) {
    UNROLL for (int bit = 1; bit < GROUP; bit *= 2) {
      const u64 other = shuffle_xor_wide(total, bit);
      before += warp_lane() & bit ? other : 0, total += other;
    }
  }
};
