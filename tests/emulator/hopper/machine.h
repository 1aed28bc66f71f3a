// The emulated TMA, mbarriers and tensor cores, as a kernel's threads see them. A `rank` is a block's number in
// its cluster, and OWN stands for the running block.
#pragma once

namespace machine {

constexpr int OWN = -1;

unsigned shared_address(const void* pointer);

// These fail the launch if TMA or wgmma may be using the bytes at the same time.
const void* tile_to_read(unsigned address, int bytes);
void* tile_to_write(unsigned address, int bytes);
void fence_async_proxy();

void named_barrier(int name, int threads, bool waits);

void mbarrier_init(unsigned barrier, int arrivals);
void mbarrier_arrive(unsigned barrier, unsigned expected_bytes, int rank = OWN);
void mbarrier_wait(unsigned barrier, unsigned parity);

// A load lands only once no warp can run. A store reads and writes only when its thread waits for that.
void tma_load(unsigned to, const void* map, const int* coordinates, unsigned barrier, int rank = OWN);
void tma_store(const void* map, const int* coordinates, unsigned from);
void tma_commit();
void tma_wait_read(int pending);
void tma_wait_written();

// One lane's part in a wgmma. Without `a_registers`, a descriptor gives the left operand.
struct Product {
  float* d;
  int n;
  const unsigned* a_registers;
  unsigned long long a, b;
  bool b_is_row_major, is_half, adds, a_is_transposed;
};

// A product takes effect at the wait. Until then its accumulator holds garbage.
void wgmma_fence();
void wgmma(const Product& product);
void wgmma_commit();
void wgmma_wait(int pending);

}  // namespace machine
