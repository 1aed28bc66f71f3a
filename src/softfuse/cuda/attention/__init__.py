"""Attention on Hopper's tensor cores: its plans, its source and its arguments."""
