// Replaces base/macros.cuh.
#pragma once

#define DEVICE inline
#define UNROLL
#define NO_UNROLL
#define KERNEL(threads, resident) extern "C" void
