// The arguments of the LM head's kernels. cuda/lm_head/arguments.py packs them.
//
// A launch works on one block of logits: a chunk of rows, and a slice of the vocabulary. The rows are taken in an
// order that puts the ignored ones last. A *position* is a place in that order, counted from the chunk's first. Only
// the device knows how many positions are counted, so a kernel works out its own amount of work.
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

// A token that is not among this rank's classes, and one that is ignored.
constexpr int ELSEWHERE = -1, IGNORED = -2;

// A position's row, with all that an epilogue usually needs of it, so that one load serves.
struct alignas(16) Entry {
  int row;
  int token;              // the row's first
  float rate, reference;  // see logits.cuh
};

// A pointer that a kernel does not use is null. core/lm_head.py describes the call's own tensors.
struct Arguments {
  TensorMap a, b, result;

  // For each row of the call.
  Element* input;
  Element* input_grad;
  i64* targets;
  int* tokens;  // The targets, counted from this rank's first class.
  float* temperatures;
  float* token_weights;
  float* states;
  float* values;
  float* counts;
  float* entropies;
  Bool* is_top1;
  float* records;
  float* token_logits;
  float* units;
  float* grads;
  float* entropy_grads;
  // For each position of the call.
  Entry* entries;
  RowTerms* terms;
  float* token_terms;
  float* row_scales;
  Element* slopes;
  // For each position of the chunk.
  Element* chunk;
  char* tile_states;
  float* sums;  // The head's product has them for each class.
  // For each class. The last two are padded with zeros to whole tiles.
  Element* weight;
  float* bias;
  float* class_weights;
  // One number each.
  int* counted;   // the rows that are not ignored
  u32* arrivals;  // see lockstep.cuh, which loads 8 bytes there
  i64* start;     // this rank's first class
  float* scale;   // what the head's product must still be multiplied by

  i64 input_strides[3], grad_strides[3];  // `grad_strides` has two for `grads`, then one for `entropy_grads`.
  i64 weight_stride, slopes_stride, ignore_index;
  int sequence_length;  // the input's second dim
  int is_input_aligned, ignores, is_loss;
  int rescales;  // whether the logits' gradient is scaled into float16's range
  int tokens_per_row, state_fields, record_fields;
  int first_row, height, first_column, width;  // of the block
  int group;                                   // how many pairs of row tiles run side by side
  int first_sum, adds;                         // the row of `sums` where the result starts, and whether to add to it
  int features;
  int clusters, input_tiles, input_steps, max_splits, sums_rows;  // see `input_splits`
  float inner, softcap, factor, logit_scale, smoothing, z_loss;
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
  return {as_float(a[0]), as_float(a[1]), as_float(a[2]), as_float(a[3]), as_float(b[0]), as_float(b[1]), {0.f, 0.f}};
}

DEVICE void write(RowTerms* to, const RowTerms& terms) {
  store_global<16>(to, {{as_bits(terms.max), as_bits(terms.log2_sum), as_bits(terms.rate), as_bits(terms.pull)}});
  store_global<8>(&to->pull_per_power, {{as_bits(terms.pull_per_power), as_bits(terms.spread)}});
}

DEVICE int counted_positions(const Arguments& arguments) {
  return lesser(greater(read(arguments.counted) - arguments.first_row, 0), arguments.height);
}

DEVICE Entry entry_at(const Arguments& arguments, int position) {
  return read(arguments.entries + arguments.first_row + position);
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
