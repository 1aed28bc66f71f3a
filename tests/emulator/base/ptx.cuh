// Replaces the library's base/ptx.cuh, so that a host compiler can build the library's kernels unchanged.
#pragma once
#include "machine.h"
#include "base/bits.cuh"

#define memcpy __builtin_memcpy
#define fabsf __builtin_fabsf
#define fmaf __builtin_fmaf
#define expf __builtin_expf
#define ceilf __builtin_ceilf
#define log2f __builtin_log2f
#define logf __builtin_logf
#define tanhf __builtin_tanhf
#define sqrtf __builtin_sqrtf

template <class Arguments> void enter(void (*kernel)(Arguments), const void* arguments) {
  kernel(*static_cast<const Arguments*>(arguments));
}

inline int thread_index() { return machine::position.thread; }
inline u32 block_index() { return machine::position.block; }
inline u32 block_count() { return machine::position.blocks; }

inline float as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
inline u32 as_bits(float value) { return __builtin_bit_cast(u32, value); }
inline float fmaxf(float a, float b) { return a > b || b != b ? a : b; }
inline float fminf(float a, float b) { return a < b || b != b ? a : b; }
inline float max_or_nan(float a, float b) { return a > b || a != a ? a : b; }
inline int count_bits(u32 word) { return __builtin_popcount(word); }
inline int bit_length(u32 word) { return word ? 32 - __builtin_clz(word) : 0; }
inline u64 high_product(u64 a, u64 b) { return static_cast<unsigned __int128>(a) * b >> 64; }

inline float flush_to_zero(float x) { return fabsf(x) < 0x1p-126f ? 0.f : x; }
inline float fast_exp2(float x) { return flush_to_zero(__builtin_exp2f(x)); }
inline float fast_reciprocal(float x) { return flush_to_zero(1.f / flush_to_zero(x)); }
inline float fast_log2(float x) { return __builtin_log2f(flush_to_zero(x)); }

inline u32 funnel_shift(u32 low, u32 high, int bits) { return (u64(high) << 32 | low) >> bits % 32; }
template <class Word> void make_opaque(Word&) {}

inline u32 pick_bytes(u32 low, u32 high, u32 choice) {
  u32 word = 0;
  for (int i = 0; i < 4; ++i) word |= u32((u64(high) << 32 | low) >> 8 * (choice >> 4 * i & 7) & 0xff) << 8 * i;
  return word;
}

inline float unpack(Half, u32 pair, int which) {
  const u32 bits = pair >> 16 * which, rest = bits & 0x7fff;
  const float size = rest >= 0x7c00 ? as_float(0x7f800000 | rest << 13) : as_float(rest << 13) * 0x1p112f;
  return bits & 0x8000 ? -size : size;
}

inline float unpack(BFloat16, u32 pair, int which) { return as_float(pair >> 16 * which << 16); }

// Shifts out the low `bits` bits, rounding to nearest with ties to even.
inline u32 round_off(u32 word, int bits) { return (word + (1u << (bits - 1)) - 1 + (word >> bits & 1)) >> bits; }

inline u32 narrow(Half, float value) {
  const float size = fabsf(value);
  if (value != value) return 0x7fff;
  const u32 rest = size >= 65520.f   ? 0x7c00
                   : size < 0x1p-14f ? as_bits(size + 0.5f) - as_bits(0.5f)
                                     : round_off(as_bits(size) - (112u << 23), 13);
  return as_bits(value) >> 31 << 15 | rest;
}

inline u32 narrow(BFloat16, float value) { return value != value ? 0x7fff : round_off(as_bits(value), 16); }

template <class T> u32 pack(T, float low, float high) { return narrow(T{}, low) | narrow(T{}, high) << 16; }

template <class T> u32 pair_max(T, u32 a, u32 b) {
  const auto half = [&](int which) {
    const float ours = unpack(T{}, a, which), theirs = unpack(T{}, b, which);
    return (ours > theirs || theirs != theirs ? a : b) & 0xffffu << 16 * which;
  };
  return half(0) | half(1);
}

template <int BYTES> Bits<BYTES> load_global(const void* address) {
  machine::check_load(address, BYTES);
  Bits<BYTES> bits{};
  memcpy(&bits, address, BYTES);
  return bits;
}

template <int BYTES> void store_global(void* address, const Bits<BYTES>& bits) {
  machine::check_store(address, BYTES);
  memcpy(address, &bits, BYTES);
}

inline Bits<16> load_evict_first(const void* address) { return load_global<16>(address); }
inline void store_evict_first(void* address, const Bits<16>& bits) { store_global(address, bits); }
inline Bits<8> load_relaxed(const void* address) { return load_global<8>(address); }
inline void store_relaxed(void* address, const Bits<8>& bits) { store_global(address, bits); }
inline float load_read_only(const float* address) { return as_float(load_global<4>(address).word[0]); }

inline Bits<16> load_shared(const void* address) { return *static_cast<const Bits<16>*>(address); }

using machine::start_copy;
using machine::finish_copies;
using machine::prefetch;
using machine::wait_for_earlier_kernels;
inline void launch_dependents() {}

using machine::add_release;
using machine::load_acquire;

inline u32 shuffle_xor(u32 word, int mask) { return machine::exchange(word)[thread_index() % 32 ^ mask]; }
inline u32 shuffle_from_next(u32 word) { return machine::exchange(word)[lesser(thread_index() % 32 + 1, 31)]; }

inline int warp_max(int value) {
  const u32* words = machine::exchange(value);
  for (int lane = 0; lane < 32; ++lane) value = greater<int>(value, words[lane]);
  return value;
}

inline u32 warp_sum(u32 value) {
  const u32* words = machine::exchange(value);
  u32 sum = 0;
  for (int lane = 0; lane < 32; ++lane) sum += words[lane];
  return sum;
}

template <class T> T& block_shared() {
  static char tag;
  return *static_cast<T*>(machine::static_shared(&tag, sizeof(T)));
}

inline u32 add_shared(u32& counter, u32 amount) { return (counter += amount) - amount; }

using machine::cluster_arrive;
using machine::cluster_wait;
using machine::dynamic_shared;
using machine::sync_block;

inline void barrier_set_up(Barrier& barrier) { machine::barrier_set_up(&barrier); }
inline void barrier_expect(Barrier& barrier, u32 bytes) { machine::barrier_expect(&barrier, bytes); }
inline void barrier_wait(Barrier& barrier) { machine::barrier_wait(&barrier, false); }
inline void barrier_wait_for_peers(Barrier& barrier) { machine::barrier_wait(&barrier, true); }
inline void publish_to_tma() {}
inline void publish_to_cluster() {}

inline void bulk_load(void* shared, const void* global, u32 bytes, Barrier& barrier) {
  machine::bulk_load(shared, global, bytes, &barrier);
}

template <int BYTES> void send_to_peer(int rank, Bits<BYTES>& slot, const Bits<BYTES>& bits, Barrier& barrier) {
  machine::send_to_peer(rank, &slot, &bits, BYTES, &barrier);
}
