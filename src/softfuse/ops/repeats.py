"""The shortcut, for row operations of several tensors. Only the checks that look at values run again."""

from collections.abc import Callable

from torch import Tensor

from softfuse.call import Call, Tensors
from softfuse.ops import checks, contexts, shortcut, transforms
from softfuse.ops.backends import RowKernel
from softfuse.ops.row_family import ROWS
from softfuse.ops.settings import current


def forward(
    name: str, options: tuple[object, ...], given: Tensors, check: Callable[[], tuple[Call, Tensors]]
) -> tuple[Call, Tensor]:
    """`options` stands for the arguments that are not `given`. A call that is not known yet is checked and routed."""
    key = shortcut.key_of(name, options, given)
    if run := shortcut.find(key, given):
        return run(given)  # type: ignore[no-any-return]
    call, tensors = check()
    result = ROWS.forward(call, tensors, current.settings)
    if not key or call.options.group or tensors.keys() != given.keys():
        return call, result
    if kernel := ROWS.repeatable(call, tensors, current.settings, given):
        shortcut.keep(key, given.values(), _repeated(kernel, call, tensors))
    return call, result


def _repeated(kernel: RowKernel, call: Call, tensors: Tensors) -> Callable[[Tensors], tuple[Call, Tensor]]:
    visible = [role for role, tensor in tensors.items() if contexts.can_look(tensor)]
    has_tokens, has_temperatures = "token" in visible, "temperatures" in visible
    classes = tensors["input"].shape[call.dim] if has_tokens else 0

    def run(given: Tensors) -> tuple[Call, Tensor]:
        if has_temperatures:
            transforms.check_positive(call.name, given["temperatures"])
        if has_tokens:
            checks.check_within(call, given["token"], classes)
        return call, kernel(given)

    return run
