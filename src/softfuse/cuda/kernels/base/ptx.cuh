// Everything that only a GPU can do. The other headers are plain C++ on top of this one, so the
// test emulator runs them on a CPU by replacing this file alone.
#pragma once
#include "base/bits.cuh"

// Position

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
DEVICE u64 high_product(u64 a, u64 b) { return __umul64hi(a, b); }

// The low word of (high:low) >> bits, for bits below 32.
DEVICE u32 funnel_shift(u32 low, u32 high, int bits) { return __funnelshift_r(low, high, bits); }

// Each hex digit of `choice` picks one byte of the result from (high:low).
DEVICE u32 pick_bytes(u32 low, u32 high, u32 choice) { return __byte_perm(low, high, choice); }

// Hides where a value came from, so that the compiler recomputes from it instead of keeping results.
template <class Word> DEVICE void forget(Word& word) { asm volatile("" : "+r"(word)); }

// Pairs of 16-bit values in one word. The maximum ignores NaN, as fmaxf does.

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

// Global memory. An address is a multiple of the size of its access.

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
  else
    asm volatile("st.global.u16 [%0], %1;" ::"l"(address), "r"(w[0]));
}

// The same for a vector that will not be wanted again, so that the L2 cache drops it first.
DEVICE u64 drop_first() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

DEVICE Bits<16> load_last(const void* address) {
  Bits<16> bits;
  u32* w = bits.word;
  asm volatile("ld.global.L2::cache_hint.v4.b32 {%0, %1, %2, %3}, [%4], %5;"
               : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
               : "l"(address), "l"(drop_first()));
  return bits;
}

DEVICE void store_last(void* address, const Bits<16>& bits) {
  const u32* w = bits.word;
  asm volatile("st.global.L2::cache_hint.v4.b32 [%0], {%1, %2, %3, %4}, %5;" ::"l"(address), "r"(w[0]), "r"(w[1]), "r"(w[2]),
               "r"(w[3]), "l"(drop_first()));
}

// For words that one block may write while another reads them. Each word is seen either as it was or as written.
DEVICE Bits<8> load_relaxed(const void* address) {
  Bits<8> bits;
  asm volatile("ld.relaxed.gpu.global.v2.b32 {%0, %1}, [%2];" : "=r"(bits.word[0]), "=r"(bits.word[1]) : "l"(address));
  return bits;
}

DEVICE void store_relaxed(void* address, const Bits<8>& bits) {
  asm volatile("st.relaxed.gpu.global.v2.b32 [%0], {%1, %2};" ::"l"(address), "r"(bits.word[0]), "r"(bits.word[1]));
}

// For a value that no thread of the launch writes, so that the compiler may start the load early.
DEVICE float load_read_only(const float* address) { return __ldg(address); }

// Starts a copy of 16 bytes to shared memory, and waits for all that the thread has started.
DEVICE void start_copy(void* shared, const void* global) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(shared)), "l"(global) : "memory");
}

DEVICE void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// The compiler cannot tell that such an address is a multiple of 16, and would load word by word.
DEVICE Bits<16> load_shared(const void* address) {
  Bits<16> bits;
  u32* w = bits.word;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
               : "r"(shared_address(address))
               : "memory");
  return bits;
}

// From compute capability 9.0, a kernel may start before the one ahead of it in the stream has finished. So every thread
// waits before it touches global memory. The next kernel may start once all blocks have admitted it or ended.
#if __CUDA_ARCH__ >= 900
DEVICE void wait_for_earlier_kernels() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
DEVICE void admit_next_kernel() { asm volatile("griddepcontrol.launch_dependents;"); }
#else
DEVICE void wait_for_earlier_kernels() {}
DEVICE void admit_next_kernel() {}
#endif

// Counters that order global memory between blocks. Only the lab's cooperative kernels use them.

// Returns the count from before.
DEVICE u32 add_release(u32* counter, u32 amount) {
  u32 before;
  asm volatile("atom.add.release.gpu.global.u32 %0, [%1], %2;" : "=r"(before) : "l"(counter), "r"(amount) : "memory");
  return before;
}

// For polling, after the thread's own `add_release`.
DEVICE u32 load_acquire(const u32* counter) {
  u32 count;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
  return count;
}

// Warps and blocks. Every thread of the warp or block takes part.

DEVICE u32 shuffle_xor(u32 word, int mask) { return __shfl_xor_sync(~0u, word, mask); }
DEVICE u32 shuffle_from_next(u32 word) { return __shfl_down_sync(~0u, word, 1); }
DEVICE int warp_max(int value) { return __reduce_max_sync(~0u, value); }
DEVICE void sync_block() { __syncthreads(); }

// The block's one object of type T in shared memory, uninitialised.
template <class T> DEVICE T& block_shared() {
  __shared__ T object;
  return object;
}

// An atomic addition in shared memory. Returns the count from before.
DEVICE u32 add_shared(u32& counter, u32 amount) { return atomicAdd(&counter, amount); }

// The shared memory whose size is given at launch.
DEVICE char* dynamic_shared() {
  extern __shared__ __align__(128) char dynamic_bytes[];
  return dynamic_bytes;
}

// Asynchronous copies and clusters (compute capability 9.0 and up).

// A barrier is used once. It opens when it has been told how many bytes to expect and they have all been
// delivered, in either order. A block or cluster barrier comes between setting it up and any use.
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

// Waits for what other blocks `send`. Their st.async releases at cluster scope, so this acquires at that scope. A full
// acquire also invalidates the L1 cache, which a fence on shared memory alone avoids. That fence needs NVRTC 12.8.
DEVICE void barrier_wait_for_peers(Barrier& barrier) {
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
  WAIT_FOR_PHASE(".relaxed.cluster", barrier);
  asm volatile("fence.acquire.sync_restrict::shared::cluster.cluster;" ::: "memory");
#else
  WAIT_FOR_PHASE(".acquire.cluster", barrier);
#endif
}

// On sm_120, a TMA load to .shared::cluster compiles to a call into the driver. NVRTC 12.6 has no other form, but nor
// does it compile for sm_100 or later.
#if __CUDA_ARCH__ >= 1000
#define OWN_SHARED ".shared::cta"
#else
#define OWN_SHARED ".shared::cluster"
#endif

// Starts a copy to this block's shared memory. The addresses and the size are multiples of 16.
DEVICE void bulk_load(void* shared, const void* global, u32 bytes, Barrier& barrier) {
  asm volatile("cp.async.bulk" OWN_SHARED ".global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                   shared_address(shared)),
               "l"(global), "r"(bytes), "r"(shared_address(&barrier))
               : "memory");
}

// Starts a copy to the L2 cache, likewise.
DEVICE void prefetch(const void* global, u32 bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(global), "r"(bytes) : "memory");
}

// These make the barriers that this thread set up visible to the copy engine, and to the cluster's other blocks.
DEVICE void publish_to_copies() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
DEVICE void publish_to_cluster() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

DEVICE void cluster_arrive() {
  __syncwarp();
  asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
}

DEVICE void cluster_wait() {
  __syncwarp();
  asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
}

// Writes `bits` to block `rank`'s copy of `slot`, and delivers their size to its copy of `barrier`.
template <int BYTES> DEVICE void send(int rank, Bits<BYTES>& slot, const Bits<BYTES>& bits, Barrier& barrier) {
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
