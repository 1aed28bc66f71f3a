"""The shortcut, for row operations of several tensors. Only the checks that look at values run again."""

from torch import Tensor

from softfuse.call import Call, Tensors
from softfuse.ops import backends, checks, contexts, shortcut, transforms
from softfuse.ops.settings import current


def keep(key: tuple[object, ...] | None, given: Tensors, call: Call, tensors: Tensors) -> None:
    """If the call took the direct route to a kernel, on views of the `given` tensors and on nothing else."""
    if not key or call.options.group or tensors.keys() != given.keys() or not contexts.are_addressed(given, tensors):
        return
    kernel = backends.select(call, tensors, current.settings)
    if isinstance(kernel, str):
        return
    visible = [role for role, tensor in given.items() if contexts.can_look(tensor)]
    has_tokens, has_temperatures = "token" in visible, "temperatures" in visible
    classes = tensors["input"].shape[call.dim] if has_tokens else 0

    def run(given: Tensors) -> tuple[Call, Tensor]:
        if has_temperatures:
            transforms.check_positive(call.name, given["temperatures"])
        if has_tokens:
            checks.check_within(call, given["token"], classes)
        return call, kernel(given)

    shortcut.keep(key, given.values(), run)
