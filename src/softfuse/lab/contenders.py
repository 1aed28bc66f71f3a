"""The implementations that the benchmark sets side by side, each called the way its users would."""

import importlib
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

import softfuse
from softfuse.lab.cases import Case

Function = Callable[[Tensor], Tensor]
EPS = 1e-5


class NotOffered(Exception):
    """The contender has no such operation."""


@dataclass(frozen=True)
class Contender:
    name: str
    build: Callable[[Case], Function]
    module: str | None = None
    """A package that must be installed; such a contender needs a GPU too."""
    compiles_slowly: bool = False

    def runs_on(self, device: torch.device) -> bool:
        return self.module is None or (device.type == "cuda" and importlib.util.find_spec(self.module) is not None)


def _softfuse(case: Case) -> Function:
    return partial(getattr(softfuse, case.operation), dim=case.dim)


def _torch(case: Case) -> Function:
    dim = case.dim
    if case.operation != "rms_softmax":
        function = getattr(torch, case.operation)
        return lambda x: function(x, dim)
    if case.on_last_dim:
        return lambda x: torch.softmax(torch.nn.functional.rms_norm(x, x.shape[-1:], eps=EPS), dim)
    return lambda x: torch.softmax(x * torch.rsqrt(x.square().mean(dim, keepdim=True) + EPS), dim)


def compiled(case: Case) -> Function:
    torch.compiler.reset()  # Each shape gets a kernel of its own, with no limit on recompilations.
    return torch.compile(_torch(case), fullgraph=True, dynamic=False)


def _last_dim_softmax(module: str, function: str, case: Case) -> Function:
    if case.operation != "softmax" or not case.on_last_dim:
        raise NotOffered
    softmax = getattr(importlib.import_module(module), function)
    return lambda x: softmax(x.view(-1, x.shape[-1])).view(x.shape)


SOFTFUSE = Contender("softfuse", _softfuse)
PEERS = (
    Contender("torch", _torch),
    Contender("compile", compiled, compiles_slowly=True),
    Contender("quack", partial(_last_dim_softmax, "quack.softmax", "softmax"), "quack", compiles_slowly=True),
    Contender(
        "liger",
        partial(_last_dim_softmax, "liger_kernel.transformers.functional", "liger_softmax"),
        "liger_kernel",
        compiles_slowly=True,
    ),
)
