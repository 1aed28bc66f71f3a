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
//   DIM, VALUE_DIM      the head dims, rounded up to a multiple of 16
//   PASSES              how many passes the call has
//   PRESCALED, SOFTCAP  whether `Scaling::inner` and `Scaling::softcap` apply
//   WINDOW, SINKS       whether a forward pass has these
//   GRAD_LSE            whether a backward pass has an upstream gradient of the lse
#pragma once
#include "hopper/ptx.cuh"

struct PassMaps { TensorMap own_qk, own_vo, streamed_qk, streamed_vo, result_qk, result_vo, extra; };

struct PassShape {
  int rows, columns;
  int low, high;   // Row i keeps the columns from i + low to i + high, both included.
  int heads;       // of the results. The keys pass may split a KV head's group, and give partial sums for each split.
  int tiles;       // of rows, in each head
  int first_row;   // of tile 0. It is negative if the tiles are aligned to the last row.
  int together;    // how many heads run side by side, so that their streamed operands stay in the L2 cache
  int items;       // tiles in all
};

// A score is `softcap * tanh(inner * q·k)`, without the steps that do not apply. A logit is `unit` times a score,
// and `rate` is the unit times log2(e).
struct Scaling { float scale, unit, inner, softcap, rate; };

struct Arguments {
  PassMaps maps[PASSES];
  // The first two are contiguous, and `state` is what core/attention.py describes.
  float* lse;
  float* state;
  float* terms;  // (batch, heads, 2, terms_stride): see terms.cuh
  float* grad_lse;
  char* sinks;
  u32* counters;  // for each pass, how many items the blocks have claimed after their first
  i64 grad_lse_strides[3];
  i64 sinks_stride;
  int terms_stride;
  int group;   // the query heads that share a KV head
  int splits;  // of each group, in the keys pass
  PassShape shapes[PASSES];
  Scaling scaling;
};
