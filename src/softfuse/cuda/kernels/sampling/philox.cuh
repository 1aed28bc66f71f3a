// Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011). reference/philox.py implements the same generator in torch.
#pragma once
#include "base/bits.cuh"

// Returns the first 64 of the 128 random bits for `key` and the counter whose halves are `low` and `high`.
DEVICE u64 philox(u64 key, u64 low, u64 high) {
  u32 k0 = key, k1 = key >> 32, c0 = low, c1 = low >> 32, c2 = high, c3 = high >> 32;
  UNROLL for (int round = 0; round < 10; ++round, k0 += 0x9e3779b9, k1 += 0xbb67ae85) {
    const u64 a = u64(c0) * 0xd2511f53, b = u64(c2) * 0xcd9e8d57;
    c0 = u32(b >> 32) ^ c1 ^ k0, c1 = b, c2 = u32(a >> 32) ^ c3 ^ k1, c3 = a;
  }
  return u64(c0) << 32 | c1;
}
