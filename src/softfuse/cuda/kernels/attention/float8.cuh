// An 8-bit cache. TMA delivers a tile's bytes into that tile's own buffer, and a warpgroup of converters widens them in
// place, which is exact. So the consumers see the same 16-bit tiles as ever, and nothing is rounded to 8 bits.
#pragma once
#include "attention/arguments.cuh"
#include "hopper/tile.cuh"

constexpr bool CONVERTS = !IS_SAME<Stored, Element>;
constexpr int RING_CONVERTERS = WARPGROUP_WARPS / 2;  // the warps that serve each of the two streamed rings

// The 8-bit form of a tile. A panel of it holds 128 columns, and lies in the later of the two panels that it becomes.
template <int ROWS, int COLUMNS> struct ByteTile {
  using Wide = Tile<ROWS, COLUMNS>;
  static constexpr int HEIGHT = ROWS, PANELS = divide_up(Wide::PANELS, 2), BYTES = PANELS * Wide::PANEL_BYTES;

  Wide wide;

  DEVICE ByteTile from_row(int row) const { return {wide.from_row(row)}; }

  DEVICE void load(const TensorMap& map, Coordinates at, u32 barrier) const {
    UNROLL for (int p = 0; p < PANELS; ++p) {
      const Coordinates corner{p * PANEL_ROW_BYTES, at.row, at.head, at.batch};
      tma_load(wide.address + home_of(p) * Wide::PANEL_BYTES, map, corner, barrier);
    }
  }

  // Widens every RING_CONVERTERS-th group of 8 rows, from this one on. The 8 lanes that access shared memory together
  // take one row each, so the swizzle keeps them in different banks.
  DEVICE void widen(int first_group) const {
    constexpr int CHUNKS = COLUMNS / CHUNK_BYTES, AT_ONCE = WARP_THREADS / SWIZZLE_ROWS;
    constexpr int ROUNDS = divide_up(CHUNKS, AT_ONCE);
    const int row = lane_index() % SWIZZLE_ROWS, first_chunk = lane_index() / SWIZZLE_ROWS;
    NO_UNROLL for (int group = first_group; group < ROWS / SWIZZLE_ROWS; group += RING_CONVERTERS) {
      const Wide rows = wide.from_row(group * SWIZZLE_ROWS);
      Bits<CHUNK_BYTES> bytes[ROUNDS];
      UNROLL for (int n = 0; n < ROUNDS; ++n) {
        const int panel = n * AT_ONCE / Wide::PANEL_CHUNKS, within = n * AT_ONCE % Wide::PANEL_CHUNKS + first_chunk;
        bytes[n] = load_tile_bits<CHUNK_BYTES>(rows.chunk(row, within) + home_of(panel) * Wide::PANEL_BYTES);
      }
      sync_warp();
      UNROLL for (int half = 0; half < 2 * ROUNDS; ++half) {
        Bits<CHUNK_BYTES> values;
        UNROLL for (int w = 0; w < values.WORDS; ++w)
          values.word[w] = widened(bytes[half / 2].word[half % 2 * 2 + w / 2] >> w % 2 * 16);
        store_tile_bits(rows.chunk(row, 2 * first_chunk + half % 2) + half / 2 * Wide::PANEL_BYTES, values);
      }
    }
  }

 private:
  DEVICE static constexpr int home_of(int panel) { return lesser(2 * panel + 1, Wide::PANELS - 1); }

  template <class T = Stored> DEVICE static u32 widened(u16 pair) {
    const u32 halves = to_halves(T{}, pair);
    return IS_SAME<Element, Half> ? halves : pack(Element{}, unpack(Half{}, halves, 0), unpack(Half{}, halves, 1));
  }
};

// A tile in the form in which the cache stores it.
template <int ROWS, int COLUMNS> DEVICE auto as_stored(Tile<ROWS, COLUMNS> tile) {
  if constexpr (CONVERTS) return ByteTile<ROWS, COLUMNS>{tile};
  else return tile;
}
