// Puts a holder and a team together as the row that an operation sees.
#pragma once
#include "holders.cuh"
#include "operations.cuh"
#include "teams.cuh"

// A split row runs its operation once per launch: launch k collects the rounds before k, computes round k
// and skips the rest, and the last launch writes. Any other row has just the last launch, and does it all.
template <int LAUNCH> class Row {
  static constexpr bool WRITES = LAUNCH == ROUNDS, HAS_EDGE = HEAD || TAIL;

  const Arguments& arguments;
  const Place place;
  const RowMemory memory;
  Holder<HOLD> holder;
  EdgeTile edge;
  Choice<(CLUSTER > 1), ClusterTeam, BlockTeam>::Type team;
  int round = 0;  // a constant at each use, once the operation is inlined

 public:
  DEVICE explicit Row(const Arguments& arguments)
      : arguments(arguments),
        place(locate(arguments)),
        memory(arguments, place),
        holder(memory, place.lane),
        edge(HAS_EDGE && !ONLY_COLLECTS ? memory.load_edge(RowInputs{}) : EdgeTile{}) {}

  DEVICE float width() const { return arguments.width; }
  DEVICE float eps() const { return arguments.eps; }

  template <class F> DEVICE auto reduce(F f) {
    using State = decltype(f(edge));
    const int now = round++;
    if constexpr (SPLIT) {
      const SplitTeam blocks(arguments, place);
      if (now < LAUNCH) return blocks.collect<State>(now);
      if (now == LAUNCH) blocks.leave(reduce_own<State>(f), now);
      return State::empty();
    } else {
      return team.join(reduce_own<State>(f), now);
    }
  }

  template <class F> DEVICE void store(F f) {
    if constexpr (WRITES) {
      holder.for_each_tile(memory, [&](const BodyTile& tile, Index start) { memory.store_tile(tile, start, f); });
      if constexpr (HAS_EDGE) memory.store_edge(edge, f);
    }
  }

  DEVICE float load_scalar() const {
    constexpr int I = OUTPUT - 1;
    if (!WRITES || place.row >= arguments.rows) return 0.f;
    return Vector<Element<I>, 1>{load_global<sizeof(Element<I>)>(memory.value<I>(0))}[0];
  }

  DEVICE void store_scalar(float value) const {
    if (WRITES && place.row < arguments.rows && place.part == 0 && place.lane == 0)
      store_global(memory.value<OUTPUT>(0), Vector<Element<OUTPUT>, 1>::of({value}).bits);
  }

 private:
  static constexpr bool ONLY_COLLECTS = SPLIT && WRITES && Operand<OUTPUT>::ACCESS == Access::per_row;

  DEVICE static Place locate(const Arguments& arguments) {
    if constexpr (!SPLIT) return Place(block_index(), CLUSTER);
    // Launches alternate in direction, so that each starts on what the last one left in the L2 cache.
    else return Place(LAUNCH % 2 ? block_count() - 1 - block_index() : block_index(), ONLY_COLLECTS ? 1 : arguments.parts);
  }

  template <class State, class F> DEVICE State reduce_own(F f) {
    State state = State::empty();
    holder.for_each_tile(memory, [&](const BodyTile& tile, Index) {
      state = HOLD == Hold::registers ? f(tile) : state.merge(f(tile));
    });
    if (HAS_EDGE && edge.filled > 0) state = state.merge(f(edge));
    return state;
  }
};

#define DEFINE_KERNEL(name, operation, launch)                 \
  KERNEL(THREADS, RESIDENT) name(const Arguments arguments) { \
    Row<launch> row(arguments);                                \
    operation(row);                                            \
  }
