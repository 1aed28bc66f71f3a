// The vocabulary of a plan. source.py writes one plan in these terms, between this header and kernel.cuh.
#pragma once

// Where a row waits between its reductions and its epilogue.
enum class Hold { registers, shared, both, stream };

// How an operand's memory lines up with the chunks that a row is cut into.
enum class Access {
  aligned,  // each chunk is one vector
  shifted,  // consecutive values, but each chunk straddles two vectors
  strided,  // one value at a time, any distance apart
  paired,   // strided 16-bit values, moved as words that span two neighbouring rows
  staged,   // single values in shared memory, which is filled or drained in vectors
  per_row,  // a single value for the whole row, or a record of a few
};

// Specialised for each operand: the row inputs, then any per-row inputs, then the output.
// An input that only some calls have is named by a constant, such as MASK: its number, or -1.
template <int I> struct Operand;

template <class T, Access HOW> struct OperandOf {
  using Type = T;
  static constexpr Access ACCESS = HOW;
};
