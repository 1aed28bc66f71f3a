// How the threads that own a row merge their states. `join` returns the row's state in every thread,
// in an order that the plan alone fixes. Each round has its own slots, so one barrier per round is enough.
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
constexpr int WARPS = divide_up(SPAN, 32);  // of a block, that hold parts of the same row

template <class State, class... Rate> DEVICE State join_warp(State state, Rate... rate) {
  if constexpr (COLUMNS >= lesser(SPAN, 32)) return state;
  else return state.across(Lanes<COLUMNS, lesser(SPAN, 32)>{}, rate...);
}

// Merges this thread's column of COUNT slots. A warp shares out the reading.
template <class State, int COUNT, class... Rate>
DEVICE State join_slots(const Slot (&slots)[COUNT][COLUMNS], Rate... rate) {
  constexpr int READERS = lesser(next_power_of_two(COUNT), 32 / COLUMNS);
  const int column = thread_index() % u32(COLUMNS), reader = thread_index() / u32(COLUMNS) % READERS;
  const auto read = [&](int i) { return i < COUNT ? from_slot<State>(slots[i][column]) : State::empty(); };
  State state = read(reader);
  UNROLL for (int i = READERS; i < COUNT; i += READERS) state = state.merge(read(i + reader), rate...);
  if constexpr (READERS == 1) return state;
  else return state.across(Lanes<COLUMNS, COLUMNS * READERS>{}, rate...);
}

// Part of a warp, or some warps of a block.
struct BlockTeam {
  struct Slots { Slot of[SLOTTED_ROUNDS][THREADS / SPAN][WARPS][COLUMNS]; };

  template <class State, class... Rate> DEVICE State join(State state, int round, Rate... rate) const {
    state = join_warp(state, rate...);
    if constexpr (WARPS == 1) {
      return state;
    } else {
      const u32 thread = thread_index();
      auto& slots = block_shared<Slots>().of[round][thread % THREADS / SPAN];
      if (thread % 32 < COLUMNS) slots[thread % SPAN / 32][thread % 32] = to_slot(state);
      sync_block();
      return join_slots<State>(slots, rate...);
    }
  }
};

// The blocks of a cluster, which write their states straight into each other's shared memory. No block
// can finish before it has heard from all the others, so none is gone when a state arrives.
class ClusterTeam {
  // For a single row every warp sends for itself, which saves a block barrier. Interleaved rows would
  // make too many messages that way, so the block merges first.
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

  template <class State, class... Rate> DEVICE State join(State state, int round, Rate... rate) const {
    Mailbox& mailbox = block_shared<Mailbox>();
    const u32 thread = thread_index(), rank = block_index() % CLUSTER;
    if constexpr (COLUMNS == 1) state = join_warp(state, rate...);
    else state = BlockTeam{}.join(state, round, rate...);
    if (round == 0) cluster_wait();
    if (thread == 0) barrier_expect(mailbox.full[round], sizeof(mailbox.slots[0]));

    constexpr int COURIERS = COLUMNS == 1 ? 32 : LANES;  // threads that now hold the same state
    Slot& slot = mailbox.slots[round][rank * SENDERS + thread / 32 % SENDERS][thread % COLUMNS];
    UNROLL for (int first = 0; first < CLUSTER; first += COURIERS) {
      const int to = first + thread / COLUMNS % COURIERS;
      if (to < CLUSTER) send(to, slot, to_slot(state), mailbox.full[round]);
    }
    barrier_wait_for_peers(mailbox.full[round]);
    return join_slots<State>(mailbox.slots[round], rate...);
  }
};

// Blocks that cannot hear each other. One launch leaves a state per block, and the next merges them.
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

  template <class State, class... Rate> DEVICE void leave(State state, int round, Rate... rate) const {
    state = BlockTeam{}.join(state, round, rate...);
    if (exists && place.lane == 0) write(partials + round * per_round + place.part, to_slot(state));
  }

  template <class State, class... Rate> DEVICE State collect(int round, Rate... rate) const {
    State state = State::empty();
    for (int part = place.lane; exists && part < parts; part += LANES)
      state = state.merge(from_slot<State>(read(partials + round * per_round + part)), rate...);
    return BlockTeam{}.join(state, round, rate...);
  }

 private:
  // In trailing.cuh, one launch does both.
  template <int BYTES> DEVICE static Bits<BYTES> read(const Bits<BYTES>* slot) {
    if constexpr (TRAIL > 0 && BYTES == 8) return load_relaxed(slot);
    else return load_global<BYTES>(slot);
  }

  template <int BYTES> DEVICE static void write(Bits<BYTES>* slot, const Bits<BYTES>& bits) {
    if constexpr (TRAIL > 0 && BYTES == 8) store_relaxed(slot, bits);
    else store_global(slot, bits);
  }
};
