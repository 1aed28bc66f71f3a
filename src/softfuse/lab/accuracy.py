"""The plain formulas in float64, which results are checked against, and the measures of relative error."""

import math
from typing import Any

import torch
from torch import Tensor

from softfuse.core.call import PENALTIES, PER_TOKEN_ROLES
from softfuse.reference import philox

TOP_P_SLACK = 2e-7
ADJUSTMENTS = ("softcap", *PENALTIES, *PER_TOKEN_ROLES)


def formula(name: str, x: Tensor, dim: int = -1, eps: float = 1e-5) -> Tensor:
    """A row operation in float64. `logsumexp` removes `dim`.

    It shares no code with the reference backend, so that each checks the other.
    """
    x = x.double()
    if name == "rms_softmax":
        x = x / (x.square().mean(dim, keepdim=True) + eps).sqrt()
    top = x.detach().amax(dim, keepdim=True)
    if name == "logsumexp":
        top = torch.where(top.isinf(), 0.0, top)
    weights = (x - top).exp()
    total = weights.sum(dim, keepdim=True)
    if name == "logsumexp":
        return (top + total.log()).squeeze(dim)
    return (x - top) - total.log() if name == "log_softmax" else weights / total


def masked(name: str, z: Tensor, keep: Tensor, dim: int = -1) -> Tensor:
    """softmax or log_softmax of the entries where `keep` is True. A fully masked row gives 0 or -inf."""
    z = z.double().where(keep, -math.inf)
    empty = z.isneginf().all(dim, keepdim=True)
    return formula(name, z.where(~empty, 0.0), dim).where(~empty, 0.0 if name == "softmax" else -math.inf)


def token_logprobs(z: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
    logprobs = formula("log_softmax", z)
    entropy = -(logprobs.exp() * logprobs.where(~logprobs.isneginf(), 0.0)).sum(-1)
    return logprobs.gather(-1, tokens.long()[..., None]).squeeze(-1), entropy


def divergence(student: Tensor, teacher: Tensor, beta: float = 0.0) -> Tensor:
    """The textbook formula, in which 0 * log 0 is 0."""

    def kl(log_a: Tensor, log_b: Tensor) -> Tensor:
        has_mass = log_a.exp() > 0
        return (log_a.exp() * (log_a.where(has_mass, 0.0) - log_b.where(has_mass, 0.0))).sum(-1)

    log_q, log_p = formula("log_softmax", student), formula("log_softmax", teacher)
    if beta in (0, 1):
        return kl(log_q, log_p) if beta else kl(log_p, log_q)
    log_m = torch.logaddexp(log_p.clamp(min=-1e300) + math.log(beta), log_q.clamp(min=-1e300) + math.log1p(-beta))
    return beta * kl(log_p, log_m) + (1 - beta) * kl(log_q, log_m)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    keep: Tensor,
    scale: float | None = None,
    bias: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp of attention, from the whole matrix of scores. Heads are on dim -3."""
    key, value = (x.double().repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    z = query.double() @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    z = z if softcap is None else softcap * torch.tanh(z / softcap)
    z = (z if bias is None else z + bias.double().where(keep, 0.0)).where(keep, -math.inf)
    sink = z.new_tensor(-math.inf) if sinks is None else sinks.double()[:, None, None]
    z = torch.cat([z, sink.expand(*z.shape[:-1], 1)], -1)
    empty = z.isneginf().all(-1, keepdim=True)
    lse = formula("logsumexp", z.where(~empty, 0.0)).where(~empty[..., 0], -math.inf)
    return masked("softmax", z, ~z.isneginf())[..., :-1] @ value, lse


def unpacked(mask: Tensor, width: int) -> Tensor:
    """A boolean for each token, from booleans or from int32 words with a bit for each token."""
    tokens = torch.arange(width, device=mask.device)
    return mask if mask.dtype == torch.bool else (mask[..., tokens // 32] >> (tokens % 32)) % 2 == 1


def adjusted(x: Tensor, **settings: Any) -> Tensor:
    """A matrix of logits after those of the sampler's `settings` that come before the temperature."""

    def column(name: str, default: float) -> Tensor:
        return torch.as_tensor(settings.get(name, default), dtype=torch.float64).to(x.device).reshape(-1, 1)

    x, width, softcap = x.double(), x.shape[-1], column("softcap", math.inf)
    x = torch.where(softcap.isinf(), x, softcap * torch.tanh(x / softcap)).add(settings.get("bias", 0.0))
    counts: Tensor = settings.get("counts", torch.zeros_like(x)).double()
    penalty = column("repetition_penalty", 1.0)
    repeated = (counts > 0) | (unpacked(settings["in_prompt"], width) if "in_prompt" in settings else False)
    x = torch.where(repeated, torch.where(x < 0, x * penalty, x / penalty), x)
    x = x - (column("frequency_penalty", 0.0) * counts + column("presence_penalty", 0.0) * (counts > 0))
    if "allowed" in settings:
        x = x.where(unpacked(settings["allowed"], width), -math.inf)
    return x


def filtered(
    x: Tensor,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor = 0,
    top_p: float | Tensor = 1.0,
    min_p: float | Tensor = 0.0,
) -> Tensor:
    """The log-probabilities that sampling draws from, for a matrix of logits."""
    settings = (temperature, top_k, top_p, min_p)
    t, k, p, least = (torch.as_tensor(each, dtype=torch.float64).to(x.device).reshape(-1, 1) for each in settings)
    ordered, order = x.double().sort(dim=-1, descending=True, stable=True)
    # For each logit, the number of logits in its row that are strictly larger.
    larger = torch.searchsorted(-ordered.contiguous(), -ordered.contiguous())
    z = (ordered - ordered[:, :1]) / t.where(t > 0, 1.0)
    keep = (larger < k) | (k <= 0)
    probabilities = masked("softmax", z, keep)
    keep &= ((probabilities.cumsum(-1) - probabilities).gather(-1, larger) < p) | (p >= 1)
    keep &= (z >= least.log()) & ((t > 0) | (order == order[:, :1]))
    return torch.empty_like(z).scatter(-1, order, masked("log_softmax", z, keep))


def sampling_error(x: Tensor, tokens: Tensor, logprobs: Tensor, **settings: Any) -> float:
    """The largest error in the log-probabilities of the sampled tokens.

    With a `seed`, the distance of each row's random number from its token's interval of the CDF is an error too. The
    kernels round weights to float32, so a cumulative sum within that rounding of top-p may keep one token more or
    fewer. Each row therefore counts its best match among three top-p values, `TOP_P_SLACK` apart.
    """
    seed, *counter = (settings.pop(name, None) for name in ("seed", "position", "draw"))
    if early := {name: settings.pop(name) for name in ADJUSTMENTS if name in settings}:
        x = adjusted(x, **early)
    top_p, errors = torch.as_tensor(settings.pop("top_p", 1.0), dtype=torch.float64).cpu(), []
    if not ((tokens >= 0) & (tokens < x.shape[-1])).all():
        return math.inf
    for nudge in (0.0, -TOP_P_SLACK, TOP_P_SLACK):
        truth = filtered(x, top_p=top_p.where(top_p == 1, top_p * (1 + nudge)), **settings)
        exact = truth.gather(-1, tokens[:, None])[:, 0]
        wrong = ((logprobs - exact).abs() / exact.abs().clamp(min=1)).nan_to_num(math.inf, math.inf)
        if seed is not None:
            end = truth.exp().cumsum(-1).gather(-1, tokens[:, None])[:, 0]
            uniform = philox.uniform(*(torch.as_tensor(0 if n is None else n).to(x.device) for n in (seed, *counter)))
            wrong = wrong.maximum(uniform - end).maximum(end - exact.exp() - uniform)
        errors.append(wrong)
    return float(torch.stack(errors).amin(0).max())


def gradient(name: str, x: Tensor, upstream: Tensor, dim: int = -1, eps: float = 1e-5) -> Tensor:
    with torch.enable_grad():
        leaf = x.detach().double().requires_grad_()
        return torch.autograd.grad(formula(name, leaf, dim, eps), leaf, upstream.double())[0]


def error(name: str, result: Tensor, exact: Tensor) -> float:
    """The largest relative error of any value. It is infinite if a NaN or an infinity is misplaced.

    A probability's error is relative to the exact value, down to the floor that `_smallest` gives. A logarithm's error
    is relative to the exact value or to 1, whichever is larger: near 0, its absolute error is its probability's
    relative error.
    """
    floor = 1.0 if name in ("log_softmax", "logsumexp") else _smallest(result.dtype)
    return _worst(result, exact, exact.abs().clamp(min=floor))


def gradient_error(result: Tensor, exact: Tensor, dim: int = -1) -> float:
    """The largest error of a gradient, relative to the largest entry of its row, or of the median row if larger.

    Entries of a gradient are differences, so one may cancel to zero. A whole row does when one value has all the
    probability.
    """
    largest = exact.abs().amax(dim, keepdim=True)
    return _worst(result, exact, largest.maximum(largest.nanmedian()).clamp(min=_smallest(result.dtype)))


def norm_error(result: Tensor, exact: Tensor, batch_dims: int = 0) -> float:
    """The norm of the difference over the norm of the exact result. It suits long rounded sums, as in attention.

    With `batch_dims`, it is taken at each index of that many leading dims, and the worst is returned.
    """
    if result.shape != exact.shape:
        return math.inf
    error, size = (x[..., None].flatten(batch_dims).norm(dim=-1) for x in (result.detach().double() - exact, exact))
    return float((error / size.clamp(min=_smallest(result.dtype))).nan_to_num(math.inf, math.inf).max())


def _smallest(dtype: torch.dtype) -> float:
    """The floor for the denominator of a relative error.

    Dtypes with float32's exponent range get a higher one, because their subnormal values may be flushed to zero.
    """
    info = torch.finfo(dtype)
    return info.tiny if dtype == torch.float16 else info.tiny / info.eps


def _worst(result: Tensor, exact: Tensor, scale: Tensor) -> float:
    if result.shape != exact.shape:
        return math.inf
    result, rounded = result.detach().double(), exact.to(result.dtype).double()
    agree = ~rounded.isfinite() & ((result == rounded) | (result.isnan() & rounded.isnan()))
    relative = ((result - exact).abs() / scale).nan_to_num(math.inf, math.inf).masked_fill(agree, 0.0)
    return relative.max().item() if relative.numel() else 0.0
