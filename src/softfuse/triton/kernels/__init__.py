"""The Triton attention kernels.

They are compiled without floating-point contraction: a multiply and an add fuse only where the source calls `tl.fma`.

Triton 3.6 can lose the constants of a nested tuple argument at a function's first branch or loop. So a function that
needs such a tuple afterwards unpacks it, or builds it anew, beforehand.
"""
