"""Triton source. Kernels are compiled without contraction: a product is fused only where the source says `fma`."""
