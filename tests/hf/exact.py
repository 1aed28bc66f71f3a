"""Compares a training step under `apply` with the same model in float64."""

import copy
import functools
import warnings

import torch
from hf.inputs import tokens
from hf.observing import fused_heads, relative_error, step
from torch import nn

IDS = tokens(2, 9)


def exact_loss(logits, labels, vocab_size, num_items_in_batch=None, label_smoothing=0.0, z_loss=0.0, **ignored):
    logits, labels = logits[:, :-1].double().flatten(0, 1), labels[:, 1:].flatten()
    total = nn.functional.cross_entropy(logits, labels, reduction="sum", label_smoothing=label_smoothing)
    total = total + z_loss * logits[labels >= 0].logsumexp(-1).square().sum()
    return total / (num_items_in_batch or (labels >= 0).sum())


def oracle_of(model, **options):
    """A copy in float64. Make it before `apply`."""
    oracle = copy.deepcopy(model).double()
    oracle.loss_function = functools.partial(exact_loss, **options)
    return oracle


def assert_step(model, oracle, is_fused, allowed=2e-5, **arguments):
    ids = IDS.to(model.device)
    with fused_heads() as fused, warnings.catch_warnings():
        warnings.filterwarnings("error" if is_fused else "always", "softfuse.hf.apply")
        output, found = step(model, ids, **arguments)
    stock, expected = step(oracle, ids, **arguments)
    assert (len(fused), output.logits is None, "logits" in output) == (is_fused, is_fused, not is_fused)
    assert type(output) is type(stock)
    assert relative_error(found, expected) < allowed
    if not is_fused:
        assert type(output.logits) is torch.Tensor
        assert relative_error([output.logits], [stock.logits]) < allowed
    return fused
