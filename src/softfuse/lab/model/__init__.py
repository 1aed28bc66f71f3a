"""Training steps and `generate` on a whole Llama, stock against softfuse. docs/model.md gives the method."""
