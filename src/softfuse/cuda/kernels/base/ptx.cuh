// Wrappers for all inline PTX and CUDA intrinsics. The other headers are plain C++ on top of this one, so the test
// emulator can run them on a CPU by replacing only this file and macros.cuh.
#pragma once
#include "base/bits.cuh"

// Thread and block indices

DEVICE int thread_index() { return threadIdx.x; }
DEVICE u32 block_index() { return blockIdx.x; }
DEVICE u32 block_count() { return gridDim.x; }
DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Arithmetic

DEVICE float as_float(u32 bits) { return __uint_as_float(bits); }
DEVICE u32 as_bits(float value) { return __float_as_uint(value); }

DEVICE float fast_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

DEVICE float fast_log2(float x) {
  float y;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

DEVICE float fast_reciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

DEVICE float max_or_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

DEVICE int bit_length(u32 word) { return 32 - __clz(word); }
DEVICE int count_bits(u32 word) { return __popc(word); }
DEVICE u64 high_product(u64 a, u64 b) { return __umul64hi(a, b); }

// The low word of (high:low) >> bits, for bits below 32.
DEVICE u32 funnel_shift(u32 low, u32 high, int bits) { return __funnelshift_r(low, high, bits); }

// Each hex digit of `choice` picks one byte of the result from (high:low).
DEVICE u32 pick_bytes(u32 low, u32 high, u32 choice) { return __byte_perm(low, high, choice); }

// An optimisation barrier. It hides where `word` came from, so that the compiler recomputes what depends on it instead
// of keeping those results in registers.
template <class Word> DEVICE void make_opaque(Word& word) { asm volatile("" : "+r"(word)); }

// Pairs of 16-bit values packed in one word. `pair_max` ignores NaN, as fmaxf does.

DEVICE float unpack(Half, u32 pair, int which) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(u16(which ? pair >> 16 : pair)));
  return value;
}

DEVICE float unpack(BFloat16, u32 pair, int which) { return as_float(which ? pair & 0xffff0000u : pair << 16); }

DEVICE u32 pack(Half, float low, float high) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

DEVICE u32 pack(BFloat16, float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

DEVICE u32 pair_max(Half, u32 a, u32 b) {
  asm("max.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

DEVICE u32 pair_max(BFloat16, u32 a, u32 b) {
  asm("max.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// Global memory. Every address must be aligned to the size of its access.

template <int BYTES> DEVICE Bits<BYTES> load_global(const void* address) {
  Bits<BYTES> bits;
  u32* w = bits.word;
  if constexpr (BYTES == 16)
    asm volatile("ld.global.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
                 : "l"(address));
  else if constexpr (BYTES == 8)
    asm volatile("ld.global.v2.b32 {%0, %1}, [%2];" : "=r"(w[0]), "=r"(w[1]) : "l"(address));
  else if constexpr (BYTES == 4)
    asm volatile("ld.global.b32 %0, [%1];" : "=r"(w[0]) : "l"(address));
  else if constexpr (BYTES == 2)
    asm volatile("ld.global.u16 %0, [%1];" : "=r"(w[0]) : "l"(address));
  else
    asm volatile("ld.global.u8 %0, [%1];" : "=r"(w[0]) : "l"(address));
  return bits;
}

template <int BYTES> DEVICE void store_global(void* address, const Bits<BYTES>& bits) {
  const u32* w = bits.word;
  if constexpr (BYTES == 16)
    asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]));
  else if constexpr (BYTES == 8)
    asm volatile("st.global.v2.b32 [%0], {%1, %2};" ::"l"(address), "r"(w[0]), "r"(w[1]));
  else if constexpr (BYTES == 4)
    asm volatile("st.global.b32 [%0], %1;" ::"l"(address), "r"(w[0]));
  else if constexpr (BYTES == 2)
    asm volatile("st.global.u16 [%0], %1;" ::"l"(address), "r"(w[0]));
  else
    asm volatile("st.global.u8 [%0], %1;" ::"l"(address), "r"(w[0]));
}

// Loads and stores of vectors that will not be used again, which the L2 cache should evict first.
DEVICE u64 evict_first_policy() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

DEVICE Bits<16> load_evict_first(const void* address) {
  Bits<16> bits;
  u32* w = bits.word;
  asm volatile("ld.global.L2::cache_hint.v4.b32 {%0, %1, %2, %3}, [%4], %5;"
               : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
               : "l"(address), "l"(evict_first_policy()));
  return bits;
}

DEVICE void store_evict_first(void* address, const Bits<16>& bits) {
  const u32* w = bits.word;
  asm volatile("st.global.L2::cache_hint.v4.b32 [%0], {%1, %2, %3, %4}, %5;" ::"l"(address), "r"(w[0]), "r"(w[1]), "r"(w[2]),
               "r"(w[3]), "l"(evict_first_policy()));
}

// Relaxed accesses, for words that one block may write while another reads them. The reader sees either the old or the
// new value of each 32-bit word.
DEVICE Bits<8> load_relaxed(const void* address) {
  Bits<8> bits;
  asm volatile("ld.relaxed.gpu.global.v2.b32 {%0, %1}, [%2];" : "=r"(bits.word[0]), "=r"(bits.word[1]) : "l"(address));
  return bits;
}

DEVICE void store_relaxed(void* address, const Bits<8>& bits) {
  asm volatile("st.relaxed.gpu.global.v2.b32 [%0], {%1, %2};" ::"l"(address), "r"(bits.word[0]), "r"(bits.word[1]));
}

// Loads a value that no thread of the launch writes, which lets the compiler issue the load early.
DEVICE float load_read_only(const float* address) { return __ldg(address); }

// Starts an asynchronous copy (cp.async) of 16 bytes from global to shared memory.
DEVICE void start_copy(void* shared, const void* global) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(shared)), "l"(global) : "memory");
}

// Waits for all the asynchronous copies that this thread has started.
DEVICE void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// A vector load from shared memory. Left to itself, the compiler cannot prove the alignment and loads word by word.
DEVICE Bits<16> load_shared(const void* address) {
  Bits<16> bits;
  u32* w = bits.word;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
               : "r"(shared_address(address))
               : "memory");
  return bits;
}

// Programmatic dependent launch (compute capability 9.0 and up). A kernel may start before the previous kernel in its
// stream has finished, so every thread calls `wait_for_earlier_kernels` before it touches global memory. The next
// kernel may start once every block of this one has called `launch_dependents` or exited.
#if __CUDA_ARCH__ >= 900
DEVICE void wait_for_earlier_kernels() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
DEVICE void launch_dependents() { asm volatile("griddepcontrol.launch_dependents;"); }
#else
DEVICE void wait_for_earlier_kernels() {}
DEVICE void launch_dependents() {}
#endif

// Counters that order global memory between blocks. Only the lab's cooperative kernels use them.

// Adds atomically, and returns the counter's previous value.
DEVICE u32 add_release(u32* counter, u32 amount) {
  u32 before;
  asm volatile("atom.add.release.gpu.global.u32 %0, [%1], %2;" : "=r"(before) : "l"(counter), "r"(amount) : "memory");
  return before;
}

// Polls a counter. The thread must have called `add_release` on it first.
DEVICE u32 load_acquire(const u32* counter) {
  u32 count;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
  return count;
}

// Warp and block collectives. Every thread of the warp or block must take part.

DEVICE u32 shuffle_xor(u32 word, int mask) { return __shfl_xor_sync(~0u, word, mask); }
DEVICE u32 shuffle_from_next(u32 word) { return __shfl_down_sync(~0u, word, 1); }
DEVICE int warp_max(int value) { return __reduce_max_sync(~0u, value); }
DEVICE u32 warp_sum(u32 value) { return __reduce_add_sync(~0u, value); }
DEVICE void sync_block() { __syncthreads(); }

// Returns the block's single, uninitialised instance of T in static shared memory.
template <class T> DEVICE T& block_shared() {
  __shared__ T object;
  return object;
}

// Adds atomically in shared memory, and returns the counter's previous value.
DEVICE u32 add_shared(u32& counter, u32 amount) { return atomicAdd(&counter, amount); }

// The shared memory whose size is given at launch.
DEVICE char* dynamic_shared() {
  extern __shared__ __align__(128) char dynamic_bytes[];
  return dynamic_bytes;
}

// TMA, mbarriers and clusters (compute capability 9.0 and up).

// A `Barrier` is an mbarrier that is used for a single phase. The phase completes once `barrier_expect` has announced a
// byte count and that many bytes have arrived, in either order. A block or cluster barrier must separate
// `barrier_set_up` from any other use.
DEVICE void barrier_set_up(Barrier& barrier) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(shared_address(&barrier)) : "memory");
}

DEVICE void barrier_expect(Barrier& barrier, u32 bytes) {
  const u32 address = shared_address(&barrier);
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
}

#define WAIT_FOR_PHASE(ordering, barrier)                                                     \
  asm volatile("{ .reg .pred open;\n"                                                         \
               "RETRY: mbarrier.try_wait.parity" ordering ".shared::cta.b64 open, [%0], 0;\n" \
               "@!open bra RETRY; }" ::"r"(shared_address(&barrier))                          \
               : "memory")

// Waits for this block's own `bulk_load`s, which an acquire at CTA scope makes visible.
DEVICE void barrier_wait(Barrier& barrier) { WAIT_FOR_PHASE("", barrier); }

// Waits for the data that other blocks write with `send_to_peer`. Their st.async releases at cluster scope, so this
// acquires at cluster scope. A full acquire also invalidates the L1 cache, which a fence restricted to shared memory
// avoids. That fence needs NVRTC 12.8.
DEVICE void barrier_wait_for_peers(Barrier& barrier) {
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
  WAIT_FOR_PHASE(".relaxed.cluster", barrier);
  asm volatile("fence.acquire.sync_restrict::shared::cluster.cluster;" ::: "memory");
#else
  WAIT_FOR_PHASE(".acquire.cluster", barrier);
#endif
}

// On sm_120, a TMA load to .shared::cluster compiles to a call into the driver, so sm_100 and later use .shared::cta.
// NVRTC 12.6 lacks that form, but it cannot compile for those architectures anyway.
#if __CUDA_ARCH__ >= 1000
#define OWN_SHARED ".shared::cta"
#else
#define OWN_SHARED ".shared::cluster"
#endif

// Starts a TMA load into this block's shared memory. Both addresses and the size must be multiples of 16.
DEVICE void bulk_load(void* shared, const void* global, u32 bytes, Barrier& barrier) {
  asm volatile("cp.async.bulk" OWN_SHARED ".global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                   shared_address(shared)),
               "l"(global), "r"(bytes), "r"(shared_address(&barrier))
               : "memory");
}

// Starts a TMA prefetch into the L2 cache. The address and the size must be multiples of 16.
DEVICE void prefetch(const void* global, u32 bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(global), "r"(bytes) : "memory");
}

// These fences make the mbarriers that this thread set up visible to TMA, and to the cluster's other blocks.
DEVICE void publish_to_tma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
DEVICE void publish_to_cluster() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

DEVICE void cluster_arrive() {
  __syncwarp();
  asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
}

DEVICE void cluster_wait() {
  __syncwarp();
  asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
}

// Writes `bits` to `slot` in the shared memory of the cluster's block `rank`, and counts the bytes as arrived on that
// block's `barrier`.
template <int BYTES> DEVICE void send_to_peer(int rank, Bits<BYTES>& slot, const Bits<BYTES>& bits, Barrier& barrier) {
  u32 far_slot, far_barrier;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(far_slot) : "r"(shared_address(&slot)), "r"(rank));
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(far_barrier) : "r"(shared_address(&barrier)), "r"(rank));
  const u32* w = bits.word;
  if constexpr (BYTES == 16)
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%2, %3, %4, %5}, [%1];" ::"r"(
                     far_slot),
                 "r"(far_barrier), "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3])
                 : "memory");
  else
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.b32 [%0], {%2, %3}, [%1];" ::"r"(far_slot),
                 "r"(far_barrier), "r"(w[0]), "r"(w[1])
                 : "memory");
}
