// The study's variant nine_kernels: a teaching baseline, not any framework's real decomposition. Its three steps are
// scale, shift and normalise. Each takes three kernels: reduce every tile, reduce every row, and map every value.
// Between steps, the values are stored in y. Table 0 has the tiles' states, and slot 0 of table 1 has the row's.
#include "lab/tiles.cuh"

struct Max {
  float max;

  DEVICE static Max empty() { return {-INF}; }
  DEVICE Max merge(Max other) const { return {fmaxf(max, other.max)}; }
  DEVICE Max across(Warp) const { return {Warp::max(max)}; }
};

template <class State, class Of> DEVICE void reduce_tile(const Job& job, const float* matrix, Of of) {
  const Place own(job);
  Table<State>(job, 0, own.row).leave(own.part, reduce<State>(Pass(own.tile_of(matrix)), of));
}

// Merges the states of a row's tiles. It is launched with one block per row.
template <class State> DEVICE void reduce_row(const Job& job) {
  Table<State>(job, 1, block_index()).leave(0, Table<State>(job, 0, block_index()).merged());
}

// Applies a function to each value of the block's tile, and writes y. `make` builds it from the row's state.
template <class State, class Make> DEVICE void map_tile(const Job& job, const float* matrix, Make make) {
  const Place own(job);
  Pass tile(own.tile_of(matrix));
  tile.map_to(own.tile_of(job.y), make(Table<State>(job, 1, own.row).at(0)));
}

LAB_KERNEL(nine_tile_squares)(const Job job) {
  reduce_tile<SquaresState>(job, job.x, [](int, const Batch& batch) { return SquaresState::of(batch); });
}

LAB_KERNEL(nine_row_squares)(const Job job) { reduce_row<SquaresState>(job); }

LAB_KERNEL(nine_scale)(const Job job) {
  map_tile<SquaresState>(job, job.x, [&](SquaresState row) {
    return [scale = row.inverse_rms(job.width, job.eps)](float x) { return x * scale; };
  });
}

LAB_KERNEL(nine_tile_max)(const Job job) {
  reduce_tile<Max>(job, job.y, [](int, const Batch& batch) { return Max{batch.max()}; });
}

LAB_KERNEL(nine_row_max)(const Job job) { reduce_row<Max>(job); }

LAB_KERNEL(nine_exp)(const Job job) {
  map_tile<Max>(job, job.y, [](Max row) { return [row](float z) { return expf(z - row.max); }; });
}

LAB_KERNEL(nine_tile_sum)(const Job job) {
  const auto add = [](Sum& total, float e) { total.sum[0] += e; };
  reduce_tile<Sum>(job, job.y, [&](int, const Batch& batch) { return batch.fold(Sum::empty(), add); });
}

LAB_KERNEL(nine_row_sum)(const Job job) { reduce_row<Sum>(job); }

LAB_KERNEL(nine_divide)(const Job job) {
  map_tile<Sum>(job, job.y, [](Sum row) { return [inverse = 1.f / row.sum[0]](float e) { return e * inverse; }; });
}
