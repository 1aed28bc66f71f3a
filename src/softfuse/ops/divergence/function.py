"""`divergence`."""

from typing import Any

import torch
from torch import Tensor

from softfuse.core.call import Call, Tensors
from softfuse.dispatch import routes
from softfuse.dispatch.family import first_output
from softfuse.dispatch.replay import key_of, replay
from softfuse.dispatch.settings import current
from softfuse.dispatch.sites import Site
from softfuse.ops import checks
from softfuse.ops.checks import transforms
from softfuse.ops.divergence.family import DIVERGENCE, NAME


def divergence(
    student: Tensor,
    teacher: Tensor,
    *,
    beta: float = 0.0,
    temperature: float | Tensor = 1.0,
    softcap: float | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """The divergence (...), in nats and float32, between the softmaxes of two tensors of logits (..., V).

    With teacher P and student Q, `beta=0` gives KL(P‖Q) and `beta=1` gives KL(Q‖P). Between them it gives
    `beta KL(P‖M) + (1 - beta) KL(Q‖M)`, where `M = beta P + (1 - beta) Q`. `softcap` and then `temperature` apply to
    both sides, and the result has no factor of temperature squared.

    A row whose `mask` (...) is False is not read, and gives 0 and a zero gradient. The teacher gets a gradient only if
    it requires one.
    """
    return _divergence(student, teacher, beta, temperature, softcap, mask)


def check_divergence(
    student: Tensor,
    teacher: Tensor,
    beta: float,
    temperature: float | Tensor,
    softcap: float | None,
    mask: Tensor | None,
) -> tuple[Call, Tensors]:
    dtypes = checks.check_logits(NAME, "student", student), checks.check_logits(NAME, "teacher", teacher)
    checks.check_beside(NAME, "teacher", teacher, "student", student)
    if teacher.shape != student.shape:
        raise ValueError(
            f"{NAME}: teacher must have the student's shape {tuple(student.shape)}, not {tuple(teacher.shape)}"
        )
    call = Call(NAME, student.dim() - 1, torch.promote_types(*dtypes))
    call, tensors = transforms.scaled(call, student, 1.0, softcap, temperature)
    tensors["teacher"] = teacher
    if mask is not None:
        checks.check_beside(NAME, "mask", mask, "student", student)
        if mask.dtype != torch.bool:
            raise TypeError(f"{NAME}: mask must be boolean (True keeps a row), not {mask.dtype}")
        if mask.shape != student.shape[:-1]:
            rows = tuple(student.shape[:-1])
            raise ValueError(f"{NAME}: mask must have shape {rows}, a value for each row, not {tuple(mask.shape)}")
        tensors["row_mask"] = mask.unsqueeze(call.dim)
    return _with_beta(call, beta), tensors


@torch.fx.wrap
def _divergence(student: Tensor, teacher: Tensor, beta: float, temperature: Any, softcap: Any, mask: Any) -> Tensor:
    given: tuple[Any, ...] = (student, teacher)
    roles: tuple[str, ...] = ("input", "teacher")
    numbers = (beta, softcap, temperature)
    if isinstance(temperature, Tensor):
        given, roles, numbers = (*given, temperature), (*roles, "temperatures"), (beta, softcap, None)
    if mask is not None:
        given, roles = (*given, mask), (*roles, "row_mask")
    key = key_of((NAME, roles), (), numbers)
    if (result := replay(key, given, numbers)) is not None:
        return result  # type: ignore[no-any-return]
    call, tensors = check_divergence(student, teacher, beta, temperature, softcap, mask)
    site = Site(key, roles, given, numbers, _with_numbers, transforms.value_checks(roles, tensors))
    return routes.forward(DIVERGENCE, call, tensors, current.settings, first_output, site)  # type: ignore[no-any-return]


def _with_numbers(call: Call, beta: float, softcap: float | None, temperature: float | None) -> Call | None:
    scaled = transforms.with_scaling(call, 1.0, softcap, temperature)
    return scaled and _with_beta(scaled, beta)


def _with_beta(call: Call, beta: float) -> Call:
    beta = checks.check_number(NAME, "beta", beta)
    if not 0 <= beta <= 1:
        raise ValueError(f"{NAME}: beta must be from 0 to 1, not {beta}")
    return call._replace(options=call.options._replace(beta=beta))
