"""The shortcut, for row operations of several tensors. Only the checks that look at values run again."""

from collections.abc import Callable
from typing import TypeVar

from torch import Tensor

from softfuse.core.allocation import allocator
from softfuse.core.call import Call, Tensors
from softfuse.dispatch import modes
from softfuse.dispatch import replay as shortcut
from softfuse.dispatch.backends import RowKernel
from softfuse.dispatch.settings import current
from softfuse.ops import checks
from softfuse.ops.checks import transforms
from softfuse.ops.rows.family import ROWS

_Check = Callable[[], tuple[Call, Tensors]]
T = TypeVar("T")


def forward(name: str, options: tuple[object, ...], given: Tensors, check: _Check) -> tuple[Call, Tensor]:
    """`options` stands for the arguments that are not `given`. A call that is not known yet is checked and routed."""
    key = shortcut.key_of(name, options, given)
    if run := shortcut.find(key, given):
        return run(given)  # type: ignore[no-any-return]
    call, tensors = check()
    result = ROWS.forward(call, tensors, current.settings)
    if key and (kernel := _kernel(call, tensors, given)):
        shortcut.keep(key, given.values(), _checked(lambda given: (call, kernel(given)), call, tensors))
    return call, result


def two_fields(name: str, options: tuple[object, ...], given: Tensors, check: _Check) -> tuple[Tensor, Tensor]:
    """The same for a record along the last dim. It gives the first two fields, as contiguous tensors."""
    key = shortcut.key_of(name, options, given)
    if run := shortcut.find(key, given):
        return run(given)  # type: ignore[no-any-return]
    call, tensors = check()
    record = ROWS.forward(call, tensors, current.settings)
    if key and _kernel(call, tensors, given):
        # A repeat writes each field in one piece, and has nothing to copy.
        new = allocator((record.shape[-1], *record.shape[:-1]), record.dtype, record.device)
        if kernel := _kernel(call, tensors, given, new().movedim(0, -1)):

            def apart(given: Tensors) -> tuple[Tensor, Tensor]:
                fields = kernel(given, new())
                return fields[0].data, fields[1].data  # To autograd these are not views, so either may be changed.

            shortcut.keep(key, given.values(), _checked(apart, call, tensors))
    # DTensor gives a wrong gradient for a `select` along a negative dim.
    return record.select(call.dim, 0).clone(), record.select(call.dim, 1).clone()


def _kernel(call: Call, tensors: Tensors, given: Tensors, out: Tensor | None = None) -> RowKernel | None:
    if call.options.group or tensors.keys() != given.keys():
        return None
    return ROWS.repeatable(call, tensors, current.settings, given, out)


def _checked(run: Callable[[Tensors], T], call: Call, tensors: Tensors) -> Callable[[Tensors], T]:
    visible = [role for role, tensor in tensors.items() if modes.can_look(tensor)]
    has_tokens, has_temperatures = "token" in visible, "temperatures" in visible
    classes = tensors["input"].shape[call.dim] if has_tokens else 0

    def checked(given: Tensors) -> T:
        if has_temperatures:
            transforms.check_positive(call.name, given["temperatures"])
        if has_tokens:
            checks.check_within(call, given["token"], classes)
        return run(given)

    return checked if has_tokens or has_temperatures else run
