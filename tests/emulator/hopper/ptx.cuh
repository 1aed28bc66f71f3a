// Replaces the library's hopper/ptx.cuh.
#pragma once
#include "base/ptx.cuh"
#include "hopper/machine.h"

inline void sync_warp() { machine::exchange(0); }

inline int uniform(int value) {
  machine::require(machine::exchange(value)[0] == value, "the lanes of a warp disagree on a uniform value");
  return value;
}

inline int from_lane(int value, int lane) { return machine::exchange(value)[lane]; }

inline u32 ballot(bool vote) {
  const u32* votes = machine::exchange(vote);
  u32 all = 0;
  for (int lane = 0; lane < 32; ++lane) all |= votes[lane] << lane;
  return all;
}

inline bool any_lane(bool vote) { return ballot(vote); }

inline bool is_elected() { return sync_warp(), thread_index() % 32 == 0; }

inline void named_sync(int name, int threads) { machine::named_barrier(name, threads, true); }
inline void named_arrive(int name, int threads) { machine::named_barrier(name, threads, false); }

template <int COUNT> void shrink_registers() {}
template <int COUNT> void grow_registers() {}

inline u32 add_global(u32* counter, u32 amount) { return machine::add_release(counter, amount); }

inline void store_global_if(bool condition, float* address, float value) {
  if (condition) store_global<4>(address, {{as_bits(value)}});
}

inline void store_global_if(bool condition, float* address, float first, float second) {
  if (condition) store_global<8>(address, {{as_bits(first), as_bits(second)}});
}

inline void store_global_if(bool condition, void* address, const Bits<16>& bits) {
  if (condition) store_global(address, bits);
}

inline void add_global_if(bool condition, float* address, float first, float second) {
  if (!condition) return;
  const Bits<8> before = load_global<8>(address);
  const auto sum = [&](int i, float x) {
    return flush_to_zero(flush_to_zero(as_float(before.word[i])) + flush_to_zero(x));
  };
  store_global_if(true, address, sum(0, first), sum(1, second));
}

inline char* tile_memory() { return dynamic_shared(); }
using machine::shared_address;

using machine::mbarrier_init;
using machine::mbarrier_wait;
inline void mbarrier_arrive_expecting(u32 barrier, u32 bytes) { machine::mbarrier_arrive(barrier, bytes); }

inline void mbarrier_arrive_if(bool condition, u32 barrier) {
  if (condition) machine::mbarrier_arrive(barrier, 0);
}

inline void mbarrier_arrive_if(bool condition, u32 barrier, u32 rank) {
  if (condition) machine::mbarrier_arrive(barrier, 0, rank);
}

struct alignas(64) TensorMap { u64 opaque[16]; };
struct Coordinates { int column, row, head = 0, batch = 0; };

inline void tma_load(u32 to, const TensorMap& map, Coordinates at, u32 barrier) {
  machine::tma_load(to, &map, &at.column, barrier);
}

inline void tma_load_into_pair(u32 to, const TensorMap& map, Coordinates at, u32 barrier) {
  for (int rank = 0; rank < 2; ++rank) machine::tma_load(to, &map, &at.column, barrier, rank);
}

inline void prefetch_map(const TensorMap&) {}
inline void tma_prefetch(const TensorMap&, Coordinates) {}
inline void tma_store(const TensorMap& map, Coordinates at, u32 from) { machine::tma_store(&map, &at.column, from); }
using machine::tma_commit;
template <int PENDING> void tma_wait_read() { machine::tma_wait_read(PENDING); }
using machine::tma_wait_written;
using machine::fence_async_proxy;

template <int BYTES> Bits<BYTES> load_tile_bits(u32 from) {
  Bits<BYTES> bits;
  memcpy(&bits, machine::tile_to_read(from, BYTES), BYTES);
  return bits;
}

inline void store_tile_bits(u32 to, const Bits<16>& bits) { memcpy(machine::tile_to_write(to, 16), &bits, 16); }

// Lane 8m + r gives the address of row r of matrix m, and lane 4r + c holds that row's word c.
inline u32 matrix_word(const u32* rows, int m) {
  return rows[8 * m + thread_index() % 32 / 4] + thread_index() % 4 * 4;
}

inline void load_matrices(u32 (&words)[4], u32 from) {
  machine::require(from % 16 == 0, "a misaligned ldmatrix");
  const u32* rows = machine::exchange(from);
  for (int m = 0; m < 4; ++m) memcpy(words + m, machine::tile_to_read(matrix_word(rows, m), 4), 4);
}

inline void store_matrices(u32 to, const u32 (&words)[4]) {
  machine::require(to % 16 == 0, "a misaligned stmatrix");
  const u32* rows = machine::exchange(to);
  for (int m = 0; m < 4; ++m) memcpy(machine::tile_to_write(matrix_word(rows, m), 4), words + m, 4);
}

template <class T> u32 add_zero_times(T, u32 sum, u32 pair) {
  const auto half = [&](int which) { return unpack(T{}, sum, which) + 0.f * unpack(T{}, pair, which); };
  return pack(T{}, half(0), half(1));
}

inline u32 to_halves(Float8E5M2, u16 pair) { return (pair & 0xff) << 8 | u32(pair & 0xff00) << 16; }

inline u32 to_halves(Float8E4M3, u16 pair) {
  const auto value = [](u32 byte) {
    const float size = (byte & 0x7f) == 0x7f ? as_float(0x7fffffff) : as_float((byte & 0x7f) << 20) * 0x1p120f;
    return byte & 0x80 ? -size : size;
  };
  return pack(Half{}, value(pair & 0xff), value(pair >> 8));
}

using machine::wgmma_commit;
using machine::wgmma_fence;
template <int PENDING> void wgmma_wait() { machine::wgmma_wait(PENDING); }

inline void pin(float&) {}
inline void pin(u32&) {}
inline void end_basic_block(bool never) { machine::require(!never, "a branch was taken that never should be"); }

#define DEFINE_WGMMA(T, N, ...)                                                                        \
  template <bool B_IS_ROW_MAJOR, bool A_IS_TRANSPOSED = false>                                         \
  void wgmma(T, float (&d)[N / 2], u64 a, u64 b, bool adds) {                                          \
    machine::wgmma({d, N, nullptr, a, b, B_IS_ROW_MAJOR, IS_SAME<T, Half>, adds, A_IS_TRANSPOSED});    \
  }                                                                                                    \
  template <bool B_IS_ROW_MAJOR> void wgmma(T, float (&d)[N / 2], const u32 (&a)[4], u64 b, bool adds) { \
    machine::wgmma({d, N, a, 0, b, B_IS_ROW_MAJOR, IS_SAME<T, Half>, adds});                           \
  }
