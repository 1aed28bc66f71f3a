"""A training step and a decode step of a whole Llama, stock against softfuse. docs/model.md gives the method."""
