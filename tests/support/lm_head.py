"""Inputs for the LM head, and comparisons with its formula in float64."""

import re

import pytest
import torch

import softfuse
from support import exact_loss, transformed


def head(rows, features, classes, dtype=torch.bfloat16, device="cpu", tokens=None, ignored=0.0):
    """(input, weight, tokens). The logits spread by 3 around -10, so that a padded logit of 0 would show."""
    x, w = torch.randn(rows, features), torch.randn(classes, features) * 3 / features**0.5
    x[:, 0], w[:, 0] = 10, -1
    token = torch.randint(classes, (rows,) if tokens is None else (rows, tokens))
    token[torch.rand(token.shape) < ignored] = -100
    return x.to(device, dtype), w.to(device, dtype), token.to(device)


def exact_logits(x, w, linear_bias=None, logit_scale=1.0):
    return (
        torch.nn.functional.linear(x.double(), w.double(), None if linear_bias is None else linear_bias.double())
        * logit_scale
    )


def exact_linear_loss(
    x, w, target, *, linear_bias=None, logit_scale=1.0, ignore_index=-100, max_memory=None, **options
):
    x = x.masked_fill((target == ignore_index)[..., None], 0.0)
    logits = exact_logits(x, w, linear_bias, logit_scale).reshape(-1, len(w))
    loss = exact_loss(logits, target.flatten(), ignore_index=ignore_index, **options)
    return loss.view(target.shape) if loss.dim() else loss


def exact_linear_logprobs(
    x, w, tokens, *, linear_bias=None, logit_scale=1.0, ignore_index=-100, max_memory=None, **options
):
    several = tokens if tokens.dim() == x.dim() else tokens[..., None]
    ignored = several == ignore_index
    x = x.masked_fill(ignored.all(-1, keepdim=True), 0.0)
    logits = transformed(exact_logits(x, w, linear_bias, logit_scale), **options)
    log_p, several = logits.log_softmax(-1), several.long().masked_fill(ignored, 0)
    entropy = -(log_p.exp() * log_p.clamp(min=-1e4)).sum(-1).masked_fill(ignored.all(-1), 0.0)
    is_top1 = (logits.gather(-1, several) >= logits.amax(-1, keepdim=True)) & ~ignored
    return log_p.gather(-1, several).masked_fill(ignored, 0.0).view(tokens.shape), entropy, is_top1.view(tokens.shape)


ORACLES = {softfuse.linear_cross_entropy: exact_linear_loss, softfuse.linear_token_logprobs: exact_linear_logprobs}


def row_error(found, exact):
    """The largest relative error of a row. A row far smaller than the typical one is judged against that one."""
    found, exact = (each.double().reshape(-1, each.shape[-1]) for each in (found, exact))
    norms = exact.norm(dim=1)
    return ((found - exact).norm(dim=1) / norms.clamp(min=0.1 * norms.mean().item() + 1e-300)).max().item()


def assert_right(function, x, w, tokens, *, frozen=(), entropy=False, slack=1.0, **options):
    """Checks the results, and the gradients under a different weight for each token. Returns both."""
    given = {"input": x, "linear_weight": w} | {role: options.pop(role) for role in {"linear_bias"} & options.keys()}
    runs = []
    for run, dtype in ((function, x.dtype), (ORACLES[function], torch.float64)):
        leaves = {role: t.detach().to(dtype).requires_grad_(role not in frozen) for role, t in given.items()}
        bias = {role: leaves[role] for role in {"linear_bias"} & leaves.keys()}
        results = run(leaves["input"], leaves["linear_weight"], tokens, **bias, **options)
        results, wanted = (
            results if isinstance(results, tuple) else (results,),
            [t for t in leaves.values() if t.requires_grad],
        )
        generator = torch.Generator().manual_seed(1)
        upstream = [torch.rand(each.shape, generator=generator).add(0.5).to(each) for each in results[: 1 + entropy]]
        runs.append((results, torch.autograd.grad(results[: 1 + entropy], wanted, upstream) if wanted else ()))
    (results, grads), (exact_results, exact_grads) = runs
    allowed = slack * (1e-12 if x.dtype == torch.float64 else 2e-5)
    for result, exact in zip(results[:2], exact_results, strict=False):
        assert result.dtype == torch.promote_types(x.dtype, torch.float32)
        torch.testing.assert_close(result.double(), exact, rtol=allowed, atol=allowed, equal_nan=True)
    assert all(map(torch.equal, results[2:], exact_results[2:]))
    for grad, exact in zip(grads, exact_grads, strict=True):
        assert grad.dtype == x.dtype
        # A repaired slope is rounded twice, and the scaled input and the result once each.
        assert (error := row_error(grad, exact)) <= 2 * torch.finfo(x.dtype).eps + 5 * allowed, error
    return results, grads


def least_memory(function, *arguments, **options):
    """The `max_memory` that a call asks for when it is given none."""
    with pytest.raises(ValueError, match="max_memory of 0 bytes is too small") as caught:
        softfuse.explain(function, *arguments, **options | {"max_memory": 0})
    return int(re.search(r"pass at least (\d+)", str(caught.value))[1])


def trainable(*tensors):
    return [tensor.detach().requires_grad_() for tensor in tensors]
