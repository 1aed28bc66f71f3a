// What the study's variants are made of. A row is cut into tiles, and each block owns one tile.
// The arithmetic is the library's, so the variants differ only in where values wait and in who waits for whom.
#pragma once
#include "lab/prelude.cuh"

// Packed field by field in study/tiled.py. The width and the tile are multiples of 4.
struct Job {
  const float* x;
  float* y;
  char* tables;   // three of them; each variant says what it keeps there
  u32* counters;  // zero before their first use
  i64 rows, first_row, width;
  i64 tile, tiles;  // values per tile, and tiles per row
  float eps;
};

using Chunk = Vector<float, 4>;
using Batch = Tile<4, 4>;  // the chunks that a thread has in hand, which lie THREADS apart
using Sum = Sums<1>;

// Consecutive chunks, in shared or in global memory.
template <bool SHARED> struct Stretch {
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

  // Writes f(value) in the place of each value of such a batch.
  template <class F> DEVICE void put(int first, const Batch& batch, F f) const {
    UNROLL for (int j = 0; j < 4; ++j) {
      if (j >= batch.filled) continue;
      if constexpr (SHARED) chunks[first + j * THREADS] = batch.map<float>(j, f);
      else store_global(chunks + first + j * THREADS, batch.map<float>(j, f).bits);
    }
  }
};

// One pass of a block over a stretch. The first loads start at once, so they overlap with any wait for statistics.
template <bool SHARED> class Pass {
  Stretch<SHARED> values;
  Batch batch;

 public:
  DEVICE explicit Pass(Stretch<SHARED> values) : values(values), batch(values.get(thread_index())) {}

  template <class F> DEVICE void for_each_batch(F f) {
    NO_UNROLL for (int first = thread_index(); first < values.count; batch = values.get(first += 4 * THREADS)) f(first, batch);
  }

  template <class F> DEVICE void map_to(Stretch<false> to, F f) {
    for_each_batch([&](int first, const Batch& batch) { to.put(first, batch, f); });
  }
};

// A block's tile.
struct Place {
  const Job& job;
  i64 row;
  int part;

  DEVICE explicit Place(const Job& job)
      : job(job), row(job.first_row + block_index() / u32(job.tiles)), part(block_index() % u32(job.tiles)) {}

  DEVICE Stretch<false> row_of(const float* matrix) const {
    return {reinterpret_cast<Chunk*>(const_cast<float*>(matrix) + row * job.width), int(job.width >> 2)};
  }

  DEVICE Stretch<false> tile_of(const float* matrix) const {
    const auto [chunks, count] = row_of(matrix);
    const int size = job.tile >> 2;
    return {chunks + part * size, lesser(size, count - part * size)};
  }
};

// The merge of of(first, batch) over a pass, in every thread. A kernel calls it once for each type of state.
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

// A row's part of one table, with 8 bytes for each tile.
template <class State> class Table {
  Bits<8>* slots;
  int count;

 public:
  DEVICE Table(const Job& job, int number, i64 row)
      : slots(reinterpret_cast<Bits<8>*>(job.tables) + (number * job.rows + row) * job.tiles), count(job.tiles) {}

  // Every thread of the block brings the same state.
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

  // The merge of the row's states. Each warp reads them all, four a lane at once, which spares the block a barrier.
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

  template <bool SHARED> DEVICE void write(Pass<SHARED> pass, Sum row, Stretch<false> to) const {
    pass.map_to(to, Probability({max, row.sum[0]}, scale));
  }
};
