"""What a call is, and what every backend shares: layouts, byte counts, errors and the kernel cache."""
