// The kernel that merges the parts of split-KV. See split.cuh.
#pragma once
#include "attention/split.cuh"

// A lane merges four columns of a row. It loads many parts at once, because their latency is most of the time.
DEVICE void merge_columns(const Arguments& arguments, const Merge& merge, int column) {
  constexpr int AT_ONCE = 16;
  const float rate = arguments.scaling.rate;
  Softmax softmax;
  softmax.make_exact(0);
  float sums[4] = {};
  NO_UNROLL for (int first = 0; first < merge.splits; first += AT_ONCE) {
    Vector<float, 4> outputs[AT_ONCE];
    Vector<float, 2> states[AT_ONCE];
    UNROLL for (int n = 0; n < AT_ONCE; ++n) {
      const Part* part = part_at(arguments, merge.first_part + lesser(first + n, merge.splits - 1));
      states[n] = {load_global<8>(&part->origin)}, outputs[n] = {load_global<16>(part->output + column)};
    }
    float weights[AT_ONCE];
    const float decay = softmax.weigh_parts(states, merge.splits - first, rate, weights);
    UNROLL for (int i = 0; i < 4; ++i) {
      sums[i] *= decay;
      UNROLL for (int n = 0; n < AT_ONCE; ++n) sums[i] = fmaf(weights[n], outputs[n][i], sums[i]);
    }
  }
  const Softmax::Totals totals = softmax.totals(0, arguments.scaling, SINKS ? sink_of(arguments, merge.head) : 0.f);
  UNROLL for (int i = 0; i < 4; ++i) sums[i] *= totals.factor;
  char* row = result_row(arguments, 0, RESULT_VO, merge.head, merge.token);
  store_global<8>(row + column * sizeof(Element), Vector<Element, 4>::of(sums).bits);
  store_global_if(column == 0, arguments.lse + ragged_index(arguments, merge.token, merge.head), totals.lse);
}

KERNEL(MERGE_THREADS, 1) softfuse_attention_merge(GRID_CONSTANT const Arguments arguments) {
  constexpr int ROW_LANES = VALUE_DIM / 4;
  launch_dependents();
  wait_for_earlier_kernels();
  const u32 count = load_global<4>(&Agenda::of(arguments, 0)->merges).word[0] * ROW_LANES;
  for (u32 n = block_index() * MERGE_THREADS + thread_index(); n < count; n += block_count() * MERGE_THREADS) {
    const Bits<16> bits = load_global<16>(reinterpret_cast<const Merge*>(arguments.merges) + n / ROW_LANES);
    const Merge merge{int(bits.word[0]), int(bits.word[1]), int(bits.word[2]), int(bits.word[3])};
    const int column = n % ROW_LANES * 4;
    if (column < arguments.batch.result_dims[RESULT_VO]) merge_columns(arguments, merge, column);
  }
}
