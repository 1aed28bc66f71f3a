"""cross_entropy and token_logprobs: operations on a row of logits and its tokens, as in cuda/kernels/rows/logits.cuh.

The fields of a state or a record lie along the row's dim. With logits z = factor * u, as in transform.py, a state is
(max of u, sum of exp(power), the token's u), where power = factor * (u - max), followed by:
- for cross_entropy, gap = sum(class weight * (max - u)) and mass = sum(class weight), which label smoothing needs;
- for token_logprobs, moment = sum(power * exp(power)), which the entropy needs.

The record of token_logprobs is (log-probability, entropy, max, log of the sum). If a row has K tokens, its state has K
fields for their u, and its record K for their log-probabilities. An ignored token's log-probability is 0. A row with no
other token is *skipped*: its entropy and its gradient are 0, whatever it holds.

The record of cross_entropy is (loss, the token's class weight, max, log of the sum, pull, spread). `pull` is the
derivative of the loss with respect to the logsumexp, z-loss included. `spread` is label_smoothing / classes.
"""

import math

import torch
from torch import Tensor

from softfuse.core import private
from softfuse.core.call import Call, Tensors
from softfuse.reference import repeats, transform
from softfuse.reference.state import times, weigh

LEAST_POWER = -1024.0
"""A lower clamp for the exponent p in p * exp(p). Its exponential is zero, so p = -inf gives 0 instead of NaN."""


def forward(call: Call, tensors: Tensors) -> Tensor:
    tensors = _with_harmless_temperatures(call, tensors)
    return record(call, tensors, state(call, tensors), tensors["input"].shape[call.dim])


def state(call: Call, tensors: Tensors) -> Tensor:
    dim, token = call.dim, tensors["token"]
    u = transform.capped(call, _zero_if_skipped(call, tensors, tensors["input"]))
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
    may_sum_gradients = token.shape[dim] > 1 and (x.requires_grad or private.functorch_is_active())
    gather = repeats.gather if may_sum_gradients else torch.gather
    return gather(x, dim, token.long().clamp(0, width - 1)).where((token >= 0) & (token < width), 0.0)


def merged(call: Call, tensors: Tensors, states: Tensor) -> Tensor:
    """Merges the states of a row's shards, which are stacked on a new first dim.

    Without label smoothing, the states of a loss need only their first three fields.
    """
    tops, sums, token_logit, *rest = _fields(states, call.dim + 1, 2, tensors["token"].shape[call.dim])
    top, weights, power = weigh(tops, 0, transform.factor(call, tensors, tops))
    if not call.is_loss:
        rest = [weights * (rest[0] + sums * power.clamp(min=LEAST_POWER))]
    elif rest:
        rest = [rest[0] - rest[1] * power.masked_fill(tops.isneginf(), 0.0), rest[1]]
    return torch.cat([top[0], *(field.sum(0) for field in (sums * weights, token_logit, *rest))], call.dim)


def record(call: Call, tensors: Tensors, row_state: Tensor, classes: int | Tensor) -> Tensor:
    """Computes the record from the state of a whole row, which has `classes` logits."""
    top, total, token_logit, *rest = _fields(row_state, call.dim, 2, tensors["token"].shape[call.dim])
    options, log_sum = call.options, (total + (top - top)).log()
    if not call.is_loss:
        logprobs = token_logprobs(call, tensors, token_logit, top, log_sum, classes)
        return torch.cat([logprobs, _zero_if_skipped(call, tensors, log_sum - rest[0] / total), top, log_sum], call.dim)

    ones, valid = torch.ones_like(total), _validity(call, tensors, total, classes)
    logprob = _logprob(call, tensors, token_logit, top, log_sum) * valid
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


def token_logprobs(
    call: Call, tensors: Tensors, token_logit: Tensor, top: Tensor, log_sum: Tensor, classes: int | Tensor
) -> Tensor:
    """The tokens' fields of the record of token_logprobs."""
    logprob = _logprob(call, tensors, token_logit, top, log_sum) * _validity(call, tensors, top, classes)
    return _zero_if_ignored(call, tensors, logprob)


def backward(call: Call, tensors: Tensors) -> Tensor:
    tensors = _with_harmless_temperatures(call, tensors)
    dim, options, token = call.dim, call.options, tensors["token"]
    x = _zero_if_skipped(call, tensors, tensors["input"])
    grad, grad_entropy = upstream(call, tensors)
    # The first two fields are (loss, class weight) or (log-probabilities, entropy).
    first, second, top, log_sum, *rest = record_fields(
        call, tensors, tensors["record"] if "record" in tensors else forward(call, tensors)
    )
    log_p = _logprob(call, tensors, transform.capped(call, x), top, log_sum)
    if call.is_loss:
        pull, spread = rest
        aims = _at_tokens(x, dim, token, (1 - options.label_smoothing) * second) + spread * tensors.get("weight", 1.0)
        dz = grad * (log_p.exp() * pull - aims)
    else:
        joint, total = (each if token.shape[dim] == 1 else each.sum(dim, keepdim=True) for each in (first, grad))
        dz = _at_tokens(x, dim, token, grad) - softmax_part(log_p, joint, second, total, grad_entropy)
    return _zero_if_skipped(call, tensors, transform.backward(call, tensors, x, dz, None))


def upstream(call: Call, tensors: Tensors) -> tuple[Tensor, Tensor]:
    """The gradients of the record's first two fields, with zeros where those fields are constants."""
    first, second, *_ = record_fields(call, tensors, tensors["grad"])
    return _zero_if_ignored(call, tensors, first), _zero_if_skipped(call, tensors, second)


def softmax_part(log_p: Tensor, joint: Tensor, entropy: Tensor, grad: Tensor, grad_entropy: Tensor) -> Tensor:
    """What the gradient of z loses through the softmax, in token_logprobs.

    `joint` and `grad` are the sums of a row's log-probabilities and of their gradients. The row is NaN if `joint` is.
    """
    pull = grad + grad_entropy * (log_p.clamp(min=LEAST_POWER) + entropy)
    return log_p.exp() * pull.masked_fill(joint.isnan(), math.nan)


def is_ignored(call: Call, token: Tensor) -> Tensor:
    ignore_index = call.options.ignore_index
    return torch.zeros_like(token, dtype=torch.bool) if ignore_index is None else token.long() == ignore_index


def is_skipped(call: Call, token: Tensor) -> Tensor | None:
    """For each row, whether it has no token that counts. None if the call can have no such row."""
    count = token.shape[call.dim]
    if call.options.ignore_index is None and count > 0:
        return None
    return is_ignored(call, token) if count == 1 else is_ignored(call, token).all(call.dim, keepdim=True)


def record_fields(call: Call, tensors: Tensors, x: Tensor) -> list[Tensor]:
    """The fields of a record, or of its gradient. The tokens' fields stay together."""
    return _fields(x, call.dim, 0, tensors["token"].shape[call.dim])


def _fields(x: Tensor, dim: int, start: int, tokens: int) -> list[Tensor]:
    """Splits `x` into single fields, except for the tokens' fields, which begin at `start`.

    It avoids `x.split`, whose backward pass mixes plain zeros with DTensors if a field goes unused.
    """
    before = [x.narrow(dim, i, 1) for i in range(start)]
    after = [x.narrow(dim, start + tokens + i, 1) for i in range(x.shape[dim] - start - tokens)]
    return [*before, x.narrow(dim, start, tokens), *after]


def _logprob(call: Call, tensors: Tensors, u: Tensor, top: Tensor, log_sum: Tensor) -> Tensor:
    return times(u - top, transform.factor(call, tensors, top)) - log_sum


def _validity(call: Call, tensors: Tensors, like: Tensor, classes: int | Tensor) -> Tensor:
    """NaN for a token that is out of range and not ignored, and otherwise 1."""
    token = tensors["token"]
    is_valid = (token >= 0) & (token < classes)
    if call.options.ignore_index is not None:
        is_valid = is_valid | is_ignored(call, token)
    return torch.ones_like(like).where(is_valid, math.nan)


def _at_tokens(like: Tensor, dim: int, token: Tensor, values: Tensor) -> Tensor:
    """Rows that hold, at each position, the sum of the values of the tokens there."""
    width, count = like.shape[dim], token.shape[dim]
    if count == 1:
        return values.where(transform.positions(like, dim) == token, 0.0)
    if width == 0 or count == 0:
        return torch.zeros_like(like)
    inside = values.where((token >= 0) & (token < width), 0.0)
    return repeats.scatter_sums(like, dim, token.long().clamp(0, width - 1), inside)


def _with_harmless_temperatures(call: Call, tensors: Tensors) -> Tensors:
    """A skipped row's temperature may be anything, and must not reach a derivative as 0 * NaN."""
    if "temperatures" not in tensors or (skipped := is_skipped(call, tensors["token"])) is None:
        return tensors
    return {**tensors, "temperatures": tensors["temperatures"].where(~skipped, 1.0)}


def _zero_if_ignored(call: Call, tensors: Tensors, values: Tensor) -> Tensor:
    """`values` has one entry for each token."""
    return values if call.options.ignore_index is None else values.masked_fill(is_ignored(call, tensors["token"]), 0.0)


def _zero_if_skipped(call: Call, tensors: Tensors, rows: Tensor) -> Tensor:
    skipped = is_skipped(call, tensors["token"])
    return rows if skipped is None else rows.masked_fill(skipped, 0.0)
