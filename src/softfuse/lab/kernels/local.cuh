// The study's variants local3, local2 and local1. No block waits for another: a block either reads its row's
// statistics from an earlier launch, or recomputes them.
#include "lab/tiles.cuh"

struct Local : Place {
  Table<SquaresState> tile_squares, row_squares;
  Table<Sum> tile_sums;

  DEVICE explicit Local(const Job& job)
      : Place(job), tile_squares(job, 0, row), row_squares(job, 1, row), tile_sums(job, 2, row) {}

  DEVICE void leave_sum(Pass<false> tile, SquaresState squares) const {
    row_squares.leave(part, squares);
    tile_sums.leave(part, Scaled(job, squares).sum_of(tile));
  }
};

// local3: each of the three passes is a launch, in which a block reads only its own tile.

LAB_KERNEL(tile_squares)(const Job job) {
  const Local own(job);
  own.tile_squares.leave(own.part, squares_of(Pass(own.tile_of(job.x))));
}

LAB_KERNEL(local3_sum)(const Job job) {
  const Local own(job);
  const Pass tile(own.tile_of(job.x));
  own.leave_sum(tile, own.tile_squares.merged());
}

LAB_KERNEL(local_write)(const Job job) {
  const Local own(job);
  const Pass tile(own.tile_of(job.x));
  const SquaresState squares = own.row_squares.at(own.part);
  const Sum sum = own.tile_sums.merged();
  Scaled(job, squares).write(tile, sum, own.tile_of(job.y));
}

// local2: in place of the first launch, every block computes the RMS of its whole row. local_write runs next.

LAB_KERNEL(local2_sum)(const Job job) {
  const Local own(job);
  const SquaresState squares = squares_of(Pass(own.row_of(job.x)));
  own.leave_sum(Pass(own.tile_of(job.x)), squares);
}

// local1: one launch, in which every block computes both the RMS and the sum of exponentials of its whole row.

LAB_KERNEL(local1)(const Job job) {
  const Place own(job);
  const Scaled scaled(job, squares_of(Pass(own.row_of(job.x))));
  const Sum sum = scaled.sum_of(Pass(own.row_of(job.x)));
  scaled.write(Pass(own.tile_of(job.x)), sum, own.tile_of(job.y));
}

// Runs after tile_squares, and writes y = x / rms(x) as the input of another library's softmax.

LAB_KERNEL(rms_scale)(const Job job) {
  const Local own(job);
  Pass tile(own.tile_of(job.x));
  const float scale = own.tile_squares.merged().inverse_rms(job.width, job.eps);
  tile.map_to(own.tile_of(job.y), [&](float x) { return x * scale; });
}
