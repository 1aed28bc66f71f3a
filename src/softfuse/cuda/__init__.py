"""The NVIDIA row engine: plan a kernel, compile it with NVRTC, launch it."""
