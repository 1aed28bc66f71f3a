// The building blocks of the study's variants. A row is cut into tiles, and each block owns one tile.
// The arithmetic is the library's, so the variants differ only in where they keep values and how blocks synchronise.
#pragma once
#include "lab/prelude.cuh"

// The argument of every kernel, which study/tiled.py packs field by field.
// The width and the tile are multiples of 4.
struct Job {
  const float* x;
  float* y;
  char* tables;   // three tables of states; each variant says what it keeps in them
  u32* counters;  // the barriers' counters, which must be zero before their first use
  i64 rows, first_row, width;
  i64 tile, tiles;  // values per tile, and tiles per row
  float eps;
};

using Chunk = Vector<float, 4>;
using Batch = Tile<4, 4>;  // the four chunks that a thread holds at once, which are THREADS chunks apart
using Sum = Sums<1>;

// A contiguous range of chunks, in shared or in global memory.
template <bool SHARED> struct ChunkSpan {
  Chunk* chunks;
  int count;

  // The batch that starts at chunk `first`. It may be short, or empty.
  DEVICE Batch get(int first) const {
    Batch batch;
    batch.filled = lesser(divide_up<u32>(greater(count - first, 0), THREADS), 4u);
    UNROLL for (int j = 0; j < 4; ++j) {
      const Chunk* chunk = chunks + first + j * THREADS;
      batch.chunks<0>()[j] = j >= batch.filled ? Chunk{} : SHARED ? *chunk : Chunk{load_global<16>(chunk)};
    }
    return batch;
  }

  // Stores f(value) for each value of `batch`, at the positions that get(first) reads.
  template <class F> DEVICE void put(int first, const Batch& batch, F f) const {
    UNROLL for (int j = 0; j < 4; ++j) {
      if (j >= batch.filled) continue;
      if constexpr (SHARED) chunks[first + j * THREADS] = batch.map<float>(j, f);
      else store_global(chunks + first + j * THREADS, batch.map<float>(j, f).bits);
    }
  }
};

// One pass of a block over a ChunkSpan. The constructor issues the first loads, to overlap them with a wait for states.
template <bool SHARED> class Pass {
  ChunkSpan<SHARED> values;
  Batch batch;

 public:
  DEVICE explicit Pass(ChunkSpan<SHARED> values) : values(values), batch(values.get(thread_index())) {}

  template <class F> DEVICE void for_each_batch(F f) {
    NO_UNROLL for (int first = thread_index(); first < values.count; batch = values.get(first += 4 * THREADS)) f(first, batch);
  }

  template <class F> DEVICE void map_to(ChunkSpan<false> to, F f) {
    for_each_batch([&](int first, const Batch& batch) { to.put(first, batch, f); });
  }
};

// The position of this block's tile: its row, and its index within that row.
struct Place {
  const Job& job;
  i64 row;
  int part;

  DEVICE explicit Place(const Job& job)
      : job(job), row(job.first_row + block_index() / u32(job.tiles)), part(block_index() % u32(job.tiles)) {}

  DEVICE ChunkSpan<false> row_of(const float* matrix) const {
    return {reinterpret_cast<Chunk*>(const_cast<float*>(matrix) + row * job.width), int(job.width >> 2)};
  }

  DEVICE ChunkSpan<false> tile_of(const float* matrix) const {
    const auto [chunks, count] = row_of(matrix);
    const int size = job.tile >> 2;
    return {chunks + part * size, lesser(size, count - part * size)};
  }
};

// A block-wide reduction: merges the state `of(first, batch)` of every batch in a pass, and returns the result to
// every thread. A kernel may call it only once per type of state, as nothing guards the reuse of its shared memory.
template <class State, bool SHARED, class Of> DEVICE State reduce(Pass<SHARED> pass, Of of) {
  State state = State::empty();
  pass.for_each_batch([&](int first, const Batch& batch) { state = state.merge(of(first, batch)); });

  struct Slots { State of[THREADS / 32]; };
  State* slot = block_shared<Slots>().of;
  const int lane = thread_index() % 32;
  state = state.across(Warp{});
  if (lane == 0) slot[thread_index() / 32] = state;
  sync_block();
  return (lane < THREADS / 32 ? slot[lane] : State::empty()).across(Warp{});
}

// One row's slots in a table of states in global memory, with 8 bytes for each tile.
template <class State> class Table {
  Bits<8>* slots;
  int count;

 public:
  DEVICE Table(const Job& job, int number, i64 row)
      : slots(reinterpret_cast<Bits<8>*>(job.tables) + (number * job.rows + row) * job.tiles), count(job.tiles) {}

  // Thread 0 stores the state. Every thread of the block must pass the same one.
  DEVICE void leave(int slot, State state) const {
    Bits<sizeof(State)> bits;
    memcpy(&bits, &state, sizeof(State));
    if (thread_index() == 0) store_global(slots + slot, bits);
  }

  DEVICE State at(int slot) const {
    const auto bits = load_global<sizeof(State)>(slots + slot);
    State state;
    memcpy(&state, &bits, sizeof(State));
    return state;
  }

  // The merge of the row's states. Each warp reads them all, four per lane at a time, which avoids a block barrier.
  DEVICE State merged() const {
    State state = State::empty();
    NO_UNROLL for (int first = thread_index() % 32; first < count; first += 4 * 32) {
      State found[4];
      UNROLL for (int j = 0; j < 4; ++j) found[j] = first + 32 * j < count ? at(first + 32 * j) : State::empty();
      UNROLL for (int j = 0; j < 4; ++j) state = state.merge(found[j]);
    }
    return state.across(Warp{});
  }
};

// The first pass: a maximum and a sum of squares.
DEVICE SquaresState squares_of(Pass<false> pass) {
  return reduce<SquaresState>(pass, [](int, const Batch& batch) { return SquaresState::of(batch); });
}

// The second and third passes, which need the result of the first over the whole row.
class Scaled {
  float max, scale;

 public:
  DEVICE Scaled(const Job& job, SquaresState row) : max(row.max), scale(row.inverse_rms(job.width, job.eps)) {}

  template <bool SHARED> DEVICE Sum sum_of(Pass<SHARED> pass) const {
    const auto add = [&](Sum& total, float x) { total.sum[0] += fast_exp2((x - max) * (scale * LOG2_E)); };
    return reduce<Sum>(pass, [&](int, const Batch& batch) { return batch.fold(Sum::empty(), add); });
  }

  template <bool SHARED> DEVICE void write(Pass<SHARED> pass, Sum row, ChunkSpan<false> to) const {
    pass.map_to(to, Probability({max, row.sum[0]}, scale));
  }
};
