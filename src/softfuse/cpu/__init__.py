"""The row operations on a CPU."""
