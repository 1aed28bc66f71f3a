"""The divergence between a student and a teacher, in float64. cuda/kernels/rows/divergence.cuh explains its terms."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from softfuse.core.call import Call, Tensors
from softfuse.reference import transform
from softfuse.reference.state import times

_LOWEST = -1e300
"""Stands for a logarithm of -inf, where two of them would otherwise give NaN."""


class _Side(NamedTuple):
    max: Tensor
    log_sum: Tensor
    """NaN for a row that has no softmax."""
    logs: Tensor


def forward(call: Call, tensors: Tensors) -> tuple[Tensor, Tensor]:
    """The loss, and the record that a kernel's backward pass reads."""
    beta = call.options.beta
    student, teacher = (_side(call, tensors, role) for role in ("input", "teacher"))
    target = _mixture(beta, student, teacher)
    offset = teacher.log_sum - student.log_sum
    of_student = _kl(student.logs, target) if beta > 0 else torch.zeros_like(offset)
    of_teacher = _kl(teacher.logs, target) if beta < 1 else torch.zeros_like(offset)
    loss = beta * of_teacher + (1 - beta) * of_student if 0 < beta < 1 else of_teacher + of_student
    loss = _dropped(loss.masked_fill(offset.isnan(), math.nan), tensors)
    record = torch.cat([student.max, student.log_sum, of_student, teacher.max, teacher.log_sum, of_teacher, offset], -1)
    return loss.squeeze(-1).to(call.dtype), record.detach().to(call.dtype)


def backward(call: Call, tensors: Tensors) -> tuple[Tensor]:
    """The gradient of the student, or of the teacher. It does not use the record, so it can be differentiated."""
    beta, of_teacher = call.options.beta, call.name == "divergence_teacher_backward"
    student, teacher = (_side(call, tensors, role) for role in ("input", "teacher"))
    own, other, role = (teacher, student, "teacher") if of_teacher else (student, teacher, "input")
    probabilities = own.logs.exp()
    if beta == (1 if of_teacher else 0):  # The loss is KL(other || own).
        slope = probabilities - other.logs.exp()
    else:
        ratios = -_gaps(own.logs, _mixture(beta, student, teacher))
        share = 1 if beta in (0, 1) else beta if of_teacher else 1 - beta
        slope = share * probabilities * (ratios - (probabilities * ratios).sum(-1, keepdim=True))
    slope = slope.masked_fill((teacher.log_sum - student.log_sum).isnan(), math.nan) * tensors["grad"]
    gradient = transform.backward(call, tensors, tensors[role].double(), slope, tensors.get("row_mask"))
    return (gradient.masked_fill((tensors["grad"] == 0) & gradient.isnan(), 0.0).to(call.dtype),)


def _dropped(x: Tensor, tensors: Tensors) -> Tensor:
    return x.where(tensors["row_mask"], 0.0) if "row_mask" in tensors else x


def _side(call: Call, tensors: Tensors, role: str) -> _Side:
    u = transform.capped(call, _dropped(tensors[role].double(), tensors))
    if not u.shape[-1]:
        zeros = u.detach().sum(-1, keepdim=True)
        return _Side(zeros, zeros, u)
    top = u.detach().amax(-1, keepdim=True)
    z = times(u - top, transform.factor(call, tensors, u))
    log_sum = z.exp().sum(-1, keepdim=True).log()
    return _Side(top, log_sum, z - log_sum)


def _mixture(beta: float, student: _Side, teacher: _Side) -> Tensor:
    """The log-probabilities that a side is compared with: the mixture's, or the other side's if beta is 0 or 1."""
    if beta in (0, 1):
        return teacher.logs if beta else student.logs
    of_teacher, of_student = (side.logs.clamp(min=_LOWEST) for side in (teacher, student))
    top = torch.maximum(of_teacher, of_student).detach()
    return top + (beta * (of_teacher - top).exp() + (1 - beta) * (of_student - top).exp()).log()


def _gaps(log_a: Tensor, log_b: Tensor) -> Tensor:
    """log b - log a, or 0 where a is zero."""
    has_a = log_a.exp() > 0
    return log_b.where(has_a, 0.0) - log_a.where(has_a, 0.0)


def _kl(log_a: Tensor, log_b: Tensor) -> Tensor:
    a, gaps = log_a.exp(), _gaps(log_a, log_b)
    is_near = (gaps.abs() < 1) & (a > 0)
    near = gaps.where(is_near, 0.0)
    total = (a * (near.expm1() - near)).where(is_near, log_b.exp() - a - a * gaps).sum(-1, keepdim=True)
    return total - total.detach().clamp(max=0.0)
