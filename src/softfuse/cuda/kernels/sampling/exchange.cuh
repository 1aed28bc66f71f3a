// Round after round, every block of a row hears a few values from every block. A team merges states in rounds that the
// plan counts; here the data decides how many there are.
#pragma once
#include "rows/place.cuh"

// A block posts up to BYTES in a round. Rounds take turns at two sets of slots, so a block must have read all of one
// round before it has posted all of the next, unless that is the last.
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

  // Comes before the first post.
  DEVICE void open() const {
    if constexpr (CLUSTER > 1) cluster_wait();
  }

  // Puts a value in one block's slot.
  template <class T> DEVICE void post_to(int block, int slot, const T& value) const {
    Bits<sizeof(T)> bits;
    memcpy(&bits, &value, sizeof(T));
    if constexpr (CLUSTER > 1) send(block, slots<T>()[slot], bits, block_shared<Mailbox>().full[round]);
    else slots<T>()[slot] = bits;
  }

  // Gives every block this one's value number `index` of COUNT. COURIERS neighbouring threads hold it, and share the work.
  template <int COUNT, int COURIERS, class T> DEVICE void post(int index, const T& value) const {
    static_assert(COUNT * sizeof(T) <= BYTES && COURIERS >= CLUSTER);
    const int to = thread_index() % u32(COURIERS);
    if (to < CLUSTER) post_to(to, block_index() % CLUSTER * COUNT + index, value);
  }

  // Ends a round in which each block sent COUNT values here, and gives a function from a slot to its value.
  template <int COUNT, class T> DEVICE auto collect() {
    if constexpr (CLUSTER > 1) {
      Barrier& full = block_shared<Mailbox>().full[round];
      if (thread_index() == 0) barrier_expect(full, CLUSTER * COUNT * sizeof(T));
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

// Sums of integers over a warp. Unlike those of floats, they are the same in any order.

DEVICE int warp_lane() { return thread_index() % 32u; }
DEVICE u64 shuffle_xor_wide(u64 value, int mask) { return u64(shuffle_xor(value >> 32, mask)) << 32 | shuffle_xor(value, mask); }
DEVICE u64 from_lane(u64 value, int lane) { return shuffle_xor_wide(value, warp_lane() ^ lane); }
DEVICE int last_lane_where(bool condition) { return warp_max(condition ? warp_lane() : -1); }

// Over each group of GROUP lanes: the sum of the lanes before this one, and that of all.
template <int GROUP = 32> struct Prefix {
  u64 before = 0, total;

  DEVICE explicit Prefix(u64 own) : total(own) {
    UNROLL for (int bit = 1; bit < GROUP; bit *= 2) {
      const u64 other = shuffle_xor_wide(total, bit);
      before += warp_lane() & bit ? other : 0, total += other;
    }
  }
};
