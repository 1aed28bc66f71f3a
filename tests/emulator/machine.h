// The emulated GPU's interface to a kernel's threads. It includes no standard header, to keep the many kernel builds
// fast.
#pragma once

namespace machine {

struct Position {
  int thread;
  unsigned block, blocks;
};
extern Position position;  // of the thread that is running

// Fails the launch unless the condition holds.
void require(bool condition, const char* otherwise);

// These fail the launch unless the access is aligned and touches only elements of an operand.
void check_load(const void* address, int bytes);
void check_store(const void* address, int bytes);

// Emulates programmatic dependent launch: in a library kernel, a global access before this call fails the launch.
void wait_for_earlier_kernels();

// Emulates cp.async. A thread's copies arrive only when it calls `finish_copies`.
void start_copy(void* shared, const void* global);
void finish_copies();
void prefetch(const void* global, unsigned bytes);

// `load_acquire` blocks until some counter has changed since the thread's previous load, so a polling loop that can
// never end is reported as a deadlock.
unsigned add_release(unsigned* counter, unsigned amount);
unsigned load_acquire(const unsigned* counter);

// Waits for the whole warp, and returns the 32 words that its lanes passed in.
const unsigned* exchange(unsigned word);

void sync_block();
void cluster_arrive();
void cluster_wait();

void* static_shared(const void* tag, int bytes);
char* dynamic_shared();

void barrier_set_up(void* barrier);
void barrier_expect(void* barrier, unsigned bytes);
void barrier_wait(void* barrier, bool cluster_scope);
void bulk_load(void* shared, const void* global, unsigned bytes, void* barrier);
void send_to_peer(int rank, void* slot, const void* bits, int bytes, void* barrier);

}  // namespace machine
