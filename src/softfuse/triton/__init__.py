"""The attention kernels. Triton itself is imported only when one is about to run."""
