// Split-KV. When the planner splits a sequence's keys, each item leaves a `Part` for each of its rows instead of a
// result. The first split also lists each row as a `Merge`, and merge.cuh merges the rows of that list.
#pragma once
#include "attention/softmax.cuh"

struct alignas(16) Part {
  float output[VALUE_DIM];         // normalised over this part's keys alone
  float origin, log2_denominator;  // the state, without any sink
};

// The parts of one row lie together, in the order of their keys.
struct Merge { int first_part, splits, token, head; };

DEVICE Part* part_at(const Arguments& arguments, int index) { return reinterpret_cast<Part*>(arguments.parts) + index; }

DEVICE float sink_of(const Arguments& arguments, int head) {
  return Vector<Sink, 1>{load_global<sizeof(Sink)>(arguments.sinks + head * arguments.sinks_stride)}[0];
}
