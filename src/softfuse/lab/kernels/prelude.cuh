// The parts of the library that the lab reuses, set to float32: states and their merges, tiles and the epilogue.
// program.py defines THREADS, the size of a block.
#pragma once
#include "base/ptx.cuh"
#include "rows/config.cuh"

constexpr int OPERANDS = 2;
constexpr bool TREE_SUMS = false;
template <int I> struct Operand : OperandOf<float, Access::aligned> {};
using RowInputs = Indices<0>;

#include "rows/operations.cuh"
#include "rows/tile.cuh"

using Warp = Lanes<1, 32>;

// The second launch bound (blocks per SM) leaves each thread at least 48 registers: just enough to avoid spills.
#define LAB_KERNEL(name) KERNEL(THREADS, lesser(1280 / THREADS, 16)) softfuse_##name
