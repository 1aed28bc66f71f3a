// `Vector`: a few consecutive values, held in registers in their memory format.
#pragma once
#include "base/ptx.cuh"

#define INF as_float(0x7f800000u)

// N values, kept packed so that 16-bit rows take half the registers.
template <class T, int N> struct Vector {
  static constexpr int BYTES = sizeof(T) * N, WORDS = Bits<BYTES>::WORDS;
  static constexpr bool PACKED = sizeof(T) == 2;
  Bits<BYTES> bits;

  DEVICE static Vector of(const float (&values)[N]) {
    Vector vector;
    UNROLL for (int w = 0; w < WORDS; ++w) {
      if constexpr (PACKED) vector.bits.word[w] = pack(T{}, values[2 * w], N > 1 ? values[(2 * w + 1) % N] : 0.f);
      else vector.bits.word[w] = as_bits(values[w]);
    }
    return vector;
  }

  DEVICE float operator[](int i) const {
    if constexpr (PACKED) return unpack(T{}, bits.word[i / 2], i % 2);
    else if constexpr (sizeof(T) == 1) return bits.word[i / 4] & 0xffu << i % 4 * 8 ? 1.f : 0.f;
    else return as_float(bits.word[i]);
  }

  DEVICE Bits<sizeof(T)> element(int i) const { return {{PACKED ? bits.word[i / 2] >> i % 2 * 16 : bits.word[i]}}; }

  // Sets element i. The elements must be appended in order, starting from 0.
  DEVICE void append(int i, Bits<sizeof(T)> element) {
    const int byte = i * sizeof(T);
    if (byte % 4) bits.word[byte / 4] |= element.word[0] << byte % 4 * 8;
    else bits.word[byte / 4] = element.word[0];
  }

  // Returns the N values that start `skip` values into `low` and continue into `high`. It moves words with selects,
  // because indexing an array by a run-time value would put the array in local memory.
  DEVICE static Vector splice(const Vector& low, const Vector& high, int skip) {
    const int bytes = skip * sizeof(T);
    u32 words[2 * WORDS];
    UNROLL for (int w = 0; w < WORDS; ++w) words[w] = low.bits.word[w], words[WORDS + w] = high.bits.word[w];
    UNROLL for (int step = WORDS / 2; step > 0; step /= 2) {
      UNROLL for (int w = 0; w < WORDS + step; ++w) words[w] = bytes & 4 * step ? words[w + step] : words[w];
    }
    Vector vector;
    UNROLL for (int w = 0; w < WORDS; ++w)
      vector.bits.word[w] = sizeof(T) < 4 ? funnel_shift(words[w], words[w + 1], bytes % 4 * 8) : words[w];
    return vector;
  }
};

// A tree sum: adds the upper half to the lower half until one value is left, as if N were zero-padded to a power of
// two.
template <int N, int HALF = next_power_of_two(N) / 2> DEVICE float sum_by_halves(float (&values)[N]) {
  UNROLL for (int i = 0; i < lesser(HALF, N - HALF); ++i) values[i] += values[i + HALF];
  if constexpr (HALF > 1) return sum_by_halves<N, HALF / 2>(values);
  else return values[0];
}
