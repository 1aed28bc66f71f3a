// The chunks of a row that one thread holds in registers.
#pragma once
#include "base/vector.cuh"

// An input that is worked out from the others.
constexpr int COMPUTED = -1;
template <int I> struct Input { using Type = typename Operand<I>::Type; };
template <> struct Input<COMPUTED> { using Type = float; };

template <int I, int COUNT, int N> struct Chunks { Vector<typename Input<I>::Type, N> chunk[COUNT]; };

// Up to COUNT chunks of N values from each row input. Only the first `filled` exist, so there is no
// padding value that could be mistaken for data.
template <int COUNT, int N, class = RowInputs> struct Tile;

template <int COUNT, int N, int... I> struct Tile<COUNT, N, Indices<I...>> : Chunks<I, COUNT, N>... {
  static constexpr int CHUNK_COUNT = COUNT, FIRST = ((I == COMPUTED) || ...) ? COMPUTED : 0;
  int filled;
  int sure = 0;  // a constant, once inlined: this many chunks need no check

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

  // f(one value of each input) at every position of chunk j.
  template <class T, class F> DEVICE Vector<T, N> map(int j, F f) const {
    return map_marked<T>(j, -1, [&](bool, auto... x) { return f(x...); });
  }

  // The same, where f is first told whether its position in the chunk is `mark`.
  template <class T, class F> DEVICE Vector<T, N> map_marked(int j, int mark, F f) const {
    float values[N];
    UNROLL for (int i = 0; i < N; ++i) values[i] = f(i == mark, chunks<I>()[j][i]...);
    return Vector<T, N>::of(values);
  }

  // SOME chunks from `first` on, with f(one value of each input) as one more input, in front.
  template <int SOME, class F> DEVICE auto computed(int first, F f) const {
    Tile<SOME, N, Indices<COMPUTED, I...>> tile;
    tile.filled = filled - first, tile.sure = sure - first;
    UNROLL for (int j = 0; j < SOME; ++j) {
      tile.template chunks<COMPUTED>()[j] = map<float>(first + j, f);
      ((tile.template chunks<I>()[j] = chunks<I>()[first + j]), ...);
    }
    return tile;
  }

  // The same in full, with no other input.
  template <class F> DEVICE auto mapped(F f) const {
    Tile<COUNT, N, Indices<COMPUTED>> tile;
    tile.filled = filled, tile.sure = sure;
    UNROLL for (int j = 0; j < COUNT; ++j) tile.template chunks<COMPUTED>()[j] = map<float>(j, f);
    return tile;
  }

  // Of chunk j of the first input. A chunk that does not exist has zero.
  DEVICE float sum_of(int j) const {
    float values[N];
    UNROLL for (int i = 0; i < N; ++i) values[i] = chunks<FIRST>()[j][i];
    return has(j) ? sum_by_halves(values) : 0.f;
  }

  // Without this the compiler keeps unpacked values, and a flag for each chunk, from one pass to the next.
  DEVICE void keep_packed() {
    (keep_packed(chunks<I>()), ...);
    if constexpr (COUNT > 4 && N > 1) forget(filled);
  }

 private:
  template <class T> DEVICE static void keep_packed(Vector<T, N> (&chunk)[COUNT]) {
    if constexpr (sizeof(T) < 4 && N > 1) {
      UNROLL for (int j = 0; j < COUNT; ++j) {
        UNROLL for (int w = 0; w < Vector<T, N>::WORDS; ++w) forget(chunk[j].bits.word[w]);
      }
    }
  }
};
