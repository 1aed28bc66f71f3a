"""The CUDA backend of the row operations, the losses and sampling."""
