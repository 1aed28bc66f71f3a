"""Enters a call in the replay under the caller's own arguments, so that the next one like it skips their checks."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from softfuse.core.backend import C, Settings
from softfuse.core.call import Tensors
from softfuse.dispatch import modes, replay
from softfuse.dispatch.backends import Choice
from softfuse.dispatch.execution import Executable
from softfuse.dispatch.family import Family, Finish, Run

ValueCheck = Callable[[Any, tuple[Tensor, ...]], None]
"""Takes a call and its tensors, and repeats a check that depends on their values or addresses."""


class Site(NamedTuple):
    """A call that `replay.find(key, tensors, numbers)` did not find."""

    key: replay.Key | None
    roles: tuple[str, ...]
    """The role of each of `tensors`. Any further roles are for tensors that the caller makes afresh and appends."""
    tensors: tuple[Any, ...]
    numbers: tuple[Any, ...] = ()
    with_numbers: Callable[..., Any] | None = None
    """Takes the checked call and other numbers. It checks them, and returns the call that has them, or None if
    they need other tensors."""
    value_checks: tuple[ValueCheck, ...] = ()


def remember(
    site: Site, family: Family[C], call: C, tensors: Tensors, settings: Settings, choice: Choice, finish: Finish
) -> None:
    """`tensors` are the checked ones. Nothing is kept unless each is the caller's own memory, so no copy was made."""
    if site.key is None or choice.prepared is None or set(site.roles) != tensors.keys():
        return
    given = dict(zip(site.roles, site.tensors, strict=False))
    if not all(_is_in_place(tensors[role], tensor) for role, tensor in given.items()):
        return
    resizable, device = choice.prepared.resizable, site.tensors[0].device
    if resizable and any(given[role].dim() > tensors[role].dim() for role in resizable.dims):
        return  # The launch reads these strides from the caller's tensor, in which several dims stand for one.
    views = None
    if modes.wants_gradient(given.values()):
        # The backward pass works on what the forward pass saved, so autograd must get tensors of the checked shapes.
        if not all(_is_reshaped(tensors[role], tensor) for role, tensor in given.items()):
            return
        views = [None if tensor.shape == tensors[role].shape else tensors[role].shape for role, tensor in given.items()]
        resizable = None
    executable = Executable(choice.prepared, choice.outputs, site.roles, device)
    roles, first_numbers, with_numbers, value_checks = site.roles, site.numbers, site.with_numbers, site.value_checks
    variant = call.variant

    def bind(*numbers: Any) -> Run | None:
        revised = with_numbers(call, *numbers) if with_numbers and numbers != first_numbers else call
        if revised is not call and (revised is None or revised.variant != variant):
            return None
        if views is None:
            run = executable.bind(revised, finish)
        else:
            run = _differentiable(family, revised, settings, roles, views, executable.bind(revised, tuple), finish)
        return _checked(run, value_checks, revised) if value_checks else run

    replay.keep(site.key, roles, site.tensors, site.numbers, bind, resizable)


def _differentiable(
    family: Family[C], call: C, settings: Settings, roles: tuple[str, ...], views: list[Any], run: Run, finish: Finish
) -> Run:
    differentiate = family.differentiate
    assert differentiate

    def differentiable(given: tuple[Tensor, ...]) -> Any:
        tensors = {r: x if shape is None else x.view(shape) for r, x, shape in zip(roles, given, views, strict=True)}
        return differentiate(call, tensors, settings, run, finish)

    return differentiable


def _checked(run: Run, value_checks: tuple[ValueCheck, ...], call: Any) -> Run:
    def checked(given: tuple[Tensor, ...]) -> Any:
        for check in value_checks:
            check(call, given)
        return run(given)

    return checked


def _is_in_place(checked: Tensor, given: Any) -> bool:
    if not isinstance(given, Tensor) or not modes.is_direct(given):
        return False
    return given.numel() > 0 and checked.data_ptr() == given.data_ptr()


def _is_reshaped(checked: Tensor, given: Tensor) -> bool:
    """Whether the two differ only by dims of size 1."""

    def dims(x: Tensor) -> list[tuple[int, int]]:
        return [(size, stride) for size, stride in zip(x.shape, x.stride(), strict=True) if size != 1]

    return dims(checked) == dims(given) and checked.requires_grad == given.requires_grad
