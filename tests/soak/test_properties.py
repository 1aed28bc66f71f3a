"""Any shape, strides, dtype and options together, for every operand, give the float64 result on every backend."""

import contextlib
import os
import traceback
from functools import partial

import pytest
import torch
from soak.children import best_device
from soak.drawing import Draw
from support import DTYPES, INF, THOROUGH, assert_matches, exact_logprobs, exact_loss, exact_masked, tolerance
from support import attention as attending

import softfuse
from softfuse.dispatch.settings import current
from softfuse.lab import accuracy

pytestmark = pytest.mark.soak
FIRST_SEED = int(os.environ.get("SOFTFUSE_SEED", "0"))
CASES = {"cuda": (2, 32, 160), "cpu": (1, 96, 800), "reference": (24, 96, 800), "triton": (3, 6, 90)}
"""The number of cases for each backend: without a GPU, with one, and with SOFTFUSE_THOROUGH=1.

Nearly every case of "cuda" and "triton" compiles kernels.
"""


def dtype_for(draw, doubles=True):
    dtype, other = draw.choice([*DTYPES, torch.float64]), draw.choice(DTYPES)
    served = doubles and current.settings.backend in ("cpu", "reference")
    return dtype if served or dtype != torch.float64 else other


def logits_for(draw, shape, dtype, **options):
    x = draw.strided(torch.randn(shape).add(draw.choice([0, -3])).to(dtype), **options)
    draw.note(input=x)
    return x


def transform_for(draw, x, dim):
    rows, hidden = x.select(dim, 0).shape, torch.rand(draw.broadcasting_to(x.shape)) < 0.3
    additive = torch.randn(hidden.shape).to(draw.choice([x.dtype, torch.float32])).masked_fill(hidden, -INF)
    lengths = torch.randint(-1, x.shape[dim] + 2, draw.broadcasting_to(rows))
    options = draw.some(
        scale=draw.choice([0.3, 1.25, -0.5]),
        softcap=draw.choice([2.0, 50.0]),
        temperature=draw.choice([0.8, 3, draw.strided(torch.rand(rows) + 0.8)]),
        mask=draw.strided(draw.choice([~hidden, additive])),
        lengths=draw.strided(lengths.to(draw.choice([torch.int32, torch.int64]))),
    )
    return options | (draw.some(is_causal=True, align="bottom_right") if x.dim() > 1 else {})


def gradient_scale(name, x, exact, upstream, dim, scale=1.0, temperature=1.0, **_):
    """The size of the terms whose difference is the gradient. Under a constant upstream they cancel altogether."""
    x, dy, tiny = x.double(), upstream.double().abs(), torch.finfo(x.dtype).tiny
    if name == "logsumexp":
        return (accuracy.formula("softmax", x, dim) * dy.unsqueeze(dim)).clamp(min=tiny)
    if name == "log_softmax":
        terms = dy + exact.exp() * dy.sum(dim, keepdim=True)
    else:
        terms = exact.clamp(min=tiny) * (dy + (exact * dy).sum(dim, keepdim=True))
    if name == "rms_softmax":
        terms = terms.amax(dim, keepdim=True) / (x.square().mean(dim, keepdim=True) + 1e-5).sqrt()
    temperature = temperature.unsqueeze(dim) if torch.is_tensor(temperature) else temperature
    return (terms * abs(scale) / temperature).clamp(min=tiny)


def row_operation(name, draw):
    shape, dim = draw.shape()
    x, plain = logits_for(draw, shape, dtype_for(draw)), name in ("logsumexp", "rms_softmax")
    options = {} if plain or draw.coin(0.3) else transform_for(draw, x, dim)
    widens = name != "logsumexp" and draw.coin(0.2)
    dtype = torch.promote_types(x.dtype, torch.float32) if widens else x.dtype
    dim -= draw.choice([0, len(shape)])
    draw.note(name=name, dim=dim, dtype=dtype)
    function = partial(getattr(softfuse, name), dim=dim, **options, **{"dtype": dtype} if widens else {})
    double = x.double().detach().requires_grad_()
    exact = accuracy.formula(name, double, dim) if plain else exact_masked(name, double, dim, **options)

    if name != "logsumexp" and draw.coin(0.25):
        out = draw.strided(torch.zeros(shape, dtype=dtype), expandable=())
        draw.note(out=out)
        result = function(x, out=out)
        storage = out.new_empty(0).set_(out.untyped_storage())
        assert result is out
        assert storage.isnan().sum() == storage.numel() - out.numel(), "values around `out` are overwritten"
    else:
        result = function(x.requires_grad_())
    assert result.dtype == dtype
    error = accuracy.error(name, result, exact.detach())
    assert error <= tolerance(dtype) + 4 * tolerance(torch.promote_types(dtype, torch.float32)) * bool(options)

    if result.requires_grad:
        upstream = draw.strided(torch.randn(result.shape).to(dtype))
        draw.note(upstream=upstream)
        (grad,), (truth,) = torch.autograd.grad(result, x, upstream), torch.autograd.grad(exact, double, upstream)
        assert (grad.dtype, grad.shape) == (x.dtype, x.shape)
        scale = gradient_scale(name, x.detach(), exact.detach(), upstream, dim, **options)
        # The gradient starts from the rounded result, whose error as a logarithm is several roundings of a probability.
        allowed = (16 if name == "log_softmax" and x.itemsize == 2 else 4) * tolerance(x.dtype)
        assert ((grad - truth).abs() / scale).max().item() <= allowed


def tokens_for(draw, rows, width, ignored=None):
    tokens = torch.randint(width, rows, dtype=draw.choice([torch.int32, torch.int64]))
    if ignored is not None:
        tokens.view(-1)[0] = width - 1
        tokens.view(-1)[1::3] = ignored
    tokens = draw.strided(tokens)
    draw.note(tokens=tokens)
    return tokens


def rows_and_width(draw, least):
    shape, dim = draw.shape(least)
    return shape[:dim] + shape[dim + 1 :], shape[dim]


def cross_entropy(draw):
    rows, width = rows_and_width(draw, least=3)
    x = logits_for(draw, (*rows[:1], width, *rows[1:]), dtype_for(draw))
    options = draw.some(
        weight=draw.strided(torch.rand(width).add(0.5).to(torch.promote_types(x.dtype, torch.float32))),
        ignore_index=draw.choice([-1, 0]),
        reduction=draw.choice(["none", "sum"]),
        label_smoothing=0.125,
        z_loss=2**-10,
        softcap=draw.choice([4.0, 30.0]),
    )
    target = tokens_for(draw, rows, width, options.get("ignore_index", -100))
    assert_matches(softfuse.cross_entropy, exact_loss, x, target, dim=min(len(rows), 1), **options)


def token_logprobs(draw):
    rows, width = rows_and_width(draw, least=3)
    x = logits_for(draw, (*rows, width), dtype_for(draw))
    options = draw.some(temperature=draw.choice([0.75, draw.strided(torch.rand(rows) + 0.8)]), softcap=30.0)
    assert_matches(softfuse.token_logprobs, exact_logprobs, x, tokens_for(draw, rows, width), **options)


def sample(draw):
    rows, width = rows_and_width(draw, least=1)
    x = logits_for(draw, (*rows, width), dtype_for(draw, doubles=False))

    def setting(*choices):
        each = torch.tensor(choices)[torch.randint(len(choices), rows)]
        return draw.choice([draw.choice(choices), draw.strided(each)])

    settings = draw.some(
        temperature=setting(0.0, 0.5, 2.0),
        top_k=setting(0, 1, 50, width // 2),
        top_p=setting(1.0, 0.90625, 0.296875),
        min_p=setting(0.0, 2**-7, 0.25),
        position=setting(0, 5, 2**40),
    )
    settings["seed"] = setting(1, -7, 2**62)
    tokens, logprobs = softfuse.sample(x, **settings)
    assert tokens.shape == logprobs.shape == rows
    flat = {name: each.reshape(-1) if torch.is_tensor(each) else each for name, each in settings.items()}
    assert accuracy.sampling_error(x.reshape(-1, width), tokens.reshape(-1), logprobs.reshape(-1), **flat) < 3e-6


def heads_for(draw):
    shared = draw.choice([1, 2])
    return shared * draw.choice([1, 2, 3]), shared


def scoring_for(draw, heads):
    sinks = draw.strided(torch.randn(heads))
    return draw.some(scale=0.125, softcap=draw.choice([3.0, 50.0]), window=draw.randint(4, 90), sinks=sinks)


def attention(draw):
    queries, keys = draw.choice([1, draw.randint(4, 140), draw.randint(4, 140)]), draw.randint(4, 140)
    dim, heads, dtype = draw.choice([8, 24, 64, 80, 128]), heads_for(draw), dtype_for(draw)
    batch, value_dim = draw.randint(1, 2), draw.choice([dim, dim, 40])
    tensors = attending.inputs("cpu", queries, keys, dim, dtype, heads, batch, value_dim)
    query, key, value = (draw.strided(x, expandable=(0, 1)) for x in tensors)
    draw.note(query=query, key=key, value=value)
    hidden = torch.rand(*draw.broadcasting_to((batch, heads[0])), draw.choice([1, queries]), keys) < 0.2
    mask = draw.choice([~hidden, torch.randn(hidden.shape).to(dtype).masked_fill(hidden, -INF)])
    options = draw.some(attn_mask=draw.strided(mask, expandable=()), is_causal=True, align="bottom_right")
    # A single query may keep a single key, and then its gradient is nothing but rounding.
    attending.assert_attends(query, key, value, backward=queries > 1, **options, **scoring_for(draw, heads[0]))


def hopper_attention(draw):
    """Several tiles each way, in layouts that TMA can address, and at times with rows that need the safe pass."""
    queries, keys = (draw.randint(4, draw.choice([140, 600])) for _ in range(2))
    (dim, value_dim), heads = draw.choice([(24, 24), (64, 64), (80, 80), (128, 128), (192, 128)]), heads_for(draw)
    dtype, batch = draw.choice([torch.float16, torch.bfloat16]), draw.randint(1, 2)
    tensors = attending.inputs(draw.device, queries, keys, dim, dtype, heads, batch, value_dim)
    query, key, value = (x.contiguous() if draw.coin() else x for x in tensors)
    options = draw.some(is_causal=True, align="bottom_right", window=draw.randint(4, 400))
    spread = draw.choice([1, 1, 3, 50])
    query[:, :, ::7] *= spread
    draw.note(query=query, key=key, value=value, spread=spread)
    more = draw.some(sinks=draw.strided(torch.randn(heads[0])), softcap=draw.choice([None, 50.0]))
    attending.assert_attends(query, key, value, slack=1 if spread == 1 else 5, **options, **more)


def paged_attention(draw):
    lengths = [draw.randint(1, draw.choice([20, 700])) for _ in range(draw.randint(1, 4))]
    page, dim, heads = draw.choice([1, 5, 16, 64]), draw.choice([8, 24, 64, 128]), heads_for(draw)
    tensors = attending.paged("cpu", lengths, page, dim, dtype_for(draw), heads)
    query, key, value, table, counts = (draw.strided(x, expandable=()) for x in tensors)
    draw.note(query=query, key=key, value=value, table=table, lengths=lengths)
    attending.assert_decodes(query, key, value, table, counts, **scoring_for(draw, heads[0]))


def lengths_for(draw, count):
    """At least one sequence is long enough for its gradient to be more than rounding."""
    lengths = [draw.choice([0, 1, draw.randint(2, 20), draw.randint(2, 200)]) for _ in range(count)]
    return [*lengths[: count // 2], draw.randint(8, 200), *lengths[count // 2 :]]


def packed_attention(draw):
    """The CUDA backend gets 16-bit tensors in a layout that TMA can address."""
    count, heads, is_hopper = draw.randint(0, 5), heads_for(draw), current.settings.backend == "cuda"
    queries, keys = lengths_for(draw, count), draw.choice([None, lengths_for(draw, count)])
    dim, dtype = draw.choice([24, 64, 128]), draw.choice(DTYPES[:2]) if is_hopper else dtype_for(draw)
    tensors = attending.packed(draw.device, queries, keys, dim, dtype, heads, spare=draw.choice([0, 3]))
    arguments = [x if x is None or (is_hopper and x.dim() == 3) else draw.strided(x, expandable=()) for x in tensors]
    draw.note(query=arguments[0], key=arguments[1], value=arguments[2], queries=queries, keys=keys)
    attending.assert_attends_packed(*arguments, slack=1.5, **draw.some(is_causal=True), **scoring_for(draw, heads[0]))


def paged_prefill(draw):
    """The CUDA backend gets a 16-bit query, and layouts that it can address."""
    queries, heads, is_hopper = (
        lengths_for(draw, draw.randint(0, 3)),
        heads_for(draw),
        current.settings.backend == "cuda",
    )
    lengths = [count + draw.randint(0, draw.choice([20, 500])) for count in queries]
    page, dim = draw.choice([1, 5, 16, 64]), draw.choice([24, 64, 128])
    dtype = draw.choice(DTYPES[:2]) if is_hopper else dtype_for(draw)
    cache_dtype = None if is_hopper else draw.choice([None, torch.float8_e4m3fn, torch.float8_e5m2])
    tensors = attending.paged(draw.device, lengths, page, dim, dtype, heads, None, queries, cache_dtype, spare=2)
    arguments = tensors if is_hopper else [draw.strided(x, expandable=()) for x in tensors]
    draw.note(query=arguments[0], key=arguments[1], value=arguments[2], lengths=lengths, queries=queries)
    factors = [0.75, *([] if is_hopper else [draw.strided(torch.rand(heads[1]) + 0.25)])]
    scales = draw.some(k_scale=draw.choice(factors), v_scale=draw.choice(factors))
    attending.assert_decodes(*arguments, slack=1.5, **scales, **scoring_for(draw, heads[0]))


def merge_attention(draw):
    shape = [draw.choice([1, 2, 3, 9]) for _ in range(draw.randint(1, 4))]
    outputs = draw.strided(torch.randn(*shape, draw.choice([8, 24, 128])).to(dtype_for(draw)))
    lses = draw.strided(3 * torch.randn(shape).to(torch.promote_types(outputs.dtype, torch.float32)))
    draw.note(outputs=outputs, lses=lses)
    truth = (lses.double().softmax(0)[..., None] * outputs).sum(0), lses.double().logsumexp(0)
    attending.assert_close(
        softfuse.merge_attention(*draw.choice([(outputs, lses), (list(outputs), list(lses))])), truth
    )


def assert_all_hold(properties, device):
    """Checks the properties in turn. Each failure is reported with the seed that repeats it as the first case."""
    count, failures = CASES[current.settings.backend][2 if THOROUGH else best_device() == "cuda"], []
    for seed in range(FIRST_SEED, FIRST_SEED + count):
        draw, check = Draw(seed, device), properties[seed % len(properties)]
        try:
            with softfuse.batch_invariant() if draw.coin(0.15) else contextlib.nullcontext():
                draw.note(batch_invariant=current.settings.invariant)
                check(draw)
        except Exception:
            failures.append(f"SOFTFUSE_SEED={seed}: {draw.notes}\n{traceback.format_exc(-2)}")
    if failures:
        pytest.fail(f"{len(failures)} of {count} cases fail\n" + "\n".join(failures), pytrace=False)


def test_row_operations_losses_and_sampling(any_backend):
    names = ("softmax", "log_softmax", "logsumexp", "rms_softmax", "softmax")
    assert_all_hold(
        [*(partial(row_operation, name) for name in names), cross_entropy, token_logprobs, sample], any_backend
    )


def test_attention(attention_device):
    assert_all_hold([attention, paged_attention, merge_attention, packed_attention, paged_prefill], attention_device)


def test_attention_on_hopper(hopper_device):
    assert_all_hold([hopper_attention, hopper_attention, packed_attention, paged_prefill], hopper_device)
