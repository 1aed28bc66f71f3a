"""A small call of every operation, with each kind of argument, for tests of how softfuse meets the rest of torch."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

import softfuse
from softfuse.lab import accuracy
from support import INF


class Example(NamedTuple):
    function: Callable
    """A function that takes only tensors, and returns a tensor or a tuple of them."""
    roles: str

    def inputs(self, device="cpu", batch=4, tokens=6, width=16):
        return [made(role, batch, tokens, width).to(device) for role in self.roles.split()]

    def results(self, *tensors):
        found = self.function(*tensors)
        return (found,) if isinstance(found, Tensor) else tuple(found)

    def exact(self, *tensors):
        """The results of the reference in float64, which other tests check against the formulas."""
        with softfuse.use_backend("reference"):
            return self.results(*(x.double() if x.is_floating_point() else x for x in tensors))


def made(role, batch, tokens, width):
    rows, pages = (batch, tokens), batch * tokens
    return {
        "logits": lambda: torch.randn(*rows, width),
        "bias": lambda: torch.randn(*rows, width).index_fill(2, torch.tensor(1), -INF),
        "keep": lambda: torch.rand(*rows, width) < 0.7,
        "counts": lambda: torch.randint(3, (*rows, width)),
        "packed": lambda: torch.randint(-(2**31), 2**31, (*rows, (width + 31) // 32)).int() | 1,
        "soft_targets": lambda: torch.randn(*rows, width).softmax(-1),
        "tokens": lambda: torch.randint(1, width, rows),
        "positive": lambda: torch.rand(rows) + 0.5,
        "weight": lambda: torch.rand(width) + 0.5,
        "query": lambda: torch.randn(batch, 4, tokens, width),
        "lse": lambda: torch.randn(batch, 4, tokens),
        "key": lambda: torch.randn(batch, 2, tokens + 2, width),
        "visible": lambda: torch.rand(batch, 1, tokens, tokens + 2) < 0.7,
        "sinks": lambda: torch.randn(4),
        "step": lambda: torch.randn(batch, 4, width),
        "cache": lambda: torch.randn(pages, 16, 2, width),
        "table": lambda: torch.randperm(pages).view(rows).int(),
        "lengths": lambda: torch.randint(16 * tokens - 20, 16 * tokens + 1, (batch,)).int(),
        "packed_query": lambda: torch.randn(pages, 4, width),
        "packed_key": lambda: torch.randn(pages, 2, width),
        "boundaries": lambda: torch.randint(1, tokens, (batch + 1,)).cumsum(0).clamp(max=pages).int(),
        "scales": lambda: torch.rand(2) + 0.5,
    }[role]()


def loss(logits, target, *weight, **options):
    target = target.transpose(1, 2) if target.dim() == 3 else target
    return softfuse.cross_entropy(logits.transpose(1, 2), target, *weight, **options)


def adjusted_sample(logits, bias, counts, allowed, seed, penalty):
    settings = {"bias": bias.detach(), "counts": counts, "frequency_penalty": penalty.detach(), "draw": seed}
    return softfuse.sample(logits.detach(), seed=seed, allowed=allowed, **settings)


def attend(*tensors, **options):
    return softfuse.attention(*tensors, enable_gqa=True, **options)


def prefill(*tensors):
    *arguments, cu_seq_q, k_scale = (x.detach() for x in tensors)
    return softfuse.paged_attention(*arguments, window=20, cu_seq_q=cu_seq_q, k_scale=k_scale.float(), v_scale=0.5)


PACKED = "packed_query packed_key packed_key boundaries"
QKV, PAGED = "query key key", "step cache cache table lengths"
EXAMPLES = {
    "softmax": Example(lambda x: softfuse.softmax(x), "logits"),
    "log_softmax": Example(lambda x: softfuse.log_softmax(x, 1), "logits"),
    "logsumexp": Example(lambda x: softfuse.logsumexp(x), "logits"),
    "logsumexp of two dims": Example(lambda x: softfuse.logsumexp(x, (1, 2), True), "logits"),
    "rms_softmax": Example(lambda x: softfuse.rms_softmax(x), "logits"),
    "causal softmax": Example(lambda x: softfuse.softmax(x, is_causal=True, align="bottom_right"), "logits"),
    "causal columns": Example(lambda x: softfuse.softmax(x, 1, is_causal=True), "logits"),
    "softmax with a length": Example(lambda x: softfuse.softmax(x, lengths=5, softcap=2.0), "logits"),
    "masked softmax": Example(lambda x, keep, n: softfuse.softmax(x, mask=keep, lengths=n), "logits keep tokens"),
    "biased softmax": Example(lambda x, bias, t: softfuse.softmax(x, mask=bias, temperature=t), "logits bias positive"),
    "mean loss": Example(lambda x, y: loss(x, y, ignore_index=3), "logits tokens"),
    "smoothed losses": Example(lambda x, y: loss(x, y, reduction="none", label_smoothing=0.1), "logits tokens"),
    "weighted loss": Example(lambda x, y, w: loss(x, y, w.detach(), label_smoothing=0.1), "logits tokens weight"),
    "summed loss": Example(lambda x, y: loss(x, y, reduction="sum", z_loss=0.1, softcap=2.0), "logits tokens"),
    "soft loss": Example(lambda x, p: loss(x, p, label_smoothing=0.1), "logits soft_targets"),
    "token_logprobs": Example(lambda x, y, t: softfuse.token_logprobs(x, y, temperature=t), "logits tokens positive"),
    "sample": Example(lambda x, seed: softfuse.sample(x.detach(), seed=seed, top_k=9, top_p=0.9), "logits tokens"),
    "greedy sample": Example(lambda x: softfuse.sample(x.detach(), temperature=0), "logits"),
    "adjusted sample": Example(adjusted_sample, "logits bias counts packed tokens positive"),
    "sampling_probs": Example(
        lambda x, keep: softfuse.sampling_probs(x.detach(), in_prompt=keep, repetition_penalty=1.5, top_k=9),
        "logits keep",
    ),
    "top_logprobs": Example(lambda x, y: softfuse.top_logprobs(x.detach(), 3, y, softcap=9.0), "logits tokens"),
    "divergence": Example(lambda s, t, keep: softfuse.divergence(s, t, mask=keep[..., 0]), "logits logits keep"),
    "mixed divergence": Example(
        lambda s, t, heat: softfuse.divergence(s, t, beta=0.3, temperature=heat), "logits bias positive"
    ),
    "attention": Example(lambda *qkv: attend(*qkv, return_lse=True), QKV),
    "causal attention": Example(lambda *qkv: attend(*qkv, is_causal=True), QKV),
    "windowed attention": Example(lambda *qkv: attend(*qkv, window=3, align="bottom_right", softcap=2.0), QKV),
    "masked attention": Example(lambda *all: attend(*all[:4], sinks=all[4]), f"{QKV} visible sinks"),
    "merge_attention": Example(lambda *all: softfuse.merge_attention(all[::2], all[1::2]), "query lse query lse"),
    "paged_attention": Example(lambda *all: softfuse.paged_attention(*(x.detach() for x in all)), PAGED),
    "windowed paged_attention": Example(
        lambda *all: softfuse.paged_attention(*(x.detach() for x in all), window=20), PAGED
    ),
    "paged_attention with boundaries": Example(prefill, "packed_query cache cache table lengths boundaries scales"),
    "varlen_attention": Example(lambda *all: softfuse.varlen_attention(*all, window=3), PACKED),
}


WITHOUT_CPU_KERNELS = ("adjusted sample", "sampling_probs", "top_logprobs", "divergence", "mixed divergence")


def assert_agree(found, exact, label=""):
    for ours, truth in zip(found, exact, strict=True):
        assert ours.shape == truth.shape, label
        if truth.is_floating_point():
            assert accuracy.norm_error(ours.detach(), truth.detach()) < 1e-5, label
        else:
            assert torch.equal(ours, truth), label
