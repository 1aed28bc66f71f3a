// The inline PTX of the tensor-core kernels, which need sm_90a. The test emulator replaces this file, as it does
// base/ptx.cuh. An address of type u32 is one in shared memory.
#pragma once
#include "base/ptx.cuh"

// Warps and warpgroups

// Returns a value that the whole warp shares. The compiler then knows that, and may use a uniform register.
DEVICE int uniform(int value) { return __shfl_sync(~0u, value, 0); }
DEVICE int from_lane(int value, int lane) { return __shfl_sync(~0u, value, lane); }
DEVICE u32 ballot(bool vote) { return __ballot_sync(~0u, vote); }
DEVICE bool any_lane(bool vote) { return __any_sync(~0u, vote); }
DEVICE void sync_warp() { __syncwarp(); }

// True in one lane of the warp, which is the same lane every time.
DEVICE bool is_elected() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

// Named barriers. Barrier 0 belongs to `sync_block`.
DEVICE void named_sync(int name, int threads) { asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory"); }
DEVICE void named_arrive(int name, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

// These set the registers of each thread in a warpgroup. What one warpgroup gives up, another may take.
template <int COUNT> DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT> DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// Adds atomically in global memory, and returns the counter's previous value.
DEVICE u32 add_global(u32* counter, u32 amount) { return atomicAdd(counter, amount); }

// A predicate, unlike a branch, does not split the basic block in which ptxas schedules instructions.
DEVICE void store_global_if(bool condition, float* address, float value) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p st.global.f32 [%0], %1; }" ::"l"(address), "f"(value),
               "r"(int(condition)));
}

DEVICE void store_global_if(bool condition, float* address, float first, float second) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %3, 0; @p st.global.v2.f32 [%0], {%1, %2}; }" ::"l"(address),
               "f"(first), "f"(second), "r"(int(condition)));
}

DEVICE void store_global_if(bool condition, void* address, const Bits<16>& bits) {
  const u32* w = bits.word;
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p st.global.v4.b32 [%0], {%1, %2, %3, %4}; }" ::"l"(address),
               "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]), "r"(int(condition)));
}

// Adds without waiting for the old values. It flushes subnormal numbers to zero.
DEVICE void add_global_if(bool condition, float* address, float first, float second) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %3, 0; @p red.global.add.v2.f32 [%0], {%1, %2}; }" ::"l"(address),
               "f"(first), "f"(second), "r"(int(condition)));
}

// Dynamic shared memory, aligned to the period of the 128-byte swizzle.
DEVICE char* tile_memory() {
  extern __shared__ __align__(1024) char tile_bytes[];
  return tile_bytes;
}

// Mbarriers. A phase completes when `arrivals` threads have arrived, and so have all the bytes that they announced.

DEVICE void mbarrier_init(u32 barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

DEVICE void mbarrier_arrive_expecting(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

DEVICE void mbarrier_arrive_if(bool condition, u32 barrier) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(barrier),
               "r"(int(condition))
               : "memory");
}

// The same for the barrier at this address in the cluster's block `rank`.
DEVICE void mbarrier_arrive_if(bool condition, u32 barrier, u32 rank) {
  asm volatile("{ .reg .pred p; .reg .b32 far; setp.ne.b32 p, %2, 0; @p mapa.shared::cluster.u32 far, %0, %1;\n"
               "@p mbarrier.arrive.shared::cluster.b64 _, [far]; }" ::"r"(barrier),
               "r"(rank), "r"(int(condition))
               : "memory");
}

// Waits until the current phase has another parity than this one. A new barrier is in phase 0.
DEVICE void mbarrier_wait(u32 barrier, u32 parity) {
  asm volatile("{ .reg .pred open;\n"
               "RETRY: mbarrier.try_wait.parity.shared::cta.b64 open, [%0], %1;\n"
               "@!open bra RETRY; }" ::"r"(barrier),
               "r"(parity)
               : "memory");
}

// TMA. A load reads zeros outside the tensor, and a store writes nothing there.

// What cuTensorMapEncodeTiled writes. It must be part of a GRID_CONSTANT kernel parameter.
struct alignas(64) TensorMap { u64 opaque[16]; };

// The first element of a box. A store's coordinates must not be negative. The zeros are spelled out, because NVRTC 13.0
// may leave an omitted member undefined in an operand of `?:`.
struct Coordinates { int column, row, head = 0, batch = 0; };

DEVICE void tma_load(u32 to, const TensorMap& map, Coordinates at, u32 barrier) {
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%3, %4, %5, %6}], [%2];" ::"r"(to),
               "l"(&map), "r"(barrier), "r"(at.column), "r"(at.row), "r"(at.head), "r"(at.batch)
               : "memory");
}

// A multicast load: the box lands at this address in both blocks of a cluster of two, and counts on both barriers.
DEVICE void tma_load_into_pair(u32 to, const TensorMap& map, Coordinates at, u32 barrier) {
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
               " [%0], [%1, {%3, %4, %5, %6}], [%2], %7;" ::"r"(to),
               "l"(&map), "r"(barrier), "r"(at.column), "r"(at.row), "r"(at.head), "r"(at.batch), "h"(u16(0b11))
               : "memory");
}

DEVICE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

// Starts to bring a box into the L2 cache.
DEVICE void tma_prefetch(const TensorMap& map, Coordinates at) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map), "r"(at.column),
               "r"(at.row), "r"(at.head), "r"(at.batch)
               : "memory");
}

DEVICE void tma_store(const TensorMap& map, Coordinates at, u32 from) {
  asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%2, %3, %4, %5}], [%1];" ::"l"(&map),
               "r"(from), "r"(at.column), "r"(at.row), "r"(at.head), "r"(at.batch)
               : "memory");
}

// Closes a group of this thread's stores.
DEVICE void tma_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until all but this thread's PENDING latest groups have read their shared memory.
template <int PENDING> DEVICE void tma_wait_read() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

// Waits until all of this thread's groups have written global memory.
DEVICE void tma_wait_written() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

// Orders this thread's ordinary accesses to shared memory before those of TMA and wgmma, which use the async proxy.
DEVICE void fence_async_proxy() { publish_to_tma(); }

// Shared memory that TMA or wgmma also touch

// A warp moves four 8 x 8 matrices of 16-bit values. Each lane gives the address of one row.
DEVICE void load_matrices(u32 (&words)[4], u32 from) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(from)
               : "memory");
}

DEVICE void store_matrices(u32 to, const u32 (&words)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(words[0]),
               "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

template <int BYTES> DEVICE Bits<BYTES> load_tile_bits(u32 from) {
  Bits<BYTES> bits;
  u32* w = bits.word;
  if constexpr (BYTES == 16)
    asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
                 : "r"(from)
                 : "memory");
  else asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];" : "=r"(w[0]), "=r"(w[1]) : "r"(from) : "memory");
  return bits;
}

DEVICE void store_tile_bits(u32 to, const Bits<16>& bits) {
  const u32* w = bits.word;
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3])
               : "memory");
}

// Returns `sum + 0 * pair` for two packed values. From 0, a sum becomes NaN once it has met a value that is not finite.
DEVICE u32 add_zero_times(Half, u32 sum, u32 pair) {
  asm("fma.rn.f16x2 %0, %1, %2, %0;" : "+r"(sum) : "r"(pair), "r"(0));
  return sum;
}

DEVICE u32 add_zero_times(BFloat16, u32 sum, u32 pair) {
  asm("fma.rn.bf16x2 %0, %1, %2, %0;" : "+r"(sum) : "r"(pair), "r"(0));
  return sum;
}

// Two 8-bit floats as two float16 values, exactly.
DEVICE u32 to_halves(Float8E4M3, u16 pair) {
  u32 halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
  return halves;
}

DEVICE u32 to_halves(Float8E5M2, u16 pair) { return pick_bytes(pair, 0, 0x1404); }

// wgmma. A warpgroup issues products, commits them as a group, and must not touch their registers until it has waited.

// Must come between any other access to registers and a product that uses them.
DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all but the PENDING latest groups.
template <int PENDING> DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving a register's uses across this point, since it cannot see that a wait changes it.
DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
DEVICE void pin(u32& value) { asm volatile("" : "+r"(value)::"memory"); }

// ptxas lifts a wait to the top of its basic block, above the arithmetic that should overlap the product. A branch that
// depends on that arithmetic, and is never taken, starts a new block.
DEVICE void end_basic_block(bool never) {
  if (never) __nanosleep(1);
}

// Defines d = a b, or d += a b, for one type and a d of 64 x N. The operand a is 64 x 16, in registers or behind a
// descriptor, which is of its transpose if A_IS_TRANSPOSED. The descriptor b is of 16 x N values if B_IS_ROW_MAJOR, and
// of their transpose if not.
//
// An asm statement must spell out every register, so cuda/hopper.py writes the uses of this macro. D is the operand
// list of d, X0 to X6 are the operands that follow, and the remaining arguments are d's constraints.
#define DEFINE_WGMMA(T, N, SHAPE, D, X0, X1, X2, X3, X4, X5, X6, ...)                                               \
  template <bool B_IS_ROW_MAJOR, bool A_IS_TRANSPOSED = false>                                                      \
  DEVICE void wgmma(T, float (&d)[N / 2], u64 a, u64 b, bool adds) {                                                \
    asm volatile("{ .reg .pred adds; setp.ne.b32 adds, " X2 ", 0;\n"                                                \
                 "wgmma.mma_async.sync.aligned." SHAPE " {" D "}, " X0 ", " X1 ", adds, 1, 1, " X4 ", " X3 "; }"    \
                 : __VA_ARGS__                                                                                      \
                 : "l"(a), "l"(b), "r"(int(adds)), "n"(int(B_IS_ROW_MAJOR)), "n"(int(A_IS_TRANSPOSED)));            \
  }                                                                                                                 \
  template <bool B_IS_ROW_MAJOR> DEVICE void wgmma(T, float (&d)[N / 2], const u32 (&a)[4], u64 b, bool adds) {     \
    asm volatile("{ .reg .pred adds; setp.ne.b32 adds, " X5 ", 0;\n"                                                \
                 "wgmma.mma_async.sync.aligned." SHAPE " {" D "}, {" X0 ", " X1 ", " X2 ", " X3 "}, " X4            \
                 ", adds, 1, 1, " X6 "; }"                                                                          \
                 : __VA_ARGS__                                                                                      \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int(adds)), "n"(int(B_IS_ROW_MAJOR)));   \
  }
