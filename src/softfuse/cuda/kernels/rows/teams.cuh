// Teams: how the threads that own a row merge their states. `all_reduce` returns the whole row's state in every thread,
// and merges in an order that depends only on the plan. Each round has its own slots in shared memory, so one barrier
// per round is enough.
#pragma once
#include "rows/place.cuh"
#include "base/state.cuh"

using Slot = Bits<STATE_BYTES>;

template <class State> DEVICE Slot to_slot(const State& state) {
  static_assert(sizeof(State) <= sizeof(Slot), "the operation's state_bytes is too small");
  Slot slot{};
  memcpy(&slot, &state, sizeof(State));
  return slot;
}

template <class State> DEVICE State from_slot(Slot slot) {
  State state;
  memcpy(&state, &slot, sizeof(State));
  return state;
}

template <class State> DEVICE bool has_nan(const State& state) {
  bool found = false;
  for (const u32 word : to_slot(state).word) found |= as_float(word) != as_float(word);
  return found;
}

constexpr int SLOTTED_ROUNDS = greater(ROUNDS + TREE_SUMS, 1);
constexpr int WARPS = divide_up(SPAN, 32);  // the warps of a block that share a row

template <class State, class... Rate> DEVICE State merge_warp(State state, Rate... rate) {
  if constexpr (COLUMNS >= lesser(SPAN, 32)) return state;
  else return state.across(Lanes<COLUMNS, lesser(SPAN, 32)>{}, rate...);
}

// Merges the COUNT slots of this thread's column. The lanes of a warp divide the reads among themselves.
template <class State, int COUNT, class... Rate>
DEVICE State merge_slots(const Slot (&slots)[COUNT][COLUMNS], Rate... rate) {
  constexpr int READERS = lesser(next_power_of_two(COUNT), 32 / COLUMNS);
  const int column = thread_index() % u32(COLUMNS), reader = thread_index() / u32(COLUMNS) % READERS;
  const auto read = [&](int i) { return i < COUNT ? from_slot<State>(slots[i][column]) : State::empty(); };
  State state = read(reader);
  UNROLL for (int i = READERS; i < COUNT; i += READERS) state = state.merge(read(i + reader), rate...);
  if constexpr (READERS == 1) return state;
  else return state.across(Lanes<COLUMNS, COLUMNS * READERS>{}, rate...);
}

// A team within one block: part of a warp, or one or more whole warps.
struct BlockTeam {
  struct Slots { Slot of[SLOTTED_ROUNDS][THREADS / SPAN][WARPS][COLUMNS]; };

  template <class State, class... Rate> DEVICE State all_reduce(State state, int round, Rate... rate) const {
    state = merge_warp(state, rate...);
    if constexpr (WARPS == 1) {
      return state;
    } else {
      const u32 thread = thread_index();
      auto& slots = block_shared<Slots>().of[round][thread % THREADS / SPAN];
      if (thread % 32 < COLUMNS) slots[thread % SPAN / 32][thread % 32] = to_slot(state);
      sync_block();
      return merge_slots<State>(slots, rate...);
    }
  }
};

// A team of the blocks of a cluster, which write their states directly into each other's shared memory. No block can
// exit before it has received all the others' states, so no state is ever sent to a block that has exited.
class ClusterTeam {
  // With one row per block, every warp sends its own state, which saves a block barrier. With interleaved rows that
  // would be too many messages, so the block merges its states first.
  static constexpr int SENDERS = COLUMNS == 1 ? WARPS : 1;
  struct Mailbox {
    Slot slots[SLOTTED_ROUNDS][CLUSTER * SENDERS][COLUMNS];
    Barrier full[SLOTTED_ROUNDS];
  };

 public:
  DEVICE ClusterTeam() {
    if (thread_index() == 0) {
      Mailbox& mailbox = block_shared<Mailbox>();
      UNROLL for (int round = 0; round < ROUNDS; ++round) barrier_set_up(mailbox.full[round]);
      publish_to_cluster();
    }
    cluster_arrive();
  }

  template <class State, class... Rate> DEVICE State all_reduce(State state, int round, Rate... rate) const {
    Mailbox& mailbox = block_shared<Mailbox>();
    const u32 thread = thread_index(), rank = block_index() % CLUSTER;
    if constexpr (COLUMNS == 1) state = merge_warp(state, rate...);
    else state = BlockTeam{}.all_reduce(state, round, rate...);
    if (round == 0) cluster_wait();
    if (thread == 0) barrier_expect(mailbox.full[round], sizeof(mailbox.slots[0]));

    constexpr int REPLICAS = COLUMNS == 1 ? 32 : LANES;  // threads that now hold the same state
    Slot& slot = mailbox.slots[round][rank * SENDERS + thread / 32 % SENDERS][thread % COLUMNS];
    UNROLL for (int first = 0; first < CLUSTER; first += REPLICAS) {
      const int to = first + thread / COLUMNS % REPLICAS;
      if (to < CLUSTER) send_to_peer(to, slot, to_slot(state), mailbox.full[round]);
    }
    barrier_wait_for_peers(mailbox.full[round]);
    return merge_slots<State>(mailbox.slots[round], rate...);
  }
};

// A team of blocks that cannot communicate on chip. In one launch each block stores its partial state to scratch, and
// the next launch collects and merges them.
class SplitTeam {
  Slot* partials;
  i64 per_round;
  int parts;
  Place place;
  bool exists;

 public:
  DEVICE SplitTeam(const Arguments& arguments, Place place)
      : partials(reinterpret_cast<Slot*>(arguments.partials) + place.row * arguments.parts),
        per_round(arguments.rows * arguments.parts),
        parts(arguments.parts),
        place(place),
        exists(place.row < arguments.rows) {}

  template <class State, class... Rate> DEVICE void store_partial(State state, int round, Rate... rate) const {
    state = BlockTeam{}.all_reduce(state, round, rate...);
    if (exists && place.lane == 0) write(partials + round * per_round + place.part, to_slot(state));
  }

  template <class State, class... Rate> DEVICE State collect(int round, Rate... rate) const {
    State state = State::empty();
    for (int part = place.lane; exists && part < parts; part += LANES)
      state = state.merge(from_slot<State>(read(partials + round * per_round + part)), rate...);
    return BlockTeam{}.all_reduce(state, round, rate...);
  }

 private:
  // In trailing.cuh, one launch both writes and reads the slots, so the accesses have to be relaxed ones.
  template <int BYTES> DEVICE static Bits<BYTES> read(const Bits<BYTES>* slot) {
    if constexpr (TRAIL > 0 && BYTES == 8) return load_relaxed(slot);
    else return load_global<BYTES>(slot);
  }

  template <int BYTES> DEVICE static void write(Bits<BYTES>* slot, const Bits<BYTES>& bits) {
    if constexpr (TRAIL > 0 && BYTES == 8) store_relaxed(slot, bits);
    else store_global(slot, bits);
  }
};
