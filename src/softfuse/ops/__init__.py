"""The public operations: check the arguments, pick a backend, take part in autograd."""

from softfuse.ops import operators as operators
