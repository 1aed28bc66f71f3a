"""cross_entropy and token_logprobs: operations on a row of logits and one token, as in cuda/kernels/rows/logits.cuh.

The fields of a state or a record lie along the row's dim. With logits z = factor * u, as in transform.py, a state is
(max of u, sum of exp(power), the token's u), where power = factor * (u - max), followed by:
- for cross_entropy, gap = sum(class weight * (max - u)) and mass = sum(class weight), which label smoothing needs;
- for token_logprobs, moment = sum(power * exp(power)), which the entropy needs.

The record of token_logprobs is (log-probability, entropy, max, log of the sum). If a row has K tokens, its state has K
fields for their u, and its record K for their log-probabilities. `backward` takes only one token.

The record of cross_entropy is (loss, the token's class weight, max, log of the sum, pull, spread). `pull` is the
derivative of the loss with respect to the logsumexp, z-loss included. `spread` is label_smoothing / classes.
"""

import math

import torch
from torch import Tensor

from softfuse.core.call import Call, Tensors
from softfuse.reference import transform
from softfuse.reference.state import times, weigh

LEAST_POWER = -1024.0
"""A lower clamp for the exponent p in p * exp(p). Its exponential is zero, so p = -inf gives 0 instead of NaN."""


def forward(call: Call, tensors: Tensors) -> Tensor:
    return record(call, tensors, state(call, tensors), tensors["input"].shape[call.dim])


def state(call: Call, tensors: Tensors) -> Tensor:
    dim, token = call.dim, tensors["token"]
    u = transform.capped(call, _zero_if_ignored(call, tensors, tensors["input"]))
    width, zeros = u.shape[dim], u.narrow(dim, 0, 0).sum(dim, keepdim=True)
    top, terms, power, token_logit = zeros.detach() - math.inf, u, u, zeros.expand(token.shape)
    if width:
        top, terms, power = weigh(u, dim, transform.factor(call, tensors, u))
        token_logit = picked(u, dim, token)
    if not call.is_loss:
        rest = [(terms * power.clamp(min=LEAST_POWER)).sum(dim, keepdim=True)]
    elif call.options.label_smoothing:
        weight = tensors.get("weight", torch.ones_like(transform.positions(u, dim), dtype=u.dtype))
        rest = [-(weight * power).sum(dim, keepdim=True), zeros + weight.sum()]
    else:
        rest = [zeros, zeros]
    return torch.cat([top, terms.sum(dim, keepdim=True), token_logit, *rest], dim)


def picked(x: Tensor, dim: int, token: Tensor) -> Tensor:
    """The value of `x` at each token along `dim`, and 0 for a token outside the row."""
    width = x.shape[dim]
    return x.gather(dim, token.long().clamp(0, width - 1)).where((token >= 0) & (token < width), 0.0)


def merged(call: Call, tensors: Tensors, states: Tensor) -> Tensor:
    """Merges the states of a row's shards, which are stacked on a new first dim.

    Without label smoothing, the states of a loss need only their first three fields.
    """
    tops, sums, token_logit, *rest = _state_fields(states, call.dim + 1, tensors["token"].shape[call.dim])
    top, weights, power = weigh(tops, 0, transform.factor(call, tensors, tops))
    if not call.is_loss:
        rest = [weights * (rest[0] + sums * power.clamp(min=LEAST_POWER))]
    elif rest:
        rest = [rest[0] - rest[1] * power.masked_fill(tops.isneginf(), 0.0), rest[1]]
    return torch.cat([top[0], *(field.sum(0) for field in (sums * weights, token_logit, *rest))], call.dim)


def record(call: Call, tensors: Tensors, row_state: Tensor, classes: int | Tensor) -> Tensor:
    """Computes the record from the state of a whole row, which has `classes` logits."""
    top, total, token_logit, *rest = _state_fields(row_state, call.dim, tensors["token"].shape[call.dim])
    token, options = tensors["token"], call.options
    nan_if_invalid = torch.zeros_like(total).where((token >= 0) & (token < classes), math.nan)
    valid = 1 + _zero_if_ignored(call, tensors, nan_if_invalid)
    log_sum = (total + (top - top)).log()
    logprob = (times(token_logit - top, transform.factor(call, tensors, top)) - log_sum) * valid
    if not call.is_loss:
        return torch.cat([logprob, log_sum - rest[0] / total, top, log_sum], call.dim)

    ones = torch.ones_like(total)
    weight = tensors.get("token_weight", ones)
    token_share, spread = (1 - options.label_smoothing) * weight, ones * options.label_smoothing / classes
    loss, pull = -token_share * logprob, token_share * valid
    if options.label_smoothing:
        gap, mass = rest
        loss, pull = loss + spread * (mass * log_sum + gap), pull + spread * mass
    if options.z_loss:
        logsumexp = top + log_sum
        loss, pull = loss + options.z_loss * logsumexp * logsumexp, pull + 2 * options.z_loss * logsumexp
    counted = [_zero_if_ignored(call, tensors, field) for field in (loss, weight)]
    return torch.cat([*counted, top, log_sum, pull, spread], call.dim)


def backward(call: Call, tensors: Tensors) -> Tensor:
    dim, options, token = call.dim, call.options, tensors["token"]
    x = _zero_if_ignored(call, tensors, tensors["input"])
    grad = _fields(_zero_if_ignored(call, tensors, tensors["grad"]), dim)
    # The first two fields are (loss, class weight) or (log-probability, entropy).
    first, second, top, log_sum, *rest = _fields(
        tensors["record"] if "record" in tensors else forward(call, tensors), dim
    )
    log_p = times(transform.capped(call, x) - top, transform.factor(call, tensors, x)) - log_sum
    is_token = transform.positions(x, dim) == token
    if call.is_loss:
        pull, spread = rest
        soft_targets = ((1 - options.label_smoothing) * second).where(is_token, 0.0) + spread * tensors.get(
            "weight", 1.0
        )
        dz = grad[0] * (log_p.exp() * pull - soft_targets)
    else:
        pull = (grad[0] + grad[1] * (log_p.clamp(min=LEAST_POWER) + second)).masked_fill(first.isnan(), math.nan)
        dz = grad[0].where(is_token, 0.0) - log_p.exp() * pull
    return _zero_if_ignored(call, tensors, transform.backward(call, tensors, x, dz, None))


def _fields(x: Tensor, dim: int) -> list[Tensor]:
    """Replaces `x.split(1, dim)`, whose backward pass mixes plain zeros with DTensors if a field goes unused."""
    return [x.narrow(dim, i, 1) for i in range(x.shape[dim])]


def _state_fields(x: Tensor, dim: int, tokens: int) -> list[Tensor]:
    """Like `_fields`, but the tokens' fields stay together."""
    fields = _fields(x, dim)
    return [*fields[:2], x.narrow(dim, 2, tokens), *fields[2 + tokens :]]


def _zero_if_ignored(call: Call, tensors: Tensors, values: Tensor) -> Tensor:
    ignore_index = call.options.ignore_index
    return values if ignore_index is None else values.masked_fill(tensors["token"].long() == ignore_index, 0.0)
