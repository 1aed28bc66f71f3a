"""Runs what a backend has prepared: allocates the outputs and the scratch, and launches."""

import operator
from collections.abc import Callable
from typing import Any, Generic

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from softfuse.core import private
from softfuse.core.backend import C, Prepared
from softfuse.core.call import Tensors
from softfuse.dispatch.family import Finish, Run


class Executable(Generic[C]):
    """For tensors that arrive in the order of `roles`. An output among them is written in place."""

    def __init__(self, prepared: Prepared[C], outputs: Tensors, roles: tuple[str, ...], device: torch.device) -> None:
        new = {role: like for role, like in (outputs | prepared.scratch).items() if role not in roles}
        everything = (*roles, *new)
        self._prepared, self._gpu = prepared, device.index if device.type == "cuda" else None
        self._allocators = [private.allocator(like, device.type) for like in new.values()]
        self._written = [roles.index(role) for role in outputs if role in roles]
        self._reorder = None if everything == prepared.operands else _picker(everything, prepared.operands)
        self._outputs = _picker(everything, tuple(outputs))

    def bind(self, call: C, finish: Finish) -> Run:
        """Its function sets the host time of a small call, so it reads nothing but local variables."""
        launch, gpu, current_device = self._prepared.bind(call), self._gpu, private.current_device
        allocators, written, reorder, outputs = self._allocators, self._written, self._reorder, self._outputs

        def run(tensors: tuple[Tensor, ...]) -> Any:
            if gpu is not None and current_device() != gpu:
                with torch.cuda.device(gpu):
                    return self.bind(call, finish)(tensors)
            for allocate in allocators:
                tensors += (allocate(),)
            for place in written:
                increment_version(tensors[place])
            launch(reorder(tensors) if reorder else tensors)
            return finish(outputs(tensors))

        return run


def _picker(roles: tuple[str, ...], wanted: tuple[str, ...]) -> Callable[[tuple[Tensor, ...]], tuple[Tensor, ...]]:
    places = [roles.index(role) for role in wanted]
    return operator.itemgetter(*places) if len(places) > 1 else operator.itemgetter(slice(places[0], places[0] + 1))
