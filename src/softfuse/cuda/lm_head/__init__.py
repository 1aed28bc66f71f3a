"""The LM head's kernels for Hopper: three matrix products, with the softmax as the epilogue of the first."""
