"""The row kernels' plans, source and arguments."""
