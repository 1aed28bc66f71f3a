"""The Triton attention kernels.

They are compiled without floating-point contraction: a multiply and an add fuse only where the source calls `tl.fma`.
"""
