"""Plain torch formulas: the specification of every kernel, and the fallback on any device."""
