"""Writes the code that runs what a backend has prepared: it allocates the outputs and the scratch, and launches.

In a script, the n-th given tensor is `tn`, its address is `an`, and the backend's launch is `launch`.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from softfuse.core import private
from softfuse.core.backend import Prepared
from softfuse.core.call import Results, Tensors
from softfuse.core.script import Script
from softfuse.dispatch.family import Finish, first_output


def runner(
    prepared: Prepared[Any], outputs: Tensors, roles: Sequence[str], device: torch.device
) -> Callable[..., Results]:
    """A function of a launch and of a tensor for each role. It has no guard, and returns the outputs."""
    script = Script("run", ["launch", *(f"t{n}" for n in range(len(roles)))])
    script.add(*(f"a{n} = t{n}.data_ptr()" for n in range(len(roles))))
    write_launch(script, prepared, outputs, roles, device, tuple)
    return script.function()


def write_launch(
    script: Script,
    prepared: Prepared[Any],
    outputs: Tensors,
    roles: Sequence[str | None],
    device: torch.device,
    finish: Finish,
    derived: Mapping[str, Callable[..., Tensor]] = {},
) -> None:
    """An output that is among the roles is written in place. A `derived` input is made from the given arguments."""
    if device.type == "cuda" and torch.cuda.device_count() > 1:  # A single GPU is always the current one.
        script.add(
            "if current_device() != gpu:",
            f"    with on_device(gpu): return {script.name}({script.parameters})",
            current_device=private.current_device,
            on_device=torch.cuda.device,
            gpu=device.index,
        )
    given = ", ".join(f"t{n}" for n in range(len(roles)))
    names = {role: f"t{n}" for n, role in enumerate(roles)}
    addresses = {role: f"a{n}" for n, role in enumerate(roles)}
    for role, derive in derived.items():
        script.add(f"{role} = derive_{role}({given})", **{f"derive_{role}": derive})
    for role, like in (outputs | prepared.scratch).items():
        if role in roles:
            script.add(f"increment_version({names[role]})", increment_version=increment_version)
        else:
            layout = {f"{role}_shape": tuple(like.shape), f"{role}_strides": like.stride(), f"{role}_dtype": like.dtype}
            script.add(f"{role} = empty({', '.join(layout)})", empty=private.EMPTY_STRIDED[device.type], **layout)
    operands = ", ".join(f"{role!r}: {names.get(role, role)}" for role in prepared.operands)
    if prepared.prologue:
        script.add(f"prologue({{{operands}}})", prologue=prepared.prologue)
    pointers = ", ".join(addresses.get(role, f"{role}.data_ptr()") for role in prepared.operands)
    script.add(f"launch({{{operands}}})" if prepared.takes_tensors else f"launch({pointers})")
    if prepared.epilogue:
        script.add(f"epilogue({{{operands}}})", epilogue=prepared.epilogue)
    results = [names.get(role, role) for role in outputs]
    if finish is first_output:
        script.add(f"return {results[0]}")
    else:
        packed = f"({', '.join(results)},)"
        script.add(f"return {packed}" if finish is tuple else f"return finish({packed})", finish=finish)
