// `RowMemory`: the loads and stores of one row of every operand.
//
// A row is cut into a head, a body and a tail. The body is whole chunks, and starts where the first input reaches a
// 16-byte boundary. The head and the tail (together, the edge) move one value at a time, so no access falls outside the
// row. Causality or a length may mask out the end of a row, and an ignored token or a row mask all of it. Only the
// `kept` values are then cut up and read, and `fill_masked` writes the rest of the output.
#pragma once
#include "rows/dense.cuh"
#include "rows/tile.cuh"

constexpr int OUTPUT = OPERANDS - 1;

constexpr int GRANULE = CHUNK > 1 ? 16 / sizeof(Element<0>) : 1;  // the body's length is a multiple of this
constexpr int EDGE_PER_LANE = greater(1, divide_up((int(HEAD) + int(TAIL)) * (GRANULE - 1), LANES));

// A thread's chunks in a tile lie LANES apart, so that a warp's accesses coalesce.
using BodyTile = Tile<CHUNKS, CHUNK>;
using EdgeTile = Tile<EDGE_PER_LANE, 1>;
constexpr int TILE_SPAN = CHUNKS * LANES;

// Counts how many of first, first + LANES, ... lie below `end`. The result may be negative or exceed `limit`, and is
// valid only in the test `j < count`, for j from 0 to limit - 1.
template <class T> DEVICE int count_below(T end, T first, int limit) {
  // This is on the critical path to the first load, so it clamps only where it has to.
  if constexpr (sizeof(T) == 4 && LANES == next_power_of_two(LANES)) return (end - first + LANES - 1) >> log_two(LANES);
  else return u32(lesser<T>(greater<T>(end - first, 0), limit * LANES) + LANES - 1) / LANES;
}

// With `last_use`, which must be a compile-time constant, a whole vector is loaded as evict-first.
template <int BYTES> DEVICE Bits<BYTES> load_chunk(const void* from, bool last_use) {
  if constexpr (BYTES == 16) return last_use ? load_evict_first(from) : load_global<BYTES>(from);
  else return load_global<BYTES>(from);
}

class RowMemory {
  const Arguments& arguments;
  i64 offset[OPERANDS];
  int compact_offset;  // with COMPACT, this replaces `offset` for every operand that is not per-row
  int lane, head, edge;
  Index body, kept;  // lengths, in values
  bool exists, last_use;

 public:
  Index begin, end;  // the range of chunks that this block owns

  // `last_use` must be a compile-time constant. It marks this row's vector accesses as evict-first, which leaves the L2
  // cache to the data that is still to be read again.
  DEVICE RowMemory(const Arguments& arguments, Place place, bool last_use = false)
      : arguments(arguments), offset{}, lane(place.lane), last_use(last_use) {
    i64 query = 0;
    for_each_batch_index(arguments, place.row, [&](int d, i64 index) {
      UNROLL for (int i = 0; i < OPERANDS; ++i) offset[i] += index * arguments.stride[i][d];
      if constexpr (CAUSAL) query += index * arguments.drops.query_stride[d];
    });
    compact_offset = u32(place.row) * u32(arguments.width);
    exists = THREADS == LANES || (COMPACT ? u32(place.row) < u32(arguments.rows) : place.row < arguments.rows);
    wait_for_earlier_kernels();
    fill_stages(arguments, RowInputs{});
    kept = exists ? count_kept(query) : 0;
    head = HEAD ? lesser<Index>(to_boundary<GRANULE>(value<0>(0)), kept) : 0;
    body = (kept - head) & -GRANULE;
    edge = place.part == 0 ? kept - body : 0;
    begin = place.part * share();
    end = COMPACT ? u32(body) / CHUNK : lesser<Index>(begin + share(), u64(body) / CHUNK);
  }

  // The number of chunks per block. Unlike end - begin, it is the same for all the rows in a warp.
  DEVICE Index share() const { return HOLD == Hold::registers ? TILE_SPAN : arguments.share; }

  template <int I> DEVICE i64 step_of() const {
    constexpr Access ACCESS = Operand<I>::ACCESS;
    return ACCESS == Access::aligned || ACCESS == Access::shifted || ACCESS == Access::staged ? 1 : arguments.step[I];
  }

  template <int I> DEVICE Element<I>* value(Index position) const {
    if constexpr (STAGED<I>) return Stage<I>(arguments).row() + position;
    else if constexpr (COMPACT && Operand<I>::ACCESS != Access::per_row) return data<I>() + (compact_offset + position);
    else return data<I>() + offset[I] + position * step_of<I>();
  }

  template <int I> DEVICE Element<I>* chunk(Index number) const { return value<I>(head + number * CHUNK); }

  DEVICE bool keeps(i64 position) const { return u64(position) < u64(kept); }

  // Loads one value of input I. Returns 0 for a row past the end of the batch.
  template <int I> DEVICE float load_float(Index position = 0) const {
    return exists ? Vector<Element<I>, 1>{load_value<I>(value<I>(position))}[0] : 0.f;
  }

  template <int I> DEVICE i64 load_integer() const {
    Element<I> number = 0;
    if (exists) {
      const auto bits = load_global<sizeof(number)>(value<I>(0));
      memcpy(&number, &bits, sizeof(number));
    }
    return number;
  }

  // Returns this thread's part of the tile that starts at chunk `start`, with its chunk count set but no values loaded.
  DEVICE BodyTile blank_tile(Index start) const {
    BodyTile tile;
    tile.filled = count_below<Index>(end, start + lane, CHUNKS);
    tile.sure = SURE_CHUNKS;
    return tile;
  }

  template <int... I> DEVICE BodyTile load_tile(Index start, Indices<I...>) const {
    BodyTile tile = blank_tile(start);
    (load_input<I>(tile, start), ...);
    return tile;
  }

  template <int I> DEVICE void load_input(BodyTile& tile, Index start) const {
    using Chunk = Vector<Element<I>, CHUNK>;
    auto& chunks = tile.chunks<I>();
    const Element<I>* first = chunk<I>(start + lane);
    if constexpr (Operand<I>::ACCESS == Access::shifted) {
      // The aligned vectors around the body's first and last chunks may reach outside the row, so those two chunks are
      // gathered value by value.
      const auto inner = [&](int j) { return u64(start + lane + j * LANES - 1) < u64(greater<Index>(body / CHUNK - 2, 0)); };
      const int skip = (CHUNK - to_boundary<CHUNK>(first)) % CHUNK;
      UNROLL for (int j = 0; j < CHUNKS; ++j) {
        Chunk low{}, high{};
        if (tile.has(j) && inner(j)) {
          low.bits = load_global<Chunk::BYTES>(first + j * LANES * CHUNK - skip);
          high.bits = load_global<Chunk::BYTES>(first + j * LANES * CHUNK - skip + CHUNK);
        }
        chunks[j] = Chunk::splice(low, high, skip);
      }
      UNROLL for (int j = 0; j < CHUNKS; ++j) {
        if (tile.has(j) && !inner(j)) chunks[j] = gather(first + j * LANES * CHUNK, 1);
      }
    } else if constexpr (Operand<I>::ACCESS == Access::paired) {
      const i64 step = step_of<I>();
      first = pair_start(first, step);
      UNROLL for (int j = 0; j < CHUNKS; ++j, first += LANES * CHUNK * step) {
        chunks[j] = {};
        if (!tile.has(j)) continue;
        UNROLL for (int w = 0; w < Chunk::WORDS; ++w) chunks[j].bits.word[w] = load_global<4>(first + 2 * w * step).word[0];
      }
      UNROLL for (int j = 0; j < CHUNKS; ++j) chunks[j] = transpose_pairs(chunks[j]);
    } else if constexpr (COMPACT && CHUNK == 1) {
      // A thread that has no value to load reads the tensor's first element instead, which is faster than a branch.
      UNROLL for (int j = 0; j < CHUNKS; ++j) {
        chunks[j].bits = load_value<I>(data<I>() + (tile.has(j) ? u32(compact_offset + lane + j * LANES) : 0));
      }
    } else {
      const i64 step = step_of<I>();
      UNROLL for (int j = 0; j < CHUNKS; ++j, first += LANES * CHUNK * step) {
        chunks[j] = {};
        if (!tile.has(j)) continue;
        if constexpr (Operand<I>::ACCESS == Access::aligned) chunks[j].bits = load_chunk<Chunk::BYTES>(first, last_use);
        else if constexpr (STAGED<I>) chunks[j].bits = load_value<I>(first);
        else chunks[j] = gather(first, step);
      }
    }
  }

  // Stores f(is_marked, one value of each input) at every position of the tile, where is_marked is true at the row's
  // position `marked`. All lanes of the warp must call this together.
  template <class Body, class F> DEVICE void store_tile(const Body& tile, Index start, i64 marked, F f) const {
    using T = Element<OUTPUT>;
    const int mark = lesser<u64>(marked - head - i64(start + lane) * CHUNK, TILE_SPAN * CHUNK);
    const auto results = [&](int j) { return tile.template map_marked<T>(j, mark - j * LANES * CHUNK, f); };
    constexpr Access ACCESS = Operand<OUTPUT>::ACCESS;
    const i64 step = step_of<OUTPUT>();
    T* to = chunk<OUTPUT>(start + lane);
    if constexpr (ACCESS == Access::paired) to = pair_start(to, step);
    UNROLL for (int j = 0; j < CHUNKS; ++j, to += LANES * CHUNK * step) {
      if constexpr (ACCESS == Access::shifted) {
        store_shifted(to, results(j), tile.has(j), start + lane + j * LANES + 1 == end);
      } else if constexpr (ACCESS == Access::paired) {
        const auto pairs = transpose_pairs(results(j));
        if (!tile.has(j)) continue;
        UNROLL for (int w = 0; w < pairs.WORDS; ++w) store_global(to + 2 * w * step, Bits<4>{{pairs.bits.word[w]}});
      } else if (tile.has(j)) {
        const auto values = results(j);
        if constexpr (ACCESS == Access::aligned) store_chunk(to, values.bits);
        else UNROLL for (int i = 0; i < CHUNK; ++i) store_output(to + i * step, values.element(i));
      }
    }
  }

  template <int... I> DEVICE EdgeTile load_edge(Indices<I...>) const {
    EdgeTile tile{};
    tile.filled = count_below(edge, lane, EDGE_PER_LANE);
    UNROLL for (int j = 0; j < EDGE_PER_LANE; ++j) {
      if (tile.has(j)) ((tile.chunks<I>()[j].bits = load_value<I>(value<I>(edge_position(j)))), ...);
    }
    return tile;
  }

  template <class Edge, class F> DEVICE void store_edge(const Edge& tile, i64 marked, F f) const {
    UNROLL for (int j = 0; j < EDGE_PER_LANE; ++j) {
      if (!tile.has(j)) continue;
      const Index position = edge_position(j);
      store_output(value<OUTPUT>(position), tile.template map_marked<Element<OUTPUT>>(j, position == marked ? 0 : -1, f).bits);
    }
  }

  // Writes `filler` to the masked-out end of the row. `team` threads share the work, and this one has index `nth`.
  DEVICE void fill_masked(float filler, Index nth, Index team) const {
    using T = Element<OUTPUT>;
    constexpr Access ACCESS = Operand<OUTPUT>::ACCESS;
    constexpr int N = ACCESS == Access::aligned || ACCESS == Access::shifted ? 16 / sizeof(T) : 1;
    float values[N];
    UNROLL for (float& each : values) each = filler;
    const auto vector = Vector<T, N>::of(values);

    const Index width = exists ? arguments.width : 0;
    const Index before = lesser<Index>(to_boundary<N>(value<OUTPUT>(kept)), width - kept);
    const Index whole = (width - kept - before) & -N;
    NO_UNROLL for (Index i = nth * N; i < whole; i += team * N) store_output(value<OUTPUT>(kept + before + i), vector.bits);
    NO_UNROLL for (Index i = nth; i < width - kept - whole; i += team)
      store_output(value<OUTPUT>(kept + (i < before ? i : whole + i)), vector.element(0));
  }

 private:
  template <int I> DEVICE Element<I>* data() const { return reinterpret_cast<Element<I>*>(arguments.data[I]); }

  template <int L = LENGTHS, int T = TOKEN, int M = ROW_MASK> DEVICE Index count_kept(i64 query) const {
    i64 count = arguments.width;
    if constexpr (CAUSAL) count = lesser(count, query + arguments.drops.diagonal);
    if constexpr (L >= 0) count = lesser(count, load_integer<L>());
    if constexpr (IGNORES && T >= 0) count = load_integer<T>() == arguments.drops.ignore_index ? 0 : count;
    if constexpr (M >= 0) count = load_float<M>() == 0.f ? 0 : count;
    return CAUSAL || L >= 0 ? greater<i64>(count, 0) : count;
  }

  template <int BYTES> DEVICE void store_chunk(void* to, const Bits<BYTES>& bits) const {
    if constexpr (BYTES == 16) last_use ? store_evict_first(to, bits) : store_global(to, bits);
    else store_global(to, bits);
  }

  template <int I> DEVICE static Bits<sizeof(Element<I>)> load_value(const Element<I>* from) {
    if constexpr (STAGED<I>) return Stage<I>::read(from);
    else return load_global<sizeof(Element<I>)>(from);
  }

  template <int BYTES, int I = OUTPUT> DEVICE static void store_output(Element<OUTPUT>* to, const Bits<BYTES>& bits) {
    if constexpr (STAGED<I>) Stage<I>::write(to, bits);
    else store_global(to, bits);
  }

  DEVICE Index edge_position(int j) const {
    const int nth = lane + j * LANES;
    return nth < head ? nth : body + nth;
  }

  template <class T> DEVICE static Vector<T, CHUNK> gather(const T* from, i64 step) {
    Vector<T, CHUNK> values;
    UNROLL for (int i = 0; i < CHUNK; ++i) values.append(i, load_global<sizeof(T)>(from + i * step));
    return values;
  }

  // With Access::paired, two threads with neighbouring rows cooperate: the even thread moves the even positions of both
  // rows, and the odd thread moves the odd positions. Returns the address of this thread's first word.
  template <class T> DEVICE static T* pair_start(T* own, i64 step) { return own + thread_index() % 2u * (step - 1); }

  // Converts words that span two rows into words that span two positions of one row, or the reverse.
  template <class T> DEVICE static Vector<T, CHUNK> transpose_pairs(Vector<T, CHUNK> values) {
    const u32 choice = thread_index() % 2u ? 0x3276 : 0x5410;
    UNROLL for (u32& word : values.bits.word) word = pick_bytes(word, shuffle_xor(word, 1), choice);
    return values;
  }

  // Stores a misaligned chunk. Each lane writes the aligned vector that starts in its own chunk and ends in the next
  // lane's. The first and last lanes of a run of consecutive chunks write the leftover values one at a time.
  template <class T> DEVICE void store_shifted(T* to, Vector<T, CHUNK> own, bool exists, bool ends_share) const {
    constexpr int RUN = lesser(LANES, 32);
    Vector<T, CHUNK> next;
    UNROLL for (int w = 0; w < next.WORDS; ++w) next.bits.word[w] = shuffle_from_next(own.bits.word[w]);
    if (!exists) return;
    const int skip = to_boundary<CHUNK>(to);
    const bool first = lane % RUN == 0, last = lane % RUN == RUN - 1 || ends_share;
    if (!last) store_global(to + skip, own.splice(own, next, skip).bits);
    const u32 before = (1u << skip) - 1, left_over = (first ? before : 0) | (last ? ~before : 0);
    UNROLL for (int i = 0; i < CHUNK; ++i) {
      if (left_over >> i & 1) store_global(to + i, own.element(i));
    }
  }
};
