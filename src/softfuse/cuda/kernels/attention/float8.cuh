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

  // Widens one converter's share of the rows, in groups of 8. The 8 lanes that access shared memory together take one
  // row each, so the swizzle keeps them in different banks. A lane widens one chunk of its row for each wide panel.
  DEVICE void widen(int converter) const {
    constexpr int SHARE = ROWS / RING_CONVERTERS, LANE_CHUNKS = WARP_THREADS / SWIZZLE_ROWS;
    constexpr int GROUPS = Wide::PANELS > 2 ? 1 : 2;  // at once, to hide the latency of their loads
    static_assert(SHARE % (GROUPS * SWIZZLE_ROWS) == 0);
    const int row = lane_index() % SWIZZLE_ROWS, chunk = lane_index() / SWIZZLE_ROWS;
    const Wide share = wide.from_row(converter * SHARE);
    NO_UNROLL for (int first = 0; first < SHARE; first += GROUPS * SWIZZLE_ROWS) {
      const auto rows = [&](int n) { return share.from_row(first + n / Wide::PANELS * SWIZZLE_ROWS); };
      Bits<CHUNK_BYTES> bytes[GROUPS * Wide::PANELS];
      UNROLL for (int n = 0; n < GROUPS * Wide::PANELS; ++n) {
        const int p = n % Wide::PANELS;
        const u32 address = rows(n).chunk(row, p % 2 * LANE_CHUNKS + chunk) + home_of(p / 2) * Wide::PANEL_BYTES;
        bytes[n] = load_tile_bits<CHUNK_BYTES>(address);
      }
      sync_warp();
      UNROLL for (int n = 0; n < GROUPS * Wide::PANELS; ++n) {
        UNROLL for (int half = 0; half < 2; ++half) {
          Bits<CHUNK_BYTES> values;
          UNROLL for (int w = 0; w < values.WORDS; ++w)
            values.word[w] = widened(bytes[n].word[2 * half + w / 2] >> w % 2 * 16);
          store_tile_bits(rows(n).chunk(row, 2 * chunk + half) + n % Wide::PANELS * Wide::PANEL_BYTES, values);
        }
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
