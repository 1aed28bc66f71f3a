// Where a block keeps the logits that sampling passes over. Both classes have these members:
//
//   for_each_tile             calls f(tile, index of its first chunk) over this thread's part, in chunks of N values
//   edge                      the values that those tiles leave out, if HAS_EDGE
//   in_body, in_tail, chunk   random access, after the first pass and a block barrier. `in_tail` also reads the body,
//                             but may be slower. `chunk` needs Hold::shared, and gives CHUNK values.
#pragma once
#include "rows/holders.cuh"
#include "sampling/adjustments.cuh"

// The positions that one block or one thread owns when the row is taken in token order.
struct Run { Index start, stop; };

// The logits as they are stored.
class StoredValues {
  Holder<HOLD> holder;

 public:
  static constexpr int N = CHUNK;
  static constexpr bool HAS_EDGE = TAIL;
  const EdgeTile edge;

  DEVICE StoredValues(const Arguments&, Place place, const RowMemory& memory, Run)
      : holder(memory, place.lane), edge(TAIL ? memory.load_edge(RowInputs{}) : EdgeTile{}) {}

  template <class F> DEVICE void for_each_tile(const RowMemory& memory, F f) { holder.for_each_tile(memory, f); }
  DEVICE float in_tail(const RowMemory& memory, Index position) const { return memory.load_float<0>(position); }

  template <Hold HOW = HOLD> DEVICE auto chunk(const RowMemory& memory, int number) const {
    return Holder<HOW>::chunk(memory, number);
  }

  template <Hold HOW = HOLD> DEVICE float in_body(const RowMemory& memory, Index position) const {
    if constexpr (HOW == Hold::shared) return Holder<HOW>::value(memory, position);
    else return memory.load_float<0>(position);
  }
};

// The logits after their adjustments, as float32, padded with -inf to whole vectors. They lie in shared memory, or in
// scratch if the row is streamed. So the inputs are read once, however many passes follow.
class AdjustedValues {
  static constexpr int TILE_VECTORS = 4;
  const int lane, start, stop;
  float* const held;

 public:
  static constexpr int N = 4;
  static constexpr bool HAS_EDGE = false;
  const EdgeTile edge{};

  DEVICE AdjustedValues(const Arguments& arguments, Place place, const RowMemory&, Run own)
      : lane(place.lane),
        start(own.start),
        stop(own.stop),
        held(HOLD == Hold::shared
                 ? reinterpret_cast<float*>(dynamic_shared())
                 : reinterpret_cast<float*>(arguments.partials) + place.row * (arguments.width + N - 1 & -N) + start) {}

  // The first pass, which calls f(an array of values) as it computes them. A block barrier must follow it.
  template <class F> DEVICE void fill(const RowMemory& memory, Adjustments& adjustments, F f) {
    const int vectors_stop = adjustments.have_vectors(memory) ? stop & -N : start;
    fill_range<N, 2>(memory, adjustments, start, vectors_stop, f);
    fill_range<1, 4>(memory, adjustments, vectors_stop, stop, f);
    if (lane < (-stop & (N - 1))) write<1>(stop + lane, {-INF});
  }

  template <class F> DEVICE void for_each_tile(const RowMemory&, F f) const {
    const int end = divide_up<u32>(stop, N);
    for (int first = u32(start) / N; first < end; first += TILE_VECTORS * LANES) {
      Tile<TILE_VECTORS, N, Indices<COMPUTED>> tile;
      tile.filled = count_below(end, first + lane, TILE_VECTORS);
      UNROLL for (int j = 0; j < TILE_VECTORS; ++j) {
        tile.template chunks<COMPUTED>()[j] =
            tile.has(j) ? read<N>((first + lane + j * LANES) * N) : Vector<float, N>{};
      }
      f(tile, first);
    }
  }

  DEVICE auto chunk(const RowMemory&, int number) const { return read<CHUNK>(number * CHUNK); }
  DEVICE float in_body(const RowMemory&, int position) const { return read<1>(position)[0]; }
  DEVICE float in_tail(const RowMemory&, int position) const { return read<1>(position)[0]; }

 private:
  template <int COUNT, int DEPTH, class F>
  DEVICE void fill_range(const RowMemory& memory, Adjustments& adjustments, int from, int to, F f) {
    constexpr int SPAN = COUNT * LANES;
    NO_UNROLL for (int first = from + lane * COUNT; first < to; first += DEPTH * SPAN) {
      Groups<COUNT, DEPTH> groups;  // A group past the end loads the first one again, which saves a branch.
      UNROLL for (int j = 0; j < DEPTH; ++j) groups.start[j] = first + j * SPAN < to ? first + j * SPAN : first;
      float all[COUNT * DEPTH];
      adjustments.load(memory, groups, all);
      UNROLL for (int j = 0; j < DEPTH; ++j) {
        float x[COUNT];
        UNROLL for (int i = 0; i < COUNT; ++i) x[i] = all[j * COUNT + i];
        if (j == 0 || first + j * SPAN < to) write(first + j * SPAN, x), f(x);
      }
    }
  }

  template <int COUNT> DEVICE Vector<float, COUNT>* at(int position) const {
    return reinterpret_cast<Vector<float, COUNT>*>(held) + u32(position - start) / COUNT;
  }

  template <int COUNT> DEVICE Vector<float, COUNT> read(int position) const {
    if constexpr (HOLD == Hold::shared || COUNT > N) return *at<COUNT>(position);
    else return {load_global<4 * COUNT>(at<COUNT>(position))};
  }

  template <int COUNT> DEVICE void write(int position, const float (&x)[COUNT]) {
    if constexpr (HOLD == Hold::shared) *at<COUNT>(position) = Vector<float, COUNT>::of(x);
    else store_global(at<COUNT>(position), Vector<float, COUNT>::of(x).bits);
  }
};
