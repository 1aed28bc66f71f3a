"""The next-token loss of transformers' language models."""

import math
from typing import Any

import torch
from torch import Tensor

from softfuse.core.tensors import without_autocast
from softfuse.hf.logits import LazyLogits
from softfuse.ops.checks import check_tensor
from softfuse.ops.lm_head.functions import linear_cross_entropy
from softfuse.ops.rows.losses import cross_entropy


def causal_lm_loss(
    logits: Tensor,
    labels: Tensor | None,
    vocab_size: int | None = None,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    *,
    weight: Tensor | None = None,
    reduction: str | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
    inplace_backward: bool = False,
    group: "torch.distributed.ProcessGroup | None" = None,
    vocab_start: int | None = None,
    max_memory: int | None = None,
    **kwargs: Any,
) -> Tensor:
    """Transformers' next-token loss, without a float32 copy of the logits: `model.loss_function = causal_lm_loss`.

    `labels` is shifted by one token, unless `shift_labels` gives labels that are already shifted. The loss is the mean
    over the labels that are not ignored or, with `num_items_in_batch`, their sum divided by that number. The
    keyword-only options are those of `cross_entropy`; bind them with `functools.partial`. Models forward their own
    keyword arguments to the loss, and like transformers' loss this function ignores the ones that it does not know.

    Under `apply`, the model passes a stand-in for its logits. The loss is then that of `linear_cross_entropy`, whose
    scratch `max_memory` bounds.
    """
    name = "causal_lm_loss"
    if not isinstance(logits, LazyLogits):
        check_tensor(name, "logits", logits)
    elif logits.product.values or softcap is not None:
        logits = logits.materialized()
    argument, targets = ("labels", labels) if shift_labels is None else ("shift_labels", shift_labels)
    check_tensor(name, argument, targets)
    assert targets is not None
    if num_items_in_batch is not None and reduction not in (None, "sum"):
        raise ValueError(f"{name}: num_items_in_batch divides the sum, so reduction cannot be {reduction!r}")
    if logits.dim() < 2 or (group is None and vocab_size not in (None, logits.shape[-1])):
        raise ValueError(
            f"{name}: logits must have shape (..., tokens, {vocab_size or 'V'}), not {tuple(logits.shape)}"
        )
    if targets.dim() == 0 or targets.numel() != math.prod(logits.shape[:-1]):
        shapes = f"{tuple(targets.shape)}, but logits has {tuple(logits.shape)}"
        raise ValueError(f"{name}: {argument} needs one entry for each token, and has shape {shapes}")
    if shift_labels is None:
        targets = torch.nn.functional.pad(targets, (0, 1), value=ignore_index)[..., 1:]
    targets = targets.to(logits.device).reshape(logits.shape[:-1])

    if reduction is None:
        reduction = "mean" if num_items_in_batch is None else "sum"
    options: dict[str, Any] = {"weight": weight, "ignore_index": ignore_index, "reduction": reduction}
    options |= {"label_smoothing": label_smoothing, "z_loss": z_loss, "group": group, "vocab_start": vocab_start}
    if isinstance(logits, LazyLogits):
        head, options = logits.product, options | logits.formula.options()
        head.check_unchanged()
        with without_autocast(logits.device):
            loss = linear_cross_entropy(
                head.input, head.weight, targets, linear_bias=head.bias, max_memory=max_memory, **options
            )
        head.is_fused = True
    else:
        loss = cross_entropy(
            logits.movedim(-1, 1), targets, softcap=softcap, inplace_backward=inplace_backward, **options
        )
    if num_items_in_batch is None:
        return loss
    return loss / (num_items_in_batch.to(loss.device) if isinstance(num_items_in_batch, Tensor) else num_items_in_batch)
