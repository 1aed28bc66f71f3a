"""Kernels in CUDA C++, and the runtime that compiles them with NVRTC and launches them."""
