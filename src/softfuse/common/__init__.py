"""What the backends share: operands, layouts, byte counts, refusals and the kernel cache."""
