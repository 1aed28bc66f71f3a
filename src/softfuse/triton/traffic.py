"""The minimum memory traffic of attention: each operand once. A tile that is read again should hit the cache."""

from softfuse.core.attention import Attention, Keys, Merge, empty_outputs
from softfuse.core.call import Tensors
from softfuse.core.tensors import described
from softfuse.core.traffic import Traffic, stored


def of_call(call: Attention | Merge, tensors: Tensors) -> Traffic:
    """The traffic of a call. Only the device knows the lengths, so a sequence is taken to fill its block table."""
    values = {role: stored(tensor) for role, tensor in tensors.items()}
    if isinstance(call, Attention) and call.keys is Keys.PAGED:
        (batch, width), queries = tensors["table"].shape, tensors["query"].shape[0]
        tokens = batch * width * tensors["key"].shape[2]
        if call.window is not None:
            tokens = min(tokens, batch * (call.window - 1) + queries)
        for role in ("key", "value"):
            _, heads, _, dim = tensors[role].shape
            values[role] = tokens * heads * dim
    results = empty_outputs(call, {role: described(tensor) for role, tensor in tensors.items()}).values()
    read = sum(count * tensors[role].itemsize for role, count in values.items())
    return Traffic(read, sum(result.nbytes for result in results))
