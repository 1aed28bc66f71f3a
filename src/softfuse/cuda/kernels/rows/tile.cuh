// The chunks of a row that one thread holds in registers.
#pragma once
#include "base/vector.cuh"

// The index of a float32 input that is computed from the other inputs instead of being loaded.
constexpr int COMPUTED = -1;
template <int I> struct Input { using Type = typename Operand<I>::Type; };
template <> struct Input<COMPUTED> { using Type = float; };

template <int FIRST, int... REST> DEVICE constexpr int first_of(Indices<FIRST, REST...>) { return FIRST; }

template <int I, int COUNT, int N> struct Chunks { Vector<typename Input<I>::Type, N> chunk[COUNT]; };

// Up to COUNT chunks of N values from each row input. Only the first `filled` chunks exist, so there is no padding
// value that could be mistaken for data.
template <int COUNT, int N, class = RowInputs> struct Tile;

template <int COUNT, int N, int... I> struct Tile<COUNT, N, Indices<I...>> : Chunks<I, COUNT, N>... {
  static constexpr int CHUNK_COUNT = COUNT, FIRST = first_of(Indices<I...>{});
  int filled;
  int sure = 0;  // this many leading chunks need no bounds check; a compile-time constant after inlining

  DEVICE bool has(int j) const { return j < sure || j < filled; }

  template <int INPUT> DEVICE auto& chunks() { return Chunks<INPUT, COUNT, N>::chunk; }
  template <int INPUT> DEVICE const auto& chunks() const { return Chunks<INPUT, COUNT, N>::chunk; }

  // The largest value of the first input, ignoring NaN.
  template <class T = typename Input<FIRST>::Type> DEVICE float max() const {
    if constexpr (sizeof(T) == 2 && N > 1) {
      u32 top = pack(T{}, -INF, -INF);
      UNROLL for (int j = 0; j < COUNT; ++j) {
        if (has(j)) UNROLL for (int w = 0; w < N / 2; ++w) top = pair_max(T{}, top, chunks<FIRST>()[j].bits.word[w]);
      }
      return fmaxf(unpack(T{}, top, 0), unpack(T{}, top, 1));
    } else {
      float top = -INF;
      UNROLL for (int j = 0; j < COUNT; ++j) {
        if (has(j)) UNROLL for (int i = 0; i < N; ++i) top = fmaxf(top, chunks<FIRST>()[j][i]);
      }
      return top;
    }
  }

  // Calls add(total, one value of each input) at every position.
  template <class Total, class Add> DEVICE Total fold(Total total, Add add) const {
    UNROLL for (int j = 0; j < COUNT; ++j) {
      if (has(j)) UNROLL for (int i = 0; i < N; ++i) add(total, chunks<I>()[j][i]...);
    }
    return total;
  }

  // Returns f(one value of each input) for every position of chunk j.
  template <class T, class F> DEVICE Vector<T, N> map(int j, F f) const {
    return map_marked<T>(j, -1, [&](bool, auto... x) { return f(x...); });
  }

  // Like `map`, but calls f(is_marked, one value of each input), where is_marked is true at position `mark` of the
  // chunk.
  template <class T, class F> DEVICE Vector<T, N> map_marked(int j, int mark, F f) const {
    float values[N];
    UNROLL for (int i = 0; i < N; ++i) values[i] = f(i == mark, chunks<I>()[j][i]...);
    return Vector<T, N>::of(values);
  }

  // Returns a tile of SOME chunks, starting at chunk `first`, with f(one value of each input) as an extra first input.
  template <int SOME, class F> DEVICE auto computed(int first, F f) const {
    Tile<SOME, N, Indices<COMPUTED, I...>> tile;
    tile.filled = filled - first, tile.sure = sure - first;
    UNROLL for (int j = 0; j < SOME; ++j) {
      tile.template chunks<COMPUTED>()[j] = map<float>(first + j, f);
      ((tile.template chunks<I>()[j] = chunks<I>()[first + j]), ...);
    }
    return tile;
  }

  // Returns a tile of the same size whose only input is f(one value of each input).
  template <class F> DEVICE auto mapped(F f) const {
    Tile<COUNT, N, Indices<COMPUTED>> tile;
    tile.filled = filled, tile.sure = sure;
    UNROLL for (int j = 0; j < COUNT; ++j) tile.template chunks<COMPUTED>()[j] = map<float>(j, f);
    return tile;
  }

  // Returns a tile of the same size that has only input INPUT.
  template <int INPUT> DEVICE auto only() const {
    Tile<COUNT, N, Indices<INPUT>> tile;
    tile.filled = filled, tile.sure = sure;
    UNROLL for (int j = 0; j < COUNT; ++j) tile.template chunks<INPUT>()[j] = chunks<INPUT>()[j];
    return tile;
  }

  // The sum of chunk j of the first input, or 0 if that chunk does not exist.
  DEVICE float sum_of(int j) const {
    float values[N];
    UNROLL for (int i = 0; i < N; ++i) values[i] = chunks<FIRST>()[j][i];
    return has(j) ? sum_by_halves(values) : 0.f;
  }

  // Call this between passes. Otherwise the compiler keeps the unpacked values, and a predicate for each chunk, in
  // registers from one pass to the next.
  DEVICE void keep_packed() {
    (keep_packed(chunks<I>()), ...);
    if constexpr (COUNT > 4 && N > 1) make_opaque(filled);
  }

 private:
  template <class T> DEVICE static void keep_packed(Vector<T, N> (&chunk)[COUNT]) {
    if constexpr (sizeof(T) < 4 && N > 1) {
      UNROLL for (int j = 0; j < COUNT; ++j) {
        UNROLL for (int w = 0; w < Vector<T, N>::WORDS; ++w) make_opaque(chunk[j].bits.word[w]);
      }
    }
  }
};
