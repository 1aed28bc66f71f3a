"""The benchmark behind `softfuse bench`."""
