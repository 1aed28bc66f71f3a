"""Measurement: the benchmark, and the tools that it is built from."""
