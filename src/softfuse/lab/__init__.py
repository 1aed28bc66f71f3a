"""Measurement: the benchmark, the ladder, the study, and the tools that they share."""
