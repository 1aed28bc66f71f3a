"""Compiles, loads and launches CUDA kernels. This package knows no particular kernel."""
