// Part of machine.cpp: barriers, TMA, and a record of who is using each 16 bytes of shared memory. The kernels repair
// NaN, so a race must fail the launch by itself: poisoned data would not show.
#include "hopper/machine.h"

namespace {

constexpr unsigned SHARED_BASE = 1024, CHUNK = 16;
constexpr int RANK = 4;
// In a cluster, the address of a block's own shared memory has the block's rank in its high bits.
constexpr unsigned BLOCK_SPAN = 1 << 24;

struct Chunk {
  int loads, async_reads;  // in flight
  int writer, fences;      // the last thread to store here, plus 1, and how often it had fenced by then
};

struct Mbarrier {
  int arrivals, missing, bytes, phase;
};

struct NamedBarrier {
  int arrived, phase;
};

// Mirrored in __init__.py. Dims are innermost first.
struct Map {
  char* start;
  int64_t element_bytes, is_swizzled, is_readable, is_writable, sizes[RANK], strides[RANK - 1], columns, rows;
  int64_t layers;
};

struct Box {
  Map map;
  int at[RANK];
  unsigned address, barrier;
  int group, rank;
  std::vector<char> data;  // of a store that has read its shared memory

  unsigned bytes() const { return map.layers * map.rows * map.columns * map.element_bytes; }
};

struct Stores {
  std::deque<Box> unread;
  std::vector<Box> unwritten;
  int groups;
};

std::vector<Chunk> chunks;
std::vector<int> fences;
std::map<std::pair<int, unsigned>, Mbarrier> mbarriers;  // by rank and address
std::map<std::pair<int, int>, NamedBarrier> named_barriers;
std::vector<Box> loads;
std::map<int, Stores> stores;

int own_rank() { return running / launch->threads; }
int cluster_threads() { return launch->threads * launch->cluster; }

int checked_rank(int rank) {
  rank = rank == machine::OWN ? own_rank() : rank;
  require(rank >= 0 && rank < launch->cluster, "a message to a block outside the cluster");
  require(blocks[rank].running, "a message to a block that had exited");
  return rank;
}

char* shared_at(unsigned address, int rank = own_rank()) {
  return blocks[rank].shared.data() + launch->static_limit + (address % BLOCK_SPAN - SHARED_BASE);
}

unsigned swizzled(unsigned address) { return address ^ (address >> 7 & 7) << 4; }

Chunk& chunk_at(unsigned address, int rank = own_rank()) {
  address %= BLOCK_SPAN;
  require(address >= SHARED_BASE && address - SHARED_BASE < launch->dynamic_bytes, "an address outside shared memory");
  if (chunks.empty())
    chunks.resize(launch->cluster * launch->dynamic_bytes / CHUNK), fences.assign(cluster_threads(), 0);
  return chunks[(rank * launch->dynamic_bytes + address - SHARED_BASE) / CHUNK];
}

void check_fenced(const Chunk& chunk) {
  require(!chunk.writer || fences[chunk.writer - 1] > chunk.fences, "TMA or wgmma met a store that had no proxy fence");
}

void check_readable(const Chunk& chunk) { require(!chunk.loads, "a read of a tile that TMA has yet to deliver"); }

void check_writable(const Chunk& chunk) {
  require(!chunk.loads && !chunk.async_reads, "a buffer was overwritten while it was in use");
}

void start_async_read(unsigned address) {
  Chunk& chunk = chunk_at(address);
  check_readable(chunk), check_fenced(chunk);
  ++chunk.async_reads;
}

Mbarrier& mbarrier_at(unsigned address, int rank = own_rank()) {
  const auto found = mbarriers.find({rank, address % BLOCK_SPAN});
  require(found != mbarriers.end(), "a barrier was used before it was set up");
  return found->second;
}

void try_to_complete(Mbarrier& barrier) {
  if (!barrier.missing && !barrier.bytes) ++barrier.phase, barrier.missing = barrier.arrivals;
}

Box box_of(const void* map, const int* coordinates, unsigned address) {
  require(fiber().has_waited || !launch->is_dependent, "a global access before the earlier kernels had finished");
  Box box{*static_cast<const Map*>(map), {}, address};
  std::copy_n(coordinates, RANK, box.at);
  require(box.map.start, "a tensor map that the host did not fill in");
  require(address % 128 == 0, "a misaligned TMA box");
  require(box.at[0] * box.map.element_bytes % CHUNK == 0, "a TMA box that starts off a 16-byte boundary");
  return box;
}

// Calls move(offset, global, bytes) for each chunk of the box, where the first `bytes` of it lie inside the tensor.
// The swizzle follows the address in shared memory, not the offset in the box.
template <class Move> void each_chunk(const Box& box, Move move) {
  const Map& map = box.map;
  const int64_t row_bytes = map.columns * map.element_bytes;
  for (unsigned offset = 0; offset < box.bytes(); offset += CHUNK) {
    const int64_t row = offset / row_bytes;
    const int64_t at[RANK] = {box.at[0] + offset % row_bytes / map.element_bytes, box.at[1] + row % map.rows,
                              box.at[2] + row / map.rows, box.at[3]};
    int64_t bytes = std::min<int64_t>((map.sizes[0] - at[0]) * map.element_bytes, CHUNK), place = 0;
    for (int dim = 0; dim < RANK; ++dim) {
      if (at[dim] < 0 || at[dim] >= map.sizes[dim]) bytes = 0;
      place += at[dim] * (dim ? map.strides[dim - 1] : map.element_bytes);
    }
    move(map.is_swizzled ? swizzled(box.address + offset) - box.address : offset, map.start + place, bytes);
  }
}

// Lands one load, so that a kernel cannot count on two arriving together. Returns false if there is none.
bool deliver_a_box() {
  if (loads.empty()) return false;
  std::swap(loads[rng() % loads.size()], loads.back());
  const Box& box = loads.back();
  if (!blocks[box.rank].running) failure = "data arrived in a block that had exited";
  each_chunk(box, [&](unsigned offset, const char* global, int bytes) {
    std::memcpy(std::memset(shared_at(box.address + offset, box.rank), 0, CHUNK), global, bytes);
    --chunk_at(box.address + offset, box.rank).loads, launch->loaded += bytes;
  });
  Mbarrier& barrier = mbarrier_at(box.barrier, box.rank);
  barrier.bytes -= box.bytes();
  try_to_complete(barrier);
  loads.pop_back();
  return true;
}

void write_in_any_order(std::vector<Box>& boxes) {
  std::shuffle(boxes.begin(), boxes.end(), rng);
  for (const Box& box : boxes) {
    each_chunk(box, [&](unsigned offset, char* global, int bytes) {
      std::memcpy(global, &box.data[offset], bytes), launch->stored += bytes;
    });
  }
  boxes.clear();
}

void end_tma() {
  for (auto& [thread, own] : stores) {
    if (!own.unread.empty() && !failure) failure = "a block exited while TMA was reading its shared memory";
    write_in_any_order(own.unwritten);
  }
  chunks.clear(), mbarriers.clear(), named_barriers.clear(), loads.clear(), stores.clear();
}

}  // namespace

namespace machine {

unsigned shared_address(const void* pointer) {
  return static_cast<const char*>(pointer) - dynamic_shared() + SHARED_BASE + own_rank() * BLOCK_SPAN;
}

const void* tile_to_read(unsigned address, int bytes) {
  require(address % bytes == 0, "a misaligned load from shared memory");
  check_readable(chunk_at(address));
  return shared_at(address);
}

void* tile_to_write(unsigned address, int bytes) {
  require(address % bytes == 0, "a misaligned store to shared memory");
  Chunk& chunk = chunk_at(address);
  check_writable(chunk);
  chunk.writer = running + 1, chunk.fences = fences[running];
  return shared_at(address);
}

void fence_async_proxy() {
  if (!chunks.empty()) ++fences[running];
}

void named_barrier(int name, int threads, bool waits) {
  require(name > 0 && name < 16, "a named barrier that does not exist");
  NamedBarrier& barrier = named_barriers[{own_rank(), name}];
  const int phase = barrier.phase;
  exchange(0);
  if (running % WARP == 0 && (barrier.arrived += WARP) == threads) barrier.arrived = 0, ++barrier.phase;
  if (waits) wait_until(barrier.phase, phase + 1);
}

void mbarrier_init(unsigned barrier, int arrivals) {
  mbarriers[{own_rank(), barrier % BLOCK_SPAN}] = {arrivals, arrivals};
}

void mbarrier_arrive(unsigned address, unsigned expected_bytes, int rank) {
  Mbarrier& barrier = mbarrier_at(address, checked_rank(rank));
  require(barrier.missing > 0, "a barrier got more arrivals than it expected");
  --barrier.missing, barrier.bytes += expected_bytes;
  try_to_complete(barrier);
}

void mbarrier_wait(unsigned address, unsigned parity) {
  const Mbarrier& barrier = mbarrier_at(address);
  while (barrier.phase % 2 == parity) wait_until(barrier.phase, barrier.phase + 1);
}

void tma_load(unsigned to, const void* map, const int* coordinates, unsigned barrier, int rank) {
  Box box = box_of(map, coordinates, to);
  require(box.map.is_readable, "a load outside the inputs");
  mbarrier_at(box.barrier = barrier, box.rank = checked_rank(rank));
  for (unsigned offset = 0; offset < box.bytes(); offset += CHUNK) {
    Chunk& chunk = chunk_at(to + offset, box.rank);
    check_writable(chunk), check_fenced(chunk);
    ++chunk.loads;
  }
  loads.push_back(box);
}

void tma_store(const void* map, const int* coordinates, unsigned from) {
  Box box = box_of(map, coordinates, from);
  require(box.map.is_writable, "a store outside the output");
  require(*std::min_element(box.at, box.at + RANK) >= 0, "a TMA store at a negative coordinate");
  for (unsigned offset = 0; offset < box.bytes(); offset += CHUNK) start_async_read(from + offset);
  box.group = stores[running].groups;
  stores[running].unread.push_back(box);
}

void tma_commit() { ++stores[running].groups; }

void tma_wait_read(int pending) {
  Stores& own = stores[running];
  for (; !own.unread.empty() && own.unread.front().group < own.groups - pending; own.unread.pop_front()) {
    Box& box = own.unwritten.emplace_back(own.unread.front());
    box.data.assign(shared_at(box.address), shared_at(box.address) + box.bytes());
    for (unsigned offset = 0; offset < box.bytes(); offset += CHUNK) --chunk_at(box.address + offset).async_reads;
  }
}

void tma_wait_written() {
  tma_wait_read(0);
  write_in_any_order(stores[running].unwritten);
}

}  // namespace machine
