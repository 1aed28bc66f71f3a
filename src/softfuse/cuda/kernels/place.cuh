// The kernel's arguments, and which part of which row a thread works on.
#pragma once

// The numbers in a formula. Each operation uses a few.
struct Numbers {
  float eps;
  float inner, softcap, factor;  // see transform.cuh
  float smoothing, z_loss;
};

// Packed field by field in source.py. Strides count elements; batch dims run from innermost to outermost.
struct Arguments {
  char* data[OPERANDS];
  char* partials;
  i64 rows, width;
  i64 share;  // chunks of a row per block
  i64 size[BATCH_DIMS];
  i64 stride[OPERANDS][BATCH_DIMS];
  i64 step[OPERANDS];  // the stride along the row
  i64 query_stride[BATCH_DIMS], diagonal;  // a causal row keeps `diagonal` values more than its query's number
  i64 ignore_index;
  u32 parts;  // blocks per row
  Numbers numbers;
};

// A position in a row. Rows that stay on chip are short.
using Index = Choice<HOLD == Hold::stream, i64, int>::Type;

// COLUMNS rows are interleaved thread by thread, and each has LANES threads of the block.
constexpr int SPAN = LANES * COLUMNS;

struct Place {
  i64 row;
  int part;  // which of the row's blocks
  int lane;  // which of the row's threads in this block

  DEVICE Place(u32 block, u32 parts) {
    const int thread = thread_index() % u32(THREADS);
    row = i64(block / parts) * (THREADS / LANES) + thread / SPAN * COLUMNS + thread % COLUMNS;
    part = block % parts;
    lane = thread % SPAN / COLUMNS;
  }
};
