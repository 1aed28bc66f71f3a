"""What `dispatch` needs to know about a family of operations."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic

import torch
from torch import Tensor

from softfuse.core.backend import Backend, C, Settings
from softfuse.core.call import Results, Tensors

Route = Callable[[C, Tensors, Settings], Results]
Run = Callable[..., Any]
"""A call whose other arguments are bound. It takes the tensors, in the order of their roles."""
Inputs = dict[str, tuple[torch.dtype, bool]]
"""The dtype of each input, and whether it requires a gradient, by role."""
Finish = Callable[[Results], Any]
"""Turns an operation's outputs into what its public function returns."""


def first_output(results: Results) -> Tensor:
    """The `Finish` of a function that returns the first output as it is."""
    return results[0]


def unwrapped_apply(node: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`node.apply` without its Python wrapper, which only serves torch.func. That takes the formula route."""
    return super(torch.autograd.Function, node).apply  # type: ignore[misc,no-any-return]


@dataclass(frozen=True, eq=False)
class Operator(Generic[C]):
    """How a family's calls cross into `torch.ops.softfuse`."""

    pack: Callable[[C, Tensors, Settings], Sequence[Any]]
    unpack: Callable[[str, Sequence[Any]], tuple[C, Tensors, Settings]]
    """Takes the operator's name and its arguments."""
    returns: Finish
    """Gives the outputs the form that the schema declares: a tensor, a tuple or a list."""
    formula: Route[C]
    """`Family.formula` for use inside the operator. It gives every output, and may use no `autograd.Function`."""


@dataclass(frozen=True, eq=False)
class Family(Generic[C]):
    """Operations whose calls are a C."""

    backends: tuple[Backend[C], ...]
    """In order of preference. The reference serves if none of them can."""
    outputs: Callable[[C, Tensors], Tensors]
    """Declares the outputs, by role, as uninitialised tensors on the inputs' device."""
    reference: Route[C]
    """Computes the outputs in a backend's place, with the declared layout."""
    formula: Route[C]
    """The reference, for autograd or a transform to look into. It may leave out outputs that only a kernel needs."""
    operator: Operator[C]
    missing_gradient: Callable[[C, Tensors], str | None]
    """Given that some tensor needs a gradient, why `differentiate` cannot give it."""
    differentiate: Callable[["Family[C]", C, Inputs, Settings, Run, Finish], Run] | None = None
    """Makes the function `finish(run(*tensors))`, with a backward pass from `routes.backward`. A replay keeps it."""
    prefers_formula: Callable[[C, Tensors, Settings], str | None] | None = None
    """Why a forward pass is better left open to autograd and compilers, although nothing has to look inside it."""
    own_route: Callable[[C], Route[C] | None] | None = None
    """For a call that no single backend computes, such as one with a collective inside, what computes it instead."""
