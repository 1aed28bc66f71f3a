"""The shortcut, for row operations of several tensors. Only the checks that look at values run again."""

from collections.abc import Callable

from torch import Tensor

from softfuse.call import Call, Tensors
from softfuse.ops import backends, checks, contexts, routing, shortcut, transforms
from softfuse.ops.settings import current


def forward(
    name: str, options: tuple[object, ...], given: Tensors, check: Callable[[], tuple[Call, Tensors]]
) -> Tensor:
    """`options` stands for the arguments that are not `given`. A call that is not known yet is checked and routed."""
    key = shortcut.key_of(name, options, given)
    if run := shortcut.find(key, given):
        return run(given)[1]  # type: ignore[no-any-return]
    call, tensors = check()
    result = routing.forward(call, tensors, current.settings)
    keep(key, given, call, tensors)
    return result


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
