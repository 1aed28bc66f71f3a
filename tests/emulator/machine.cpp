// Runs a kernel's threads as fibers, one cluster at a time, in the most adversarial way that a GPU is allowed to: a
// random warp runs until it blocks, copies and messages between blocks arrive late, and shared memory starts as NaN. A
// cooperative grid runs as one cluster.
#include "machine.h"

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <numeric>
#include <random>
#include <vector>

// Region and Launch are mirrored in __init__.py.
struct Region {
  const char* start;
  int64_t bytes;
  const char* is_value;  // one flag per element, which is 0 in the gaps between rows
  int64_t element_bytes, readable, writable;
};

struct Launch {
  void (*kernel)(const void*);
  const void* arguments;
  const Region* regions;
  int64_t region_count, blocks, threads, cluster, dynamic_bytes, static_limit, is_dependent, seed;
  int64_t loaded, stored, vector_loaded, vector_stored, prefetched;  // byte counts, which the emulator fills in
  int64_t block_barriers, multiplied;  // The second counts the multiply-adds of the tensor cores.
};

namespace {

constexpr int WARP = 32, STACK_BYTES = 32 << 10, GUARD_BYTES = 1 << 10;
constexpr int BARRIER_SET_UP = 0x600d, NO_EXPECT_YET = 1 << 30;
constexpr char POISON = char(0xff);

struct Fiber {
  jmp_buf home, paused;
  std::unique_ptr<char[]> stack;
  bool started, finished, has_waited;
  std::vector<std::pair<void*, const void*>> copies;
  const int* counter;  // the fiber may resume once *counter >= target
  int target, exchanges, syncs, arrivals, additions_seen;
};

struct Warp {
  unsigned words[2][WARP];
  int arrived;
};

struct Block {
  std::vector<char> shared;
  int arrived, running;
};

struct TransactionBarrier {
  int delivered;  // bytes delivered minus bytes expected; the barrier completes at zero
  short mark;
  bool written_by_peer;
};

struct Delivery {
  int block, bytes;
  char* to;
  const void* from;  // null for a message, which is in `payload`
  char payload[16];
  TransactionBarrier* barrier;
};

Launch* launch;
const char* failure;
jmp_buf scheduler;
std::mt19937 rng;
std::deque<Fiber> fibers;
std::vector<Warp> warps;
std::vector<Block> blocks;
std::vector<Delivery> in_flight;
std::map<const void*, int> static_offsets;
int static_bytes, cluster_arrived, additions, running;  // `running` is a fiber's number in its cluster
int rounds, awaited_round;                              // Each warp has one turn in a round.
const int ZERO = 0;

Fiber& fiber() { return fibers[running]; }
Block& block() { return blocks[running / launch->threads]; }

using machine::require;

void wait_until(const int& counter, int target) {
  if (counter >= target) return;
  fiber().counter = &counter, fiber().target = target;
  if (!_setjmp(fiber().paused)) _longjmp(scheduler, 1);
}

}  // namespace

#include "hopper/tma.cpp"
#include "hopper/wgmma.cpp"

namespace {

// swapcontext makes a system call, so ucontext is used only to start a fiber on its own stack. All later switches use
// _setjmp and _longjmp.
void fiber_main() {
  if (!_setjmp(fibers.back().home)) _longjmp(scheduler, 1);
  launch->kernel(launch->arguments);
  fiber().finished = true;
  --block().running;
  _longjmp(scheduler, 1);
}

void add_fiber() {
  fibers.emplace_back().stack.reset(new char[STACK_BYTES]);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = fibers.back().stack.get(), context.uc_stack.ss_size = STACK_BYTES;
  makecontext(&context, fiber_main, 0);
  if (!_setjmp(scheduler)) setcontext(&context);
}

__attribute__((noinline)) void resume(int number, unsigned first_block) {
  running = number;
  machine::position = {int(number % launch->threads), unsigned(first_block + number / launch->threads),
                       unsigned(launch->blocks)};
  const bool started = fiber().started;
  fiber().started = true;
  if (!_setjmp(scheduler)) _longjmp(started ? fiber().paused : fiber().home, 1);
}

bool run_warp(int warp, unsigned first_block) {
  const int order = rng() % WARP;
  bool ran = false;
  for (bool moved = true; moved && !failure; ran |= moved) {
    moved = false;
    for (int lane = 0; lane < WARP && !failure; ++lane) {
      const int number = warp * WARP + (lane ^ order);
      const Fiber& next = fibers[number];
      if (next.finished || *next.counter < next.target) continue;
      resume(number, first_block);
      moved = true;
    }
  }
  return ran;
}

// Completes about half of the copies and messages in flight, and at least one.
void deliver_some() {
  std::shuffle(in_flight.begin(), in_flight.end(), rng);
  for (size_t keep = in_flight.size() / 2; in_flight.size() > keep; in_flight.pop_back()) {
    const Delivery& delivery = in_flight.back();
    if (!blocks[delivery.block].running) failure = "data arrived in a block that had exited";
    std::memcpy(delivery.to, delivery.from ? delivery.from : delivery.payload, delivery.bytes);
    if ((delivery.barrier->delivered += delivery.bytes) > 0) failure = "a barrier got more bytes than it expected";
  }
}

void run_cluster(unsigned first_block) {
  const int threads = launch->threads * launch->cluster;
  for (int number = 0; number < threads; ++number) {
    Fiber& fresh = fibers[number];
    fresh.started = fresh.finished = fresh.has_waited = false;
    fresh.copies.clear();
    fresh.counter = &ZERO;
    fresh.target = fresh.exchanges = fresh.syncs = fresh.arrivals = fresh.additions_seen = 0;
  }
  warps.assign(threads / WARP, {});
  blocks.resize(launch->cluster);
  for (Block& fresh : blocks) {
    fresh.shared.assign(launch->static_limit + launch->dynamic_bytes + GUARD_BYTES, POISON);
    fresh.arrived = 0, fresh.running = launch->threads;
  }
  in_flight.clear();
  cluster_arrived = additions = rounds = awaited_round = 0;

  std::vector<int> order(warps.size());
  std::iota(order.begin(), order.end(), 0);
  while (!failure) {
    std::shuffle(order.begin(), order.end(), rng);
    bool ran = false;
    for (int warp : order) ran |= run_warp(warp, first_block);
    if (++rounds <= awaited_round || ran || deliver_a_box()) continue;
    if (in_flight.empty()) break;
    deliver_some();
  }
  for (const Block& done : blocks) {
    if (done.running && !failure) failure = "deadlock: some threads wait for what never comes";
    if (std::count(done.shared.end() - GUARD_BYTES, done.shared.end(), POISON) != GUARD_BYTES && !failure)
      failure = "a write past the end of shared memory";
  }
  end_tma(), end_wgmma();
}

bool allowed(const void* address, int64_t bytes, int64_t Region::*permission) {
  require(fiber().has_waited || !launch->is_dependent, "a global access before the earlier kernels had finished");
  return std::any_of(launch->regions, launch->regions + launch->region_count, [&](const Region& region) {
    const int64_t offset = static_cast<const char*>(address) - region.start;
    return region.*permission && offset >= 0 && offset + bytes <= region.bytes &&
           !std::memchr(region.is_value + offset / region.element_bytes, 0, bytes / region.element_bytes);
  });
}

bool is_multiple(const void* address, int bytes) { return reinterpret_cast<uintptr_t>(address) % bytes == 0; }

TransactionBarrier* checked_barrier(void* barrier) {
  auto* checked = static_cast<TransactionBarrier*>(barrier);
  require(checked->mark == BARRIER_SET_UP, "a barrier was used before it was set up");
  return checked;
}

}  // namespace

namespace machine {

Position position;

void require(bool condition, const char* otherwise) {
  if (condition) return;
  failure = otherwise;
  _longjmp(scheduler, 1);
}

void check_load(const void* address, int bytes) {
  require(is_multiple(address, bytes), "a misaligned load");
  require(allowed(address, bytes, &Region::readable), "a load outside the inputs");
  launch->loaded += bytes, launch->vector_loaded += bytes > 4 ? bytes : 0;
}

void check_store(const void* address, int bytes) {
  require(is_multiple(address, bytes), "a misaligned store");
  require(allowed(address, bytes, &Region::writable), "a store outside the output");
  launch->stored += bytes, launch->vector_stored += bytes > 4 ? bytes : 0;
}

void wait_for_earlier_kernels() { fiber().has_waited = true; }

void start_copy(void* shared, const void* global) {
  require(is_multiple(shared, 16), "a misaligned copy");
  check_load(global, 16);
  fiber().copies.emplace_back(shared, global);
}

void finish_copies() {
  for (const auto& [to, from] : fiber().copies) std::memcpy(to, from, 16);
  fiber().copies.clear();
}

void prefetch(const void* global, unsigned bytes) {
  require(is_multiple(global, 16) && bytes % 16 == 0, "a misaligned prefetch");
  require(allowed(global, bytes, &Region::readable), "a prefetch from outside the inputs");
  launch->prefetched += bytes;
}

unsigned add_release(unsigned* counter, unsigned amount) {
  require(is_multiple(counter, 4) && allowed(counter, 4, &Region::writable), "a counter outside the scratch");
  ++additions;
  return (*counter += amount) - amount;
}

unsigned load_acquire(const unsigned* counter) {
  wait_until(additions, fiber().additions_seen + 1);
  fiber().additions_seen = additions;
  return *counter;
}

const unsigned* exchange(unsigned word) {
  Warp& warp = warps[running / WARP];
  unsigned* words = warp.words[fiber().exchanges % 2];
  words[running % WARP] = word;
  wait_until(++warp.arrived, ++fiber().exchanges * WARP);
  return words;
}

void sync_block() {
  launch->block_barriers += position.thread == 0;
  wait_until(++block().arrived, ++fiber().syncs * launch->threads);
}

void cluster_arrive() { ++cluster_arrived, ++fiber().arrivals; }

void cluster_wait() {
  require(fiber().arrivals, "a thread waited for its cluster without arriving");
  wait_until(cluster_arrived, fiber().arrivals * launch->threads * launch->cluster);
}

void* static_shared(const void* tag, int bytes) {
  const auto [entry, is_new] = static_offsets.try_emplace(tag, static_bytes);
  if (is_new) static_bytes += (bytes + 15) / 16 * 16;
  require(static_bytes <= launch->static_limit, "too much static shared memory");
  return block().shared.data() + entry->second;
}

char* dynamic_shared() { return block().shared.data() + launch->static_limit; }

void barrier_set_up(void* barrier) { *static_cast<TransactionBarrier*>(barrier) = {-NO_EXPECT_YET, BARRIER_SET_UP}; }

void barrier_expect(void* barrier, unsigned bytes) { checked_barrier(barrier)->delivered += NO_EXPECT_YET - bytes; }

void barrier_wait(void* barrier, bool cluster_scope) {
  wait_until(checked_barrier(barrier)->delivered, 0);
  require(cluster_scope || !checked_barrier(barrier)->written_by_peer,
          "a wait at CTA scope for a message from another block");
}

void bulk_load(void* shared, const void* global, unsigned bytes, void* barrier) {
  char* to = static_cast<char*>(shared);
  require(is_multiple(shared, 16) && is_multiple(global, 16) && bytes % 16 == 0, "a misaligned bulk copy");
  require(allowed(global, bytes, &Region::readable), "a bulk copy from outside the inputs");
  require(to >= dynamic_shared() && to + bytes <= dynamic_shared() + launch->dynamic_bytes,
          "a bulk copy to outside shared memory");
  launch->loaded += bytes, launch->vector_loaded += bytes;
  in_flight.push_back({int(running / launch->threads), int(bytes), to, global, {}, checked_barrier(barrier)});
}

void send_to_peer(int rank, void* slot, const void* bits, int bytes, void* barrier) {
  require(rank >= 0 && rank < launch->cluster, "a message to a block outside the cluster");
  const auto in_peer = [&](void* own) {
    return blocks[rank].shared.data() + (static_cast<char*>(own) - block().shared.data());
  };
  Delivery message{rank, bytes, in_peer(slot), nullptr, {}, checked_barrier(in_peer(barrier))};
  message.barrier->written_by_peer = true;
  std::memcpy(message.payload, bits, bytes);
  in_flight.push_back(message);
}

}  // namespace machine

// Runs one launch. Returns a description of the failure, or null on success.
extern "C" const char* emulate(Launch* requested) {
  launch = requested, failure = nullptr, static_bytes = 0;
  static_offsets.clear();
  rng.seed(launch->seed);
  while (int64_t(fibers.size()) < launch->threads * launch->cluster) add_fiber();
  std::vector<unsigned> clusters(launch->blocks / launch->cluster);
  std::iota(clusters.begin(), clusters.end(), 0);
  std::shuffle(clusters.begin(), clusters.end(), rng);
  for (unsigned cluster : clusters) {
    if (!failure) run_cluster(cluster * launch->cluster);
  }
  return failure;
}
