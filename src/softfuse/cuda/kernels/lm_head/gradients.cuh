// The epilogues of the two gradient products.
#pragma once
#include "lm_head/gemm.cuh"

// The head's gradient, when one launch sums over all the rows: scaled, and rounded.
struct Rounded {
  DEVICE static void run(const Place& place, Results& x) {
    const Arguments& arguments = place.arguments;
    const float scale = read(arguments.scale);
    const int row = arguments.first_column + place.row;
    // A tile that ends inside a panel has a dim of its own in the map, so that TMA cuts the panel off there.
    const Coordinates at =
        BLOCK_N % PANEL_COLUMNS ? Coordinates{0, row, place.column / BLOCK_N} : Coordinates{place.column, row};
    place.staging.store(arguments.result, at, x, {scale, scale});
  }
};

// Float32 sums, which later launches may add to. Each has one writer in a launch, so their order is fixed.
struct PartialSums {
  DEVICE static void run(const Place& place, Results& x) {
    const Arguments& arguments = place.arguments;
    const int rows = place.rows, column = place.column + lane_column();
    const auto each_pair = [&](auto visit) {
      UNROLL for (int r = 0; r < LANE_ROWS; ++r) {
        const int row = place.row + lane_row(r), left = row < rows ? arguments.features - column : 0;
        float* sums = sums_at(arguments, rows, place.split, row) + column;
        UNROLL for (int i = 2 * r; i < x.SIZE; i += 4) visit(column_of(i) < left, sums + column_of(i), x[i], x[i + 1]);
      }
    };
    // ptxas turns each conditional access into a branch, so an interior tile has code without conditions.
    const bool is_interior = place.row + WARP_ROWS <= rows && place.column + BLOCK_N <= arguments.features;
    if (is_interior && arguments.adds) each_pair([](bool, auto... rest) { add_global_if(true, rest...); });
    else if (is_interior) each_pair([](bool, auto... rest) { store_global_if(true, rest...); });
    else if (arguments.adds) each_pair([](auto... given) { add_global_if(given...); });
    else each_pair([](auto... given) { store_global_if(given...); });
  }
};
