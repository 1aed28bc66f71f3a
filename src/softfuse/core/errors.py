"""The exceptions with which a backend declines a call."""


class Unsupported(RuntimeError):
    """There is no kernel for this call, by design."""


class Unavailable(Unsupported):
    """There should be a kernel, but the compiler or the driver is missing or failed."""
