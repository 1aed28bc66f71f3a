// The arguments of the LM head's kernels. cuda/lm_head/arguments.py packs them.
//
// A launch works on one block of logits: a chunk of rows, and a slice of the vocabulary. The rows are taken in `order`,
// which puts the ignored ones last. A *position* is a place in that order, counted from the chunk's first. Only the
// device knows how many positions are counted, so a kernel works out its own amount of work.
//
// The source defines these before it includes the header:
//   Element             the type of the input, the head and the gradients
//   SOFTCAP, BIAS       whether the logits have these
//   ENTROPY             whether a forward pass gives the entropy, or a backward pass has its gradient
//   SMOOTHS             whether a loss has label smoothing
#pragma once
#include "base/state.cuh"
#include "hopper/ptx.cuh"

// What a row's gradient needs. With u and p as in logits.cuh, the gradient of a product is the softcap's slope times
// `p * (pull + pull_per_power * log2(p)) - spread * class weight`. Each token then adds its own term.
struct alignas(16) RowTerms {
  float max, log2_sum, rate, pull, pull_per_power, spread, unused[2];
};

struct Arguments {
  TensorMap a, b, result;

  // For each row of the call. A pointer that a kernel does not use is null.
  i64* order;
  i64* counted;  // one number: the rows that are not ignored
  Element* input;
  Element* input_grad;
  int* tokens;  // A token outside this rank's classes is negative.
  float* rates;
  float* references;
  float* states;
  float* token_logits;
  RowTerms* terms;
  float* token_terms;
  float* row_scales;
  // For each position.
  Element* chunk;
  Element* slopes;
  char* tile_states;
  // For each class. The last two are padded with zeros to whole tiles.
  Element* weight;
  float* bias;
  float* class_weights;
  // Of a gradient product.
  float* sums;
  float* scale;

  i64 input_strides[3], weight_stride, slopes_stride;
  int sequence_length;  // the input's second dim
  int is_input_aligned;
  int features, tokens_per_row, state_fields;
  int first_row, height, first_column, width;  // of the block
  int group;                                   // how many pairs of row tiles run side by side
  int first_sum, adds;                         // the row of `sums` where the result starts, and whether to add to it
  int clusters, input_tiles, input_steps, max_splits, sums_rows;  // see `input_splits`
  float inner, softcap;
};

constexpr int BLOCK_M = 128, BLOCK_K = 64, PAIR = 2, PAIR_ROWS = PAIR * BLOCK_M;

template <class T> DEVICE T read(const T* address) {
  return __builtin_bit_cast(T, load_global<sizeof(T)>(address));
}

template <class T> DEVICE void write(T* address, const T& value) {
  store_global<sizeof(T)>(address, __builtin_bit_cast(Bits<sizeof(T)>, value));
}

DEVICE RowTerms read(const RowTerms* terms) {
  const Bits<16> low = load_global<16>(terms);
  const Bits<8> high = load_global<8>(&terms->pull_per_power);
  const u32 *a = low.word, *b = high.word;
  return {as_float(a[0]), as_float(a[1]), as_float(a[2]), as_float(a[3]), as_float(b[0]), as_float(b[1])};
}

DEVICE int counted_positions(const Arguments& arguments) {
  return lesser(greater(int(read(arguments.counted)) - arguments.first_row, 0), arguments.height);
}

DEVICE int row_at(const Arguments& arguments, int position) {
  return read(reinterpret_cast<const int*>(arguments.order + arguments.first_row + position));  // The low half.
}

// The input's gradient has few tiles, each a sum over the whole slice. So that they fill the GPU, that sum may be
// split. Split s has the rows of `sums` from s * count on. The choice must be the same for all slices of a chunk.
DEVICE int input_splits(const Arguments& arguments, int count) {
  constexpr int STEPS_PER_ITEM = 24;  // what an item's start and end, and adding up its sums, are worth
  const int tiles = divide_up(count, PAIR_ROWS) * arguments.input_tiles;
  const int most = lesser(arguments.max_splits, arguments.sums_rows / greater(count, 1));
  int best = 1;
  float least = INF;
  NO_UNROLL for (int splits = 1; splits <= most; ++splits) {
    const int waves = divide_up(tiles * splits, arguments.clusters);
    const float time = float(waves) * (divide_up(arguments.input_steps, splits) + STEPS_PER_ITEM);
    if (time < least) best = splits, least = time;
  }
  return best;
}
