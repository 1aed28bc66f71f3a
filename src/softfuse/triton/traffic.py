"""The minimum memory traffic of attention: each operand once. A tile that is read again should hit the cache."""

import math

from softfuse.core.attention import Attention, Keys, Merge, empty_outputs
from softfuse.core.call import Tensors
from softfuse.core.tensors import described
from softfuse.core.traffic import Traffic, stored


def of_call(call: Attention | Merge, tensors: Tensors) -> Traffic:
    """The traffic of a call. Only the device knows the lengths, so a sequence is taken to fill its block table."""
    values = {role: stored(tensor) for role, tensor in tensors.items()}
    if isinstance(call, Attention) and call.keys is Keys.PAGED:
        batch, width = tensors["table"].shape
        for role in ("key", "value"):
            _, heads, page, dim = tensors[role].shape
            values[role] = math.prod((batch, min(width * page, call.window or width * page), heads, dim))
    results = empty_outputs(call, {role: described(tensor) for role, tensor in tensors.items()}).values()
    read = sum(count * tensors[role].itemsize for role, count in values.items())
    return Traffic(read, sum(result.nbytes for result in results))
