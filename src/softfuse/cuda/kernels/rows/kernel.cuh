// `Row` combines a holder and a team into the interface that an operation sees. operations.cuh describes that
// interface.
#pragma once
#include "rows/holders.cuh"
#include "rows/logits.cuh"
#include "rows/teams.cuh"

// A split row runs its whole operation once per launch. Launch k collects the results of the rounds before k, computes
// round k and skips the later rounds; the last launch (LAUNCH == ROUNDS) writes the output. A row that is not split has
// only that last launch, which also computes every round.
//
// A SPECULATIVE row may collect its partial states before all have been written. It then sets `gave_up` and writes
// nothing. See trailing.cuh.
template <int LAUNCH, bool SPECULATIVE = false> class Row {
  static constexpr bool WRITES = LAUNCH == ROUNDS, HAS_EDGE = HEAD || TAIL;

  const Arguments& arguments;
  const Place place;
  const RowMemory memory;
  Holder<HOLD> holder;
  EdgeTile edge;
  Choice<(CLUSTER > 1 && ROUNDS > 0), ClusterTeam, BlockTeam>::Type team;
  int round = 0;  // a compile-time constant at each use, once the operation is inlined

 public:
  bool gave_up = false;

  DEVICE explicit Row(const Arguments& arguments) : Row(arguments, locate(arguments)) {}

  DEVICE Row(const Arguments& arguments, Place place)
      : arguments(arguments),
        place(place),
        memory(arguments, place, SPECULATIVE),
        holder(memory, place.lane),
        edge(HAS_EDGE && !ONLY_COLLECTS ? memory.load_edge(RowInputs{}) : EdgeTile{}) {
    read_ahead(arguments, place, i64(memory.share()) * CHUNK, ReadAhead{});
    if constexpr (!WRITES || SPECULATIVE) launch_dependents();
  }

  DEVICE float width() const { return arguments.width; }
  DEVICE const Numbers& numbers() const { return arguments.numbers; }

  template <class F, class... Rate> DEVICE auto reduce(F f, Rate... rate) {
    using State = decltype(f(edge));
    const int now = round++;
    if constexpr (SPLIT) {
      const SplitTeam blocks(arguments, place);
      if (now < LAUNCH) {
        const State state = blocks.collect<State>(now, rate...);
        gave_up = SPECULATIVE && has_nan(state);
        return state;
      }
      if (now == LAUNCH) blocks.store_partial(reduce_own<State>(f, rate...), now, rate...);
      return State::empty();
    } else {
      return team.all_reduce(reduce_own<State>(f, rate...), now, rate...);
    }
  }

  template <class F> DEVICE void store(F f) {
    store_marked(-1, [&](bool, auto... x) { return f(x...); });
  }

  template <class F> DEVICE void store_marked(i64 position, F f) {
    if constexpr (WRITES) {
      if (gave_up) return;
      holder.for_each_tile(memory, [&](const BodyTile& tile, Index start) { memory.store_tile(tile, start, position, f); });
      if constexpr (HAS_EDGE) memory.store_edge(edge, position, f);
    }
  }

  DEVICE void fill_masked(float value) const {
    if constexpr (WRITES && (CAUSAL || LENGTHS >= 0 || IGNORES || ROW_MASK >= 0)) {
      const Index team = Index(SPLIT ? arguments.parts : CLUSTER) * LANES;
      if (!gave_up) memory.fill_masked(value, Index(place.part) * LANES + place.lane, team);
    }
  }

  template <int I> DEVICE float scalar(int field = 0) const { return memory.load_float<I>(field); }
  template <int I> DEVICE i64 integer() const { return memory.load_integer<I>(); }
  DEVICE float upstream(int field = 0) const { return WRITES ? scalar<greater(GRAD, 0)>(field) : 0.f; }
  DEVICE bool is_ignored(i64 token) const { return IGNORES && token == arguments.drops.ignore_index; }
  DEVICE bool keeps(i64 position) const { return memory.keeps(position); }

  // Loads the first input at `position`, but only in the thread that stores the record. Other threads get 0.
  DEVICE float value_at(i64 position) const {
    return is_leader() && keeps(position) ? memory.load_float<0>(position) : 0.f;
  }

  template <int I = OUTPUT, int N> DEVICE void store_record(const float (&fields)[N]) const {
    if (!is_leader()) return;
    UNROLL for (int i = 0; i < N; ++i) store_global(memory.value<I>(i), Vector<Element<I>, 1>::of({fields[i]}).bits);
  }

  // Returns a row in registers that has f(one value of each input) as an extra first input. Unused inputs take no
  // registers.
  template <class F> DEVICE auto computed(F f) {
    return computed_from(own_tile().template computed<CHUNKS>(0, f), edge.computed<EDGE_PER_LANE>(0, f));
  }

  // Returns a row in registers whose only input is f(one value of each input).
  template <class F> DEVICE auto mapped(F f) { return computed_from(own_tile().mapped(f), edge.mapped(f)); }

 private:
  template <class Body, class Edge> struct Computed {
    Row& row;
    Body body;
    Edge edge;

    template <class F> DEVICE auto reduce(F f, float rate) {
      const auto state = f(body);
      return row.team.all_reduce(HAS_EDGE && edge.filled > 0 ? state.merge(f(edge), rate) : state, row.round++, rate);
    }

    // A tree sum whose leaf n is chunk n plus value n of the edge. The tree is summed by halves, first within each
    // thread and then across lanes. So the result has the same bits however many lanes of a warp share the row.
    DEVICE float sum() {
      float leaves[greater(CHUNKS, EDGE_PER_LANE)] = {};
      UNROLL for (int j = 0; j < CHUNKS; ++j) leaves[j] = body.sum_of(j);
      if constexpr (HAS_EDGE) UNROLL for (int j = 0; j < EDGE_PER_LANE; ++j) leaves[j] += edge.sum_of(j);
      return row.team.all_reduce(Sums<1>{sum_by_halves(leaves)}, row.round++).sum[0];
    }

    template <class F> DEVICE auto mapped(F f) { return row.computed_from(body.mapped(f), edge.mapped(f)); }

    template <class F> DEVICE void store(F f) {
      const auto unmarked = [&](bool, auto... x) { return f(x...); };
      row.memory.store_tile(body, row.memory.begin, -1, unmarked);
      if constexpr (HAS_EDGE) row.memory.store_edge(edge, -1, unmarked);
    }

    DEVICE void fill_masked(float value) const { row.fill_masked(value); }
  };

  DEVICE BodyTile own_tile() {
    BodyTile own;
    holder.for_each_tile(memory, [&](const BodyTile& tile, Index) { own = tile; });
    return own;
  }

  template <class Body, class Edge> DEVICE Computed<Body, Edge> computed_from(const Body& body, const Edge& edge) {
    return {*this, body, edge};
  }

  static constexpr bool ONLY_COLLECTS = SPLIT && WRITES && Operand<OUTPUT>::ACCESS == Access::per_row;

  DEVICE bool is_leader() const { return WRITES && place.row < arguments.rows && place.part == 0 && place.lane == 0; }

  DEVICE static Place locate(const Arguments& arguments) {
    if constexpr (!SPLIT) return Place(block_index(), CLUSTER);
    // Successive launches visit the blocks in opposite orders, so that each starts on the data that the previous launch
    // left in the L2 cache.
    else return Place(LAUNCH % 2 ? block_count() - 1 - block_index() : block_index(), ONLY_COLLECTS ? 1 : arguments.parts);
  }

  template <class State, class F, class... Rate> DEVICE State reduce_own(F f, Rate... rate) {
    State state = State::empty();
    holder.for_each_tile(memory, [&](const BodyTile& tile, Index) {
      state = HOLD == Hold::registers ? f(tile) : state.merge(f(tile), rate...);
    });
    if (HAS_EDGE && edge.filled > 0) state = state.merge(f(edge), rate...);
    return state;
  }
};

#define DEFINE_KERNEL(name, launch, ...)                      \
  KERNEL(THREADS, RESIDENT) name(const Arguments arguments) { \
    Row<launch> row(arguments);                               \
    __VA_ARGS__;                                              \
    drain_stage<OUTPUT>(arguments);                           \
  }
