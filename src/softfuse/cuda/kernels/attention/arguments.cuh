// The arguments of the attention kernels. cuda/attention/arguments.py packs them.
//
// A pass is one kernel's walk over the score matrix. A block owns a tile of the matrix's rows, and streams tiles of its
// columns past them. Each side has an operand of the queries' and keys' dim, "qk", and one of the values' dim, "vo":
//
//   pass           rows      own qk, vo   streamed qk, vo   result qk, vo   extra
//   forward        queries   Q, -         K, V              -, O
//   queries: dq    queries   Q, dO        K, V              dQ, -           O
//   keys: dkv      keys      K, V         Q, dO             dK, dV          the terms
//     or dk        keys      K, V         Q, dO             dK, -           the terms
//     and dv       keys      K, -         Q, dO             -, dV           the terms
//
// The source defines these before it includes the header:
//   Element, Sink       the types of the tensors, and of the sinks
//   Stored              the type of the keys and values in memory, which for a paged cache may have 8 bits
//   DIM, VALUE_DIM      the head dims, rounded up to a multiple of 16
//   PASSES              how many passes the call has
//   PRESCALED, SOFTCAP  whether `Scaling::inner` and `Scaling::softcap` apply
//   WINDOW, SINKS       whether a forward pass has these
//   GRAD_LSE            whether a backward pass has an upstream gradient of the lse
//   RAGGED, PAGED       whether the sequences differ in length, being packed or paged, and whether they are paged
//   PACKS_HEADS         whether a tile's rows are several query heads of each token: see work.cuh
//   KEY_SCALES          whether a tensor scales the keys of a paged cache
#pragma once
#include "hopper/ptx.cuh"

struct PassMaps { TensorMap own_qk, own_vo, streamed_qk, streamed_vo, result_qk, result_vo, extra; };
// A paged cache in boxes of several slots, and slot by slot.
struct PageMaps { TensorMap box, row; };

// To TMA, a ragged batch is one long sequence. Its `rows` and `columns` count the tokens of all the sequences, or the
// keys that a row of the block table can hold. Its `low` and `high` count from each sequence's own diagonal.
struct PassShape {
  int rows, columns;
  int low, high;  // Row i keeps the columns from i + low to i + high, both included.
  int heads;      // of the results. The keys pass may split a KV head's group, and give partial sums for each split.

  // These are for a dense batch.
  int tiles;      // of rows, in each head
  int first_row;  // of tile 0. It is negative if the tiles are aligned to the last row.
  int together;   // how many heads run side by side, so that their streamed operands stay in the L2 cache
  int items;      // tiles in all

  // These are for a ragged batch.
  int tile_tokens, block_n;  // the tokens of a tile's rows, and the columns of a step
  int cached_columns;        // `together` for a sequence is this number divided by its columns
};

// A vector of int32 or int64. The stride is in bytes.
struct IndexLayout { int stride, is_wide; };

// What only a ragged call has.
struct Batch {
  i64 result_strides[PASSES][2][2];  // in bytes: for the qk and the vo result, between heads and between tokens
  int result_dims[2];
  IndexLayout cu_seq_q, cu_seq_k, lengths;
  int sequences, query_heads;
  int is_top_left;        // whether a sequence's diagonal starts at its first token, rather than ending at its last
  int pack, reciprocal;   // see work.cuh
  int blocks;             // of each pass
  int planner_warps;      // in each block of the planner
  int most_tiles, slots;  // that a pass can have before and after split-KV: see agenda.cuh
  int part_rows;          // how many parts the scratch holds. It is 0 without split-KV.
};

// What only a paged call has.
struct Cache {
  i64 table_stride;  // in bytes, between sequences
  IndexLayout table;
  int pages, page_size, box_rows;
  int k_scale_stride, v_scale_stride;
  float v_scale;  // which applies as well as any tensor of that name
};

// A score is `softcap * tanh(inner * q·k)`, without the steps that do not apply. A logit is `unit` times a score,
// and `rate` is the unit times log2(e).
struct Scaling { float scale, unit, inner, softcap, rate; };

struct Arguments {
  PassMaps maps[PASSES];
  PageMaps key_pages, value_pages;
  // The first two are contiguous, and `state` is what core/attention.py describes. In a ragged call they go by token.
  float* lse;
  float* state;
  float* terms;  // (batch, heads, 2, terms_stride): see terms.cuh
  float* grad_lse;
  char* sinks;
  u32* counters;  // for each pass, how many items the blocks have claimed after their first
  // The other pointers are for ragged calls. A null `cu_seq_q` means one query for each sequence.
  char *cu_seq_q, *cu_seq_k, *lengths, *table;
  float *k_scale, *v_scale;
  char *agendas, *parts, *merges;
  struct { char *qk, *vo; } results[PASSES];
  i64 grad_lse_strides[3];
  i64 sinks_stride;
  int terms_stride;
  int group;   // the query heads that share a KV head
  int splits;  // of each group, in the keys pass
  PassShape shapes[PASSES];
  Scaling scaling;
  Batch batch;
  Cache cache;
};

// A query's place in the lse and the state of a ragged call.
DEVICE i64 ragged_index(const Arguments& arguments, int token, int head) {
  return i64(token) * arguments.batch.query_heads + head;
}

constexpr int RESULT_QK = 0, RESULT_VO = 1;

// TMA would overwrite the next sequence's rows, so the threads of a ragged call store its results themselves.
DEVICE char* result_row(const Arguments& arguments, int pass, int result, int head, int token) {
  const i64(&strides)[2] = arguments.batch.result_strides[pass][result];
  char* start = result == RESULT_QK ? arguments.results[pass].qk : arguments.results[pass].vo;
  return start + head * strides[0] + token * strides[1];
}
