// Local3, Local2 and Local1. No block waits for another: what it needs of the rest of its row, it either gets from
// an earlier launch or works out again.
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

// Local3: each pass is a launch, and reads the block's tile.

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

// Local2: in place of the first launch, every block makes the first pass over the whole row. local_write follows.

LAB_KERNEL(local2_sum)(const Job job) {
  const Local own(job);
  const SquaresState squares = squares_of(Pass(own.row_of(job.x)));
  own.leave_sum(Pass(own.tile_of(job.x)), squares);
}

// Local1: and the second pass too.

LAB_KERNEL(local1)(const Job job) {
  const Place own(job);
  const Scaled scaled(job, squares_of(Pass(own.row_of(job.x))));
  const Sum sum = scaled.sum_of(Pass(own.row_of(job.x)));
  scaled.write(Pass(own.tile_of(job.x)), sum, own.tile_of(job.y));
}

// After tile_squares: y = x / rms(x), for another library's softmax.

LAB_KERNEL(rms_scale)(const Job job) {
  const Local own(job);
  Pass tile(own.tile_of(job.x));
  const float scale = own.tile_squares.merged().inverse_rms(job.width, job.eps);
  tile.map_to(own.tile_of(job.y), [&](float x) { return x * scale; });
}
