"""The divergence between a student and a teacher."""
