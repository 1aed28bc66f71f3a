// The kernel's arguments, and which part of which row a thread works on.
#pragma once

// The numbers in a formula. Each operation uses a few.
struct Numbers {
  float eps;
  float inner, softcap, factor;  // see transform.cuh
  float smoothing, z_loss;
};

// A causal row keeps `diagonal` values more than its query's number.
struct Drops { i64 query_stride[BATCH_DIMS], diagonal, ignore_index; };

// With more than 128 bytes of arguments the compiler computes addresses twice, so other kernels leave those out.
struct NoDrops { static constexpr i64 query_stride[BATCH_DIMS] = {}, diagonal = 0, ignore_index = 0; };

// Packed field by field in source.py. Strides count elements; batch dims run from innermost to outermost.
struct Arguments {
  char* data[OPERANDS];
  char* partials;
  i64 rows, width;
  i64 share;  // chunks of a row per block
  i64 size[BATCH_DIMS];
  i64 stride[OPERANDS][BATCH_DIMS];
  i64 step[OPERANDS];  // the stride along the row
  u32 parts;           // blocks per row
  Numbers numbers;
  Choice<CAUSAL || IGNORES, Drops, NoDrops>::Type drops;
};

// A position in a row. Rows that stay on chip are short.
using Index = Choice<HOLD == Hold::stream, i64, int>::Type;

// COLUMNS rows are interleaved thread by thread, and each has LANES threads of the block.
constexpr int SPAN = LANES * COLUMNS, BLOCK_ROWS = THREADS / LANES;

struct Place {
  i64 row;
  int part;  // which of the row's blocks
  int lane;  // which of the row's threads in this block

  DEVICE Place(u32 block, u32 parts)
      : row(i64(block / parts) * BLOCK_ROWS + row_in_block()), part(block % parts), lane(thread() % SPAN / COLUMNS) {}

  DEVICE static int row_in_block() {
    // Staged neighbours whose width is near a multiple of 128 bytes share banks, so they go to different warps.
    if constexpr (CHUNK == 1 && COLUMNS == 1 && LANES >= 4 && LANES < 32) return thread() % 32 / LANES * (THREADS / 32) + thread() / 32;
    else return thread() / SPAN * COLUMNS + thread() % COLUMNS;
  }

 private:
  DEVICE static u32 thread() { return thread_index() % u32(THREADS); }
};
