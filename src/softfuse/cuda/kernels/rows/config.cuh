// The types that describe a plan. cuda/rows/source.py generates a kernel's source by including this header, defining
// the plan's constants in these terms, and then including kernel.cuh.
#pragma once

// Where a block keeps its part of a row between the reductions and the epilogue. See holders.cuh.
enum class Hold { registers, shared, both, stream };

// How an operand's memory lines up with the chunks that a row is cut into.
enum class Access {
  aligned,  // each chunk is one vector
  shifted,  // contiguous, but each chunk straddles two vectors
  strided,  // one value at a time, at any stride
  paired,   // strided 16-bit values, moved as words that span two neighbouring rows
  staged,   // one value at a time, through a shared-memory buffer that moves in vectors (see dense.cuh)
  per_row,  // a single value for the whole row, or a record of a few values
};

// The generated source specialises this for each operand: the row inputs, then any per-row inputs, then the output.
// Each optional input has a constant, such as MASK, that holds its operand index, or -1 if the call lacks that input.
template <int I> struct Operand;

template <class T, Access HOW> struct OperandOf {
  using Type = T;
  static constexpr Access ACCESS = HOW;
};
