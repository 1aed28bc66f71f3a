// What an emulated thread may ask of the machine around it. No standard header: kernels compile often.
#pragma once

namespace machine {

struct Position {
  int thread;
  unsigned block, blocks;
};
extern Position position;  // of the thread that is running

// Fail the launch unless the access is aligned and lies wholly on values of an operand.
void check_load(const void* address, int bytes);
void check_store(const void* address, int bytes);

// Until a thread of the library has called this, any global access of its own fails the launch.
void wait_for_earlier_kernels();

// A thread's copies arrive only when it waits for them.
void start_copy(void* shared, const void* global);
void finish_copies();
void prefetch(const void* global, unsigned bytes);

// A load waits until some counter has changed since the thread's last, so a poll that cannot end is a deadlock.
unsigned add_release(unsigned* counter, unsigned amount);
unsigned load_acquire(const unsigned* counter);

// Waits for the whole warp, and returns the word that each lane brought.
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
void send(int rank, void* slot, const void* bits, int bytes, void* barrier);

}  // namespace machine
