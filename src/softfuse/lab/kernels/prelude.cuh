// What the lab borrows from the library, set to float32: its states and their merges, its tiles and its epilogue.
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

// The second bound leaves each thread at least 48 registers, and no more than it takes to avoid spills.
#define LAB_KERNEL(name) KERNEL(THREADS, lesser(1280 / THREADS, 16)) softfuse_##name
