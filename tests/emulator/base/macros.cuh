// Replaces base/macros.cuh.
#pragma once

#define DEVICE inline
#define UNROLL
#define NO_UNROLL
#define GRID_CONSTANT
#define KERNEL(threads, resident) extern "C" void
