"""Numba source. It is imported only when the kernel cache lacks a routine."""
