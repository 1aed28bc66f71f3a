"""The public operations: check the arguments, pick a backend, take part in autograd."""
