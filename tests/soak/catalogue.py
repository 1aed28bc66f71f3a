"""Calls that between them reach every family of kernels, on the tuned schedules."""

import random
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from support import INF, NAN
from support import attention as attending
from support.lm_head import head
from support.sampling import adjustments
from torch import bfloat16, float16, float32

import softfuse
from softfuse.lab import accuracy

IS_HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
GROUPS = ("rows", "logits", "serving", "distilling", "prefill", "decode", *(("hopper", "head") if IS_HOPPER else ()))
TRAILING_ROWS = 20 if torch.cuda.is_available() else 1
"""Enough rows on a GPU to outgrow a Hopper's L2 cache, so that the launch is a trailing one."""
TOLERANCE = {float16: 4e-3, bfloat16: 3e-2, float32: 2e-5}
"""Limits on the error's relative norm. They tell a right result from a wrong one; other tests judge the last bits."""


class Entry(NamedTuple):
    group: str
    function: Callable
    make: Callable
    """Returns the arguments by name, on a CPU. The first is a floating tensor."""
    differentiated: int = 0
    """How many of the first arguments get a gradient."""


class Call:
    """An entry with its arguments on a device. They depend on the label and the seed alone."""

    def __init__(self, label, device, seed=0):
        self.label, self.entry = label, CATALOGUE[label]
        self.backend = "triton" if self.entry.group in ("prefill", "decode") else device.type
        torch.default_generator.manual_seed(seed)
        self.arguments = {name: x.to(device) for name, x in self.entry.make().items()}
        self.upstream = None

    def __call__(self, first=None, backward=True):
        """Returns the results followed by the gradients. `first`, if given, replaces the first argument."""
        name = next(iter(self.arguments))
        with softfuse.use_backend(self.backend):
            return self._run(self.arguments if first is None else self.arguments | {name: first}, backward)

    def _run(self, arguments, backward=True):
        names = list(arguments)[: self.entry.differentiated * backward]
        leaves = {name: arguments[name].detach().requires_grad_() for name in names}
        results = self.entry.function(**arguments | leaves)
        results = list(results) if isinstance(results, tuple) else [results]
        if not leaves:
            return results
        if self.upstream is None:
            self.upstream = [torch.randn(x.shape).to(x.dtype).to(x.device) for x in results]
        upstream = [each.to(x) for each, x in zip(self.upstream, results, strict=True)]
        return [*results, *torch.autograd.grad(results, list(leaves.values()), upstream)]

    def checked(self):
        """Makes the call, checks it against the float64 reference on a CPU, and returns what the call does."""
        found = [x.detach() for x in self()]
        doubles = {name: x.cpu().double() if x.is_floating_point() else x.cpu() for name, x in self.arguments.items()}
        with softfuse.use_backend("reference"):
            truth = self._run(doubles)
        allowed = TOLERANCE[next(iter(self.arguments.values())).dtype]
        for i, (result, exact) in enumerate(zip(found, truth, strict=True)):
            result, exact = result.cpu(), exact.detach()
            close = exact.isfinite() & exact.is_floating_point()
            assert (result == exact)[~close].all(), f"{self.label}, result {i}: a wrong token or infinity"
            error = accuracy.norm_error(result[close], exact[close]) if close.any() else 0.0
            assert error <= allowed, f"{self.label}, result {i}: relative error {error:.3g}"
        return found


def labels_of(*groups):
    return [label for label, entry in CATALOGUE.items() if entry.group in groups]


def _values(dtype, *shape):
    return (2 * torch.randn(shape) - 3).to(dtype)


def _rows(function, dtype, *shape, backward=True, **options):
    return Entry("rows", partial(function, **options), lambda: {"input": _values(dtype, *shape)}, int(backward))


def _shifted(input):
    return softfuse.log_softmax(input[:, 1:], dtype=torch.promote_types(input.dtype, float32))


def _chain(input):
    """Each kernel reads what the one before it wrote, and writes where an earlier one read."""
    first = softfuse.log_softmax(input)
    second = softfuse.rms_softmax(first)
    softfuse.log_softmax(second, out=first)
    return softfuse.log_softmax(softfuse.rms_softmax(second, out=second), out=second), first


def _masked(function, dtype, *shape, mask=None, lengths=False, **options):
    def make():
        arguments, keep = {"input": _values(dtype, *shape)}, torch.rand(shape[-2:]) > 0.3
        if mask:
            arguments["mask"] = (
                keep if mask == "boolean" else torch.randn(keep.shape).to(dtype).masked_fill(~keep, -INF)
            )
        if lengths:
            arguments["lengths"] = torch.randint(shape[-1] + 1, shape[:-1])
        return arguments

    return Entry("logits", partial(function, **options), make, 1)


def _loss(dtype, *shape, **options):
    def make():
        target = torch.randint(shape[1], (shape[0], *shape[2:]))
        target[1] = -100
        return {"input": _values(dtype, *shape), "target": target}

    return Entry("logits", partial(softfuse.cross_entropy, **options), make, 1)


def _logprobs(dtype, rows, width):
    def make():
        return {"logits": _values(dtype, rows, width), "tokens": torch.randint(width, (rows,))}

    return Entry("logits", partial(softfuse.token_logprobs, temperature=0.7), make, 1)


def _sample(dtype, rows, width, **options):
    def make():
        return {"logits": _values(dtype, rows, width), "seed": torch.randint(2**62, (rows,))}

    return Entry("logits", partial(softfuse.sample, position=3, **options), make)


def _adjusted(function, dtype, rows, width, **options):
    def make():
        return {"logits": _values(dtype, rows, width)} | adjustments(rows, width, random.Random(width), "cpu")

    return Entry("serving", partial(function, top_k=50, **options), make)


def _top(dtype, rows, width, n):
    return _logprobs(dtype, rows, width)._replace(
        group="serving", differentiated=0, function=partial(softfuse.top_logprobs, n=n)
    )


def _divergence(dtype, rows, width, beta):
    def make():
        sides = {side: _values(dtype, rows, width) for side in ("student", "teacher")}
        return sides | {"mask": torch.arange(rows) != 1}

    return Entry("distilling", partial(softfuse.divergence, beta=beta), make, 2)


def _attention(group, queries, keys, backward=False, padded=False, **options):
    def make():
        arguments = dict(zip(("query", "key", "value"), attending.inputs("cpu", queries, keys, 64), strict=True))
        return arguments | ({"attn_mask": (torch.arange(keys) < keys - 99).repeat(queries, 1)} if padded else {})

    return Entry(group, partial(softfuse.attention, enable_gqa=True, return_lse=True, **options), make, 3 * backward)


def _hopper(dim, dtype, heads, tokens, is_hard=False, **options):
    """With more than 132 tiles, blocks claim items. A hard call has scores that overflow, and masked NaNs."""

    def make():
        query, key, value = attending.inputs("cpu", tokens, tokens + 30, dim, dtype, (heads, 2))
        if is_hard:
            query[:, ::4, -9] *= 100
            key[:, :, tokens:] = value[:, :, tokens:] = NAN
        return {"query": query, "key": key, "value": value}

    return Entry("hopper", partial(softfuse.attention, enable_gqa=True, return_lse=True, **options), make, 3)


def _head(function, dtype, rows, features, classes, tokens=None, is_hard=False, **options):
    """A third of the tokens are ignored. A hard call has a bias, and rows whose token is far below the best logit."""

    def make():
        x, w, token = head(rows, features, classes, dtype, tokens=tokens, ignored=0.3)
        x[::7] *= 30 if is_hard else 1
        bias = {"linear_bias": torch.randn(classes).to(dtype)} if is_hard else {}
        return {"input": x, "linear_weight": w} | bias | {"token": token}

    def run(input, linear_weight, token, **bias):
        found = function(input, linear_weight, token, **bias, **options)
        return found[:2] if isinstance(found, tuple) else found

    return Entry("head", run, make, 2 + is_hard)


def _packed(group, dim, dtype, queries, keys=None, **options):
    """The rows past the last boundary hold NaN."""

    def make():
        names = ("query", "key", "value", "cu_seq_q", "cu_seq_k")
        tensors = attending.packed("cpu", queries, keys, dim, dtype, (4, 2), spare=5)
        return {name: x for name, x in zip(names, tensors, strict=True) if x is not None}

    return Entry(group, partial(softfuse.varlen_attention, return_lse=True, **options), make, 3)


def _paged(*lengths, group="decode", queries=None, cache_dtype=None, dim=64, **options):
    """A float8 cache gets a key scale for each KV head."""

    def make():
        names = ("query", "key_cache", "value_cache", "block_table", "lengths", "cu_seq_q")
        tensors = attending.paged(
            "cpu", lengths, dim=dim, queries=queries, cache_dtype=cache_dtype, spare=3 * bool(queries)
        )
        return dict(zip(names, tensors, strict=False)) | ({"k_scale": torch.rand(2) + 0.5} if cache_dtype else {})

    return Entry(group, partial(softfuse.paged_attention, return_lse=True, **options), make)


def _parts():
    return {"outputs": torch.randn(3, 2, 4, 37, 64).half(), "lses": torch.randn(3, 2, 4, 37)}


CATALOGUE = {
    "softmax-21": _rows(softfuse.softmax, bfloat16, 5001, 21),
    "softmax-few-rows": _rows(softfuse.softmax, bfloat16, 35, 33, backward=False),
    "log_softmax-77": _rows(softfuse.log_softmax, float16, 301, 77),
    "logsumexp-256": _rows(softfuse.logsumexp, float32, 67, 256),
    "rms_softmax-4096": _rows(softfuse.rms_softmax, bfloat16, 33, 4096),
    "log_softmax-shifted": _rows(_shifted, bfloat16, 9, 4100, backward=False),
    "softmax-50257": _rows(softfuse.softmax, bfloat16, 5, 50257),
    "rms_softmax-262208": _rows(softfuse.rms_softmax, float32, 2, 262208, backward=False),
    "logsumexp-128256": _rows(softfuse.logsumexp, float16, 3, 128256, backward=False),
    "softmax-split": _rows(softfuse.softmax, float32, 1, 2**20 + 3),
    "softmax-trailing": _rows(softfuse.softmax, float32, TRAILING_ROWS, 2**20 + 3, backward=False),
    "softmax-columns": _rows(softfuse.softmax, float16, 3, 21, 130, dim=1),
    "rms_softmax-columns": _rows(softfuse.rms_softmax, float32, 700, 45, dim=0, backward=False),
    "logsumexp-columns": _rows(softfuse.logsumexp, float32, 20000, 33, dim=0, backward=False),
    "chain": _rows(_chain, float32, 64, 2048, backward=False),
    "causal": _masked(softfuse.softmax, bfloat16, 2, 77, 77, is_causal=True, scale=0.125),
    "boolean": _masked(softfuse.log_softmax, float16, 2, 9, 1003, mask="boolean"),
    "additive-lengths": _masked(softfuse.softmax, float32, 4, 20001, mask="additive", lengths=True, softcap=9.0),
    "cross_entropy-50257": _loss(bfloat16, 6, 50257, label_smoothing=0.1, z_loss=1e-4),
    "cross_entropy-few-classes": _loss(float16, 30, 33),
    "cross_entropy-columns": _loss(float32, 3, 21, 130, reduction="none"),
    "token_logprobs": _logprobs(bfloat16, 3, 151936),
    "sample-1003": _sample(float32, 16, 1003, temperature=0.8, min_p=0.01),
    "sample-151936": _sample(bfloat16, 3, 151936, top_k=50, top_p=0.9),
    "sample-adjusted": _adjusted(softfuse.sample, float32, 3, 32000, seed=5, top_p=0.9),
    "sampling_probs": _adjusted(softfuse.sampling_probs, float16, 3, 13003),
    "top_logprobs": _top(bfloat16, 3, 50257, 20),
    "divergence-151936": _divergence(bfloat16, 3, 151936, 0.0),
    "divergence-1003": _divergence(float32, 9, 1003, 0.5),
    "attention-causal": _attention("prefill", 150, 150, backward=True, is_causal=True),
    "attention-padded": _attention("decode", 512, 512, padded=True),
    "packed-causal": _packed("prefill", 64, float16, [150, 0, 3, 70], is_causal=True),
    "hopper-packed": _packed("hopper", 128, bfloat16, [300, 0, 3, 129], is_causal=True),
    "hopper-packed-window": _packed("hopper", 64, float16, [150, 9, 0, 40], [260, 0, 7, 20], window=90),
    "hopper-paged-prefill": _paged(700, 1, 0, 130, group="hopper", queries=[150, 1, 0, 4], dim=128),
    "hopper-paged-float8": _paged(2100, 40, group="hopper", queries=[4, 40], cache_dtype=torch.float8_e4m3fn),
    "hopper-64": _hopper(64, bfloat16, 68, 200, is_causal=True),
    "hopper-128-repaired": _hopper(128, bfloat16, 4, 300, is_hard=True, is_causal=True),
    "hopper-256-window": _hopper(256, float16, 2, 200, window=90, softcap=9.0),
    "head-loss": _head(softfuse.linear_cross_entropy, bfloat16, 300, 448, 2001, reduction="none"),
    "head-repaired": _head(softfuse.linear_cross_entropy, bfloat16, 200, 72, 1001, is_hard=True, label_smoothing=0.1),
    "head-in-chunks": _head(softfuse.linear_cross_entropy, bfloat16, 1100, 64, 1700, max_memory=2**20 + 2**18),
    "head-logprobs": _head(softfuse.linear_token_logprobs, float16, 300, 256, 1001, tokens=2, softcap=20.0),
    "paged": _paged(700, 1, 130),
    "paged-prefill": _paged(700, 1, 0, 130, queries=[150, 1, 0, 4]),
    "paged-float8": _paged(700, 1, 130, cache_dtype=torch.float8_e4m3fn, v_scale=0.5),
    "paged-prefill-float8": _paged(300, 40, queries=[70, 1], cache_dtype=torch.float8_e5m2, window=90),
    "merge": Entry("decode", softfuse.merge_attention, _parts),
}
