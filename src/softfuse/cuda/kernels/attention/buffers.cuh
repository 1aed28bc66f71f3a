// A block's shared memory: three rings of tiles, the scheduler's queue, and each warp's way out.
//
// A `Pass` is a struct of constants: `Tiling` in cuda/attention/tuning.py describes them.
#pragma once
#include "attention/float8.cuh"
#include "attention/scores.cuh"
#include "hopper/staging.cuh"

template <class Pass> struct Buffers {
  static constexpr int WARPS = Pass::WARPGROUPS * WARPGROUP_WARPS;
  using OwnQk = Tile<Pass::BLOCK_M, DIM>;
  using OwnVo = Tile<Pass::BLOCK_M, Pass::GIVES_QK ? VALUE_DIM : 0>;
  using Qk = Tile<Pass::BLOCK_N, DIM>;
  using Vo = Tile<Pass::BLOCK_N, VALUE_DIM>;
  using WarpStaging = Staging<Element, Pass::STAGING_PANELS>;
  static constexpr int OWN_BYTES = OwnQk::BYTES + OwnVo::BYTES;
  static constexpr int TERMS_BYTES = Pass::OWNS_KEYS ? 2 * Pass::BLOCK_N * sizeof(float) : 0;
  // Whether the lanes of a producer write the terms, in the place of TMA. The qk ring then counts lanes, not warps.
  static constexpr bool COPIES_TERMS = RAGGED && Pass::OWNS_KEYS;
  // The queries pass needs its own rows of O once. They go through the vo ring, ahead of an item's values.
  static constexpr int OUTPUT_TILES = Pass::GIVES_QK && !Pass::OWNS_KEYS ? divide_up(Pass::BLOCK_M, Pass::BLOCK_N) : 0;

  char own_bytes[Pass::OWN_STAGES * OWN_BYTES];
  char qk_bytes[Pass::QK_STAGES * Qk::BYTES];
  char vo_bytes[Pass::VO_STAGES * Vo::BYTES];
  char staging_bytes[WARPS * WarpStaging::BYTES];
  char terms_bytes[greater(Pass::QK_STAGES * TERMS_BYTES, 16)];  // filled and released together with the qk ring
  float poison[Pass::BLOCK_N];                                   // see screen.cuh
  Queue queue;
  Ring<Pass::OWN_STAGES> own_ring;
  Ring<Pass::QK_STAGES> qk_ring;
  Ring<Pass::VO_STAGES> vo_ring;
  // These tell the converters that a tile's bytes have arrived. The converters then complete the two rings above.
  Ring<CONVERTS ? Pass::QK_STAGES : 1> qk_arrivals;
  Ring<CONVERTS ? Pass::VO_STAGES : 1> vo_arrivals;

  DEVICE static Buffers& of_block() { return *reinterpret_cast<Buffers*>(tile_memory()); }

  DEVICE OwnQk own_qk(u32 n) const { return {shared_address(own_bytes) + own_ring.stage(n) * OWN_BYTES}; }
  DEVICE OwnVo own_vo(u32 n) const { return {own_qk(n).address + OwnQk::BYTES}; }
  DEVICE Qk qk(u32 n) const { return {shared_address(qk_bytes) + qk_ring.stage(n) * Qk::BYTES}; }
  DEVICE Vo vo(u32 n) const { return {shared_address(vo_bytes) + vo_ring.stage(n) * Vo::BYTES}; }
  DEVICE u32 terms(u32 n) const { return shared_address(terms_bytes) + qk_ring.stage(n) * TERMS_BYTES; }
};
