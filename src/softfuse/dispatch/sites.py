"""Enters a call in the replay under the caller's own arguments, so that the next one like it skips their checks."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from softfuse.core.backend import C, Layouts, Settings
from softfuse.core.call import Tensors
from softfuse.core.script import Script
from softfuse.dispatch import execution, modes, replay
from softfuse.dispatch.backends import Choice
from softfuse.dispatch.family import Family, Finish

ValueCheck = Callable[[Any, Sequence[Any]], None]
"""Takes a call and the given arguments, and repeats a check that reads a tensor's values."""


class Site(NamedTuple):
    """A call for which `replay(key, given, numbers)` found no entry."""

    key: replay.Key | None
    roles: tuple[str | None, ...]
    """The role of each given argument, or None for one that is only there for `derived`."""
    given: tuple[Any, ...]
    numbers: tuple[Any, ...] = ()
    with_numbers: Callable[..., Any] | None = None
    """Takes the checked call and other numbers. It checks them, and returns the call that has them, or None if they
    need other tensors."""
    value_checks: tuple[ValueCheck, ...] = ()
    derived: Mapping[str, Callable[..., Tensor]] = {}
    """For an input that the caller does not give, what makes it from the given arguments."""
    shapes: Mapping[str, Sequence[int]] = {}
    """For an output that the caller gets as a view, that view's shape. A replay allocates it so from the start."""


def remember(
    site: Site, family: Family[C], call: C, tensors: Tensors, settings: Settings, choice: Choice, finish: Finish
) -> replay.Entry | None:
    """Keeps an entry for this call and returns it, or returns None if the call cannot be replayed.

    `tensors` are the checked ones. Each must be the caller's own memory, because a replay repeats no copy.
    """
    given = {role: tensor for role, tensor in zip(site.roles, site.given, strict=True) if role}
    if not replay.can_keep(site.key) or {*given, *site.derived} != tensors.keys():
        return None
    if not all(_is_in_place(tensors[role], tensor) for role, tensor in given.items()):
        return None
    revised = partial(_revised, call, site.numbers, site.with_numbers)
    script = None
    if not modes.wants_gradient(given.values()):
        script = _plain_entry(site, given, tensors, revised, choice, finish)
    elif family.differentiate:
        script = _differentiable_entry(
            site, given, tensors, revised, choice, partial(family.differentiate, family), settings, finish
        )
    return replay.keep(site.key, site.given[0], script) if script else None


def _revised(call: C, first: tuple[Any, ...], with_numbers: Any, numbers: tuple[Any, ...]) -> C | None:
    """The call with these numbers in place of the `first`, or None if they need another kernel."""
    if numbers == first:
        return call
    revised: C | None = with_numbers(call, *numbers)
    return revised if revised is not None and revised.variant == call.variant else None


def _plain_entry(
    site: Site, given: Tensors, tensors: Tensors, revised: Callable[..., Any], choice: Choice, finish: Finish
) -> Script | None:
    prepared = choice.prepared
    assert prepared
    if any(given[role].dim() > tensors[role].dim() for role in prepared.resizable):
        return None  # The backend would read these strides from the caller's tensor, where several dims stand for one.

    def bind(numbers: tuple[Any, ...], layouts: Layouts) -> Any:
        call = revised(numbers)
        launch = call and prepared.bind(call, layouts)
        return launch and (call, launch)

    out = next((role for role in choice.outputs if role in given), None)
    script = replay.guarded(site.roles, site.given, site.numbers, bind, prepared.resizable, out)
    script.add("call, launch = bound")
    _write_checks(script, site)
    outputs = choice.outputs | {role: choice.outputs[role].view(shape) for role, shape in site.shapes.items()}
    execution.write_launch(script, prepared, outputs, site.roles, site.given[0].device, finish, site.derived)
    return script


def _differentiable_entry(
    site: Site,
    given: Tensors,
    tensors: Tensors,
    revised: Callable[..., Any],
    choice: Choice,
    differentiate: Callable[..., Any],
    settings: Settings,
    finish: Finish,
) -> Script | None:
    """Autograd gets the tensors in their checked order and shapes, which the backward pass expects."""
    prepared = choice.prepared
    assert prepared
    if site.derived or not all(_is_reshaped(tensors[role], tensor) for role, tensor in given.items()):
        return None
    inputs, shapes = modes.inputs_of(tensors), {f"{role}_shape": tuple(x.shape) for role, x in tensors.items()}
    arguments = [
        f"t{site.roles.index(role)}" + ("" if checked.shape == given[role].shape else f".view({role}_shape)")
        for role, checked in tensors.items()
    ]
    run = execution.runner(prepared, choice.outputs, tuple(tensors), site.given[0].device)
    layouts = replay.layouts_of([tensors[role] for role in prepared.resizable])

    def bind(numbers: tuple[Any, ...], _: Layouts) -> Any:
        call = revised(numbers)
        return call and (
            call,
            differentiate(call, inputs, settings, partial(run, prepared.bind(call, layouts)), finish),
        )

    script = replay.guarded(site.roles, site.given, site.numbers, bind)
    script.add("call, differentiable = bound")
    _write_checks(script, site)
    script.add(f"return differentiable({', '.join(arguments)})", **shapes)
    return script


def _write_checks(script: Script, site: Site) -> None:
    for n, check in enumerate(site.value_checks):
        script.add(f"check{n}(call, given)", **{f"check{n}": check})


def _is_in_place(checked: Tensor, given: Any) -> bool:
    if not isinstance(given, Tensor) or not modes.is_direct(given):
        return False
    return given.numel() > 0 and checked.data_ptr() == given.data_ptr()


def _is_reshaped(checked: Tensor, given: Tensor) -> bool:
    """Whether the two differ only by dims of size 1."""

    def dims(x: Tensor) -> list[tuple[int, int]]:
        return [(size, stride) for size, stride in zip(x.shape, x.stride(), strict=True) if size != 1]

    return dims(checked) == dims(given) and checked.requires_grad == given.requires_grad
