// The kernel's arguments, and which part of which row a thread works on.
#pragma once

// The scalar parameters of the formulas. Each operation uses only a few of them.
struct Numbers {
  float eps;
  float inner, softcap, factor;  // see transform.cuh
  // A loss and a divergence share these two places, which keeps the arguments small.
  union { float smoothing, teacher_share; };
  union { float z_loss, student_share; };
};

// The parameters of causal masking and of ignored tokens. The row of query q keeps its first q + `diagonal` values,
// where q is the dot product of the row's batch indices with `query_stride`.
struct Drops { i64 query_stride[BATCH_DIMS], diagonal, ignore_index; };

// Takes the place of `Drops` in kernels that do not need it, to keep the arguments small. With more than 128 bytes of
// arguments, the compiler computes addresses twice.
struct NoDrops { static constexpr i64 query_stride[BATCH_DIMS] = {}, diagonal = 0, ignore_index = 0; };

// cuda/rows/arguments.py lists the same fields, and the generated source checks them with static_assert. Strides count
// elements, and batch dims run from innermost to outermost.
struct Arguments {
  char* data[OPERANDS];
  char* partials;  // scratch for the partial states of split rows
  i64 rows, width;
  i64 share;  // chunks of a row per block
  i64 size[BATCH_DIMS];
  i64 stride[OPERANDS][BATCH_DIMS];
  i64 step[OPERANDS];  // the stride along the row
  u32 parts;           // blocks per row
  Numbers numbers;
  Choice<CAUSAL || IGNORES, Drops, NoDrops>::Type drops;
};

// Calls visit(d, the row's index along batch dim d) for each batch dim.
template <class Visit> DEVICE void for_each_batch_index(const Arguments& arguments, u64 row, Visit visit) {
  UNROLL for (int d = 0; d < BATCH_DIMS; ++d) {
    const u64 outer = d + 1 < BATCH_DIMS ? row / arguments.size[d] : 0;
    visit(d, i64(row - outer * arguments.size[d]));
    row = outer;
  }
}

// The type of a position within a row. Only a streamed row can be too long for 32 bits.
using Index = Choice<HOLD == Hold::stream, i64, int>::Type;

// Each row has LANES threads of the block. COLUMNS rows are interleaved thread by thread, over SPAN threads in all.
constexpr int SPAN = LANES * COLUMNS, BLOCK_ROWS = THREADS / LANES;

struct Place {
  i64 row;
  int part;  // which of the row's blocks
  int lane;  // which of the row's threads in this block

  DEVICE Place(u32 block, u32 parts)
      : row(i64(block / parts) * BLOCK_ROWS + row_in_block()), part(block % parts), lane(thread() % SPAN / COLUMNS) {}

  DEVICE static int row_in_block() {
    // In a staging buffer, neighbouring rows whose size is near a multiple of 128 bytes fall in the same shared-memory
    // banks. Giving them to different warps avoids the bank conflicts.
    if constexpr (CHUNK == 1 && COLUMNS == 1 && LANES >= 4 && LANES < 32) return thread() % 32 / LANES * (THREADS / 32) + thread() / 32;
    else return thread() / SPAN * COLUMNS + thread() % COLUMNS;
  }

 private:
  DEVICE static u32 thread() { return thread_index() % u32(THREADS); }
};
