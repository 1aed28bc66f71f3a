// CUDA's function attributes and loop pragmas. The test emulator replaces this file, as it does ptx.cuh.
// A kernel that runs in clusters defines SOFTFUSE_CLUSTER, the blocks per cluster, before it includes any header.
#pragma once

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")
#define GRID_CONSTANT __grid_constant__
#if SOFTFUSE_CLUSTER > 1
#define CLUSTER_SHAPE __cluster_dims__(SOFTFUSE_CLUSTER, 1, 1)
#else
#define CLUSTER_SHAPE
#endif
#define KERNEL(threads, resident) extern "C" __global__ void CLUSTER_SHAPE __launch_bounds__(threads, resident)
