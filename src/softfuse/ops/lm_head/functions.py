"""linear_cross_entropy and linear_token_logprobs."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from softfuse.dispatch import routes
from softfuse.dispatch.settings import current
from softfuse.ops.lm_head import checks
from softfuse.ops.lm_head.family import LM_HEAD
from softfuse.ops.rows import losses, sums


class LinearTokenLogprobs(NamedTuple):
    logprobs: Tensor
    entropy: Tensor
    is_top1: Tensor


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    max_memory: int | None = None,
    options: object = None,
    group: "torch.distributed.ProcessGroup | None" = None,
    vocab_start: int | None = None,
) -> Tensor:
    """The cross-entropy of `input` (..., H) under the head `linear_weight` (V, H), with `target` (...).

    It is a drop-in for `torch.nn.functional.linear_cross_entropy`, and ignores that function's `options`. The logits
    are `logit_scale * (input @ linear_weight.T + linear_bias)`, in float32, and so is the loss. `max_memory` bounds the
    scratch in bytes, and is 4 GiB by default. The ranks of `group` hold consecutive slices of the head's rows. The
    other arguments are those of `cross_entropy`.
    """
    loss = (weight, reduction, ignore_index, label_smoothing, z_loss)
    return _loss(input, linear_weight, target, linear_bias, *loss, logit_scale, softcap, max_memory, group, vocab_start)


def linear_token_logprobs(
    input: Tensor,
    linear_weight: Tensor,
    tokens: Tensor,
    *,
    linear_bias: Tensor | None = None,
    temperature: float | Tensor = 1.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    ignore_index: int | None = -100,
    max_memory: int | None = None,
    group: "torch.distributed.ProcessGroup | None" = None,
    vocab_start: int | None = None,
) -> LinearTokenLogprobs:
    """The log-probabilities of `tokens`, (...) or (..., K), each row's entropy, and whether no logit beats a token's.

    The logits are as in `linear_cross_entropy`, divided by `temperature`, which may be one for each row. An ignored
    token gives 0 and False. A row whose tokens are all ignored has an entropy of 0, and no effect on any gradient.
    """
    options = (temperature, logit_scale, softcap, ignore_index, max_memory, group, vocab_start)
    found = _logprobs(input, linear_weight, tokens, linear_bias, *options)
    return LinearTokenLogprobs(found[0], found[1], found[2])


@torch.fx.wrap
def _loss(input: Tensor, linear_weight: Tensor, target: Tensor, *rest: Any) -> Tensor:
    checked = checks.check_loss(input, linear_weight, target, *rest)
    if isinstance(checked, checks.Unfused):
        return losses.cross_entropy(checked.logits(), target, **checked.options)
    value, counts, *_ = routes.forward(LM_HEAD, checked.call, checked.tensors, current.settings)
    if checked.reduction == "none":
        return _shaped(value, input.shape[:-1])
    total = sums.total(value, [0]).squeeze()
    return total if checked.reduction == "sum" else total / sums.total(counts, [0]).squeeze()


@torch.fx.wrap
def _logprobs(input: Tensor, linear_weight: Tensor, tokens: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    call, tensors, _ = checks.check_logprobs(input, linear_weight, tokens, *rest)
    value, entropy, is_top1, *_ = routes.forward(LM_HEAD, call, tensors, current.settings)
    return _shaped(value, tokens.shape), _shaped(entropy, input.shape[:-1]), is_top1.reshape(tokens.shape)


def _shaped(result: Tensor, shape: torch.Size) -> Tensor:
    """A copy, because autograd does not let the caller change a view of one of several outputs in place."""
    return result.reshape(shape).clone()
