// Plain types and helpers, in place of the standard headers that NVRTC lacks.
#pragma once
#include "base/macros.cuh"

using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

struct Half { u16 bits; };
struct BFloat16 { u16 bits; };
struct Float8E4M3 { unsigned char bits; };
struct Float8E5M2 { unsigned char bits; };
struct Bool { unsigned char bits; };
struct Barrier { u64 state; };

// The raw data of one memory access. An access of one or two bytes uses the low end of a 32-bit word.
template <int BYTES> struct alignas(BYTES < 4 ? 4 : BYTES) Bits {
  static constexpr int WORDS = (BYTES + 3) / 4;
  u32 word[WORDS];
};

template <int... I> struct Indices {};

template <class A, class B> constexpr bool IS_SAME = false;
template <class A> constexpr bool IS_SAME<A, A> = true;

template <bool CONDITION, class Yes, class No> struct Choice { using Type = Yes; };
template <class Yes, class No> struct Choice<false, Yes, No> { using Type = No; };

template <class T> DEVICE constexpr T lesser(T a, T b) { return a < b ? a : b; }
template <class T> DEVICE constexpr T greater(T a, T b) { return a < b ? b : a; }
template <class T> DEVICE constexpr T divide_up(T a, T b) { return (a + b - 1) / b; }

template <int I, class... Rest> DEVICE float nth(float first, Rest... rest) {
  if constexpr (I == 0) return first;
  else return nth<I - 1>(rest...);
}

DEVICE constexpr int next_power_of_two(int n) { return n <= 1 ? 1 : 2 * next_power_of_two((n + 1) / 2); }
DEVICE constexpr int log_two(int n) { return n <= 1 ? 0 : 1 + log_two(n / 2); }
