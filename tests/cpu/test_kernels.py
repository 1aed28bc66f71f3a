"""The CPU kernels on every layout, and at every tile boundary. The tests in tests/ops also run on these kernels."""

import ctypes
import math
import mmap
import random
import re
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from support import (
    DTYPES,
    INF,
    NAMES,
    NAN,
    assert_matches,
    assert_right,
    assert_right_gradient,
    bits,
    exact_logprobs,
    exact_loss,
    exact_masked,
    kept,
    logits,
    short,
    tolerance,
)

import softfuse
from softfuse.cpu import memory, plan, routines
from softfuse.lab import accuracy

LAYOUTS = {
    "row": lambda make: make(5, 1003),
    "tiles": lambda make: make(4, 2 * plan.TILE + 37),
    "split": lambda make: make(1, 9 * plan.TILE + 5),
    "recomputed": lambda make: make(1, plan.KEPT_TERMS + 21),
    "narrow": lambda make: make(37, 7),
    "transposed": lambda make: make(35, 80)[:, 2:79],
    "column": lambda make: make(300, 21).t(),
    "column-tiles": lambda make: make(3 * plan.COLUMN_TILE + 9, 40).t(),
    "strided": lambda make: make(plan.TILE + 100, 3).t(),
}
each_layout = pytest.mark.parametrize("label", LAYOUTS)


def laid_out(label, dtype=torch.float32):
    torch.set_num_threads(2)
    return LAYOUTS[label](partial(logits, dtype=dtype))


@pytest.mark.parametrize(
    ("label", "kind"),
    [("row", "row"), ("tiles", "row"), ("split", "split"), ("narrow", "column"), ("column", "column")],
)
def test_explain_names_the_schedule(label, kind):
    explanation = softfuse.explain("softmax", laid_out(label))
    assert (explanation.backend, explanation.schedule, explanation.copies_input) == ("cpu", kind, False)
    assert f"schedule  {kind}: " in str(explanation)


@pytest.mark.parametrize(
    ("name", "label", "dtype", "reads"),
    [
        ("softmax", "tiles", torch.bfloat16, 1),
        ("softmax", "recomputed", torch.float32, 1),
        ("softmax", "recomputed", torch.bfloat16, 2),
        ("log_softmax", "tiles", torch.float32, 2),
        ("rms_softmax", "tiles", torch.float32, 2),
    ],
)
def test_explain_counts_no_read_for_exponentials_that_are_kept(name, label, dtype, reads):
    x = laid_out(label, dtype)
    assert softfuse.explain(name, x).bytes_read == reads * x.nbytes


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64], ids=short)
@each_layout
def test_every_layout_forward_and_backward(label, dtype):
    for name in NAMES:
        assert_right_gradient(name, laid_out(label, dtype))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=short)
def test_every_width_up_to_a_few_vectors_and_around_a_tile(dtype):
    for width in (*range(1, 146), *range(plan.TILE - 1, plan.TILE + 18), 17 * plan.TILE):
        x = logits(17 if width < plan.TILE else 2, width, dtype=dtype)
        for name in NAMES:
            assert_right(name, getattr(softfuse, name)(x), x)


@each_layout
def test_masks_lengths_and_temperatures(label):
    chance = random.Random(label)
    for name, dtype in (("softmax", torch.float32), ("log_softmax", torch.float32), ("softmax", torch.float64)) * 2:
        x = laid_out(label, dtype) + 20
        rows, width = x.shape
        keep = torch.rand(chance.choice([x.shape, (width,)])) < 0.7
        options = {
            "mask": chance.choice([None, keep, torch.randn(keep.shape).where(keep, -INF)]),
            "lengths": chance.choice([None, torch.randint(-2, width + 3, (rows,))]),
            "is_causal": chance.random() < 0.5,
            "align": "bottom_right",
        }
        x[~kept(x, **options)] = NAN
        options |= {"scale": chance.choice([1.0, -0.5]), "softcap": chance.choice([None, 5.0])}
        options["temperature"] = chance.choice([0.7, torch.rand(rows) + 0.7])
        leaf, double = x.detach().requires_grad_(), x.double().detach().requires_grad_()
        ours, exact = getattr(softfuse, name)(leaf, **options), exact_masked(name, double, **options)
        assert accuracy.error(name, ours, exact.detach()) <= 4 * tolerance(dtype, name), options
        upstream = torch.randn_like(ours)
        grads = [torch.autograd.grad(y, of, upstream.to(y))[0] for y, of in ((ours, leaf), (exact, double))]
        assert accuracy.gradient_error(*grads) <= 10 * tolerance(dtype), options


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=short)
@pytest.mark.parametrize("label", [label for label in LAYOUTS if label != "recomputed"])
def test_losses_and_log_probabilities(label, dtype):
    x = laid_out(label, dtype)
    rows, width = x.shape
    for token in (0, width - 1, torch.randint(width, (rows,))):
        target = torch.zeros(rows, dtype=torch.int64) + token
        assert_matches(softfuse.token_logprobs, exact_logprobs, x, target, temperature=0.8)
    target[1::3] = -100
    everything = {"label_smoothing": 0.1, "z_loss": 0.01, "softcap": 40.0, "reduction": "none"}
    assert_matches(softfuse.cross_entropy, exact_loss, x, target)
    assert_matches(softfuse.cross_entropy, exact_loss, x, target, **everything, slack=2)
    assert_matches(softfuse.cross_entropy, exact_loss, x, target, torch.rand(width) + 0.1, **everything, slack=2)


@pytest.mark.parametrize("special", [NAN, INF, -INF])
@pytest.mark.parametrize("label", ["tiles", "split", "column-tiles"])
def test_one_special_value_in_any_tile(label, special):
    for place in (0, plan.COLUMN_TILE, -1):
        x = laid_out(label)
        x[0, place] = special
        for name in NAMES:
            assert_right(name, getattr(softfuse, name)(x), x)


@each_layout
def test_no_bit_depends_on_the_number_of_threads(label, monkeypatch):
    monkeypatch.setattr(plan, "VALUES_PER_THREAD", 16)
    x = laid_out(label).requires_grad_()
    upstream, tokens, mask = torch.randn(x.shape), torch.randint(x.shape[1], x.shape[:1]), torch.rand(x.shape) < 0.8

    def everything():
        results = [getattr(softfuse, name)(x) for name in NAMES]
        results += [softfuse.softmax(x, mask=mask), *softfuse.token_logprobs(x, tokens)]
        results.append(softfuse.cross_entropy(x, tokens, reduction="none", label_smoothing=0.1))
        weights = [upstream if y.dim() == 2 else upstream[:, 0] for y in results]
        grads = [torch.autograd.grad(y, x, dy, retain_graph=True)[0] for y, dy in zip(results, weights, strict=True)]
        return [*results, *grads, softfuse.sample(x.detach(), top_p=0.9, seed=1).logprobs]

    torch.set_num_threads(1)
    alone = everything()
    for threads in (2, 3, 5):
        torch.set_num_threads(threads)
        assert all(torch.equal(bits(a), bits(b)) for a, b in zip(alone, everything(), strict=True))


def test_a_single_long_row_is_shared_by_as_many_threads_as_torch_has(monkeypatch):
    x, seen = logits(1, 131072), []
    monkeypatch.setattr("softfuse.cpu.threads._parallel_for", lambda: lambda start, end, *rest: seen.append(end))
    for threads in (1, 3, 8):
        torch.set_num_threads(threads)
        softfuse.softmax(x)
        assert softfuse.explain("softmax", x).threading.threads == threads
    assert seen == [3, 3, 8, 8]


def test_no_bit_depends_on_a_threads_flush_mode():
    x = torch.zeros(1, 1003).index_fill_(1, torch.tensor(5), 1e-40)
    wide = torch.tensor([0.0] * 9 + [-87.0])
    expected = softfuse.softmax(wide)
    if not torch.set_flush_denormal(True):
        pytest.skip("this processor has no such mode")
    try:
        found, token, still_flushes = softfuse.softmax(wide), softfuse.sample(x, top_k=1).tokens, not (x * 1).any()
    finally:
        torch.set_flush_denormal(False)
    assert (torch.equal(found, expected), found[-1] > 0, token, still_flushes) == (True, True, 5, True)


@pytest.mark.parametrize("dim", [1, 3])
def test_short_dims_inside_a_long_one(dim):
    x, mask = logits(40, 3, 2, 5), torch.rand(40, 1, 2, 5) < 0.8
    options = {"mask": mask, "is_causal": True}
    exact = exact_masked("softmax", x, dim, **options)
    assert accuracy.error("softmax", softfuse.softmax(x, dim, **options), exact) < tolerance(x.dtype)
    assert_right_gradient("logsumexp", x, dim)


@pytest.mark.parametrize("dim", [0, 1])
def test_equal_terms_add_up_without_drift(dim):
    x = torch.full((8, 2**18), -1.0).index_fill_(1, torch.tensor(0), 0.0)
    result = softfuse.softmax(x if dim else x.t().contiguous(), dim)[0, 0]
    assert result.item() == pytest.approx(1 / (1 + (2**18 - 1) / math.e), rel=3e-7)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=short)
def test_exp_log_and_tanh_over_their_range(dtype):
    x = torch.linspace(0, 80, 20001, dtype=dtype)
    pairs, eps = torch.stack([-x, 0 * x], 1), torch.finfo(dtype).eps
    exact = torch.exp(-x.double())
    assert (softfuse.softmax(pairs)[:, 0] / (exact / (1 + exact)) - 1).abs().max() < 4 * eps
    assert (softfuse.logsumexp(pairs) / exact.log1p() - 1).abs().max() < 4 * eps
    sizes = torch.cat([x, -x / 100, torch.logspace(-30, 30, 61, dtype=dtype)])
    capped = softfuse.log_softmax(torch.stack([sizes, 0 * sizes], 1), softcap=1.0, temperature=2.0**-110).diff()[:, 0]
    assert (-capped * 2.0**-110 / sizes.double().tanh() - 1).nan_to_num(0.0).abs().max() < 3 * eps


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=short)
def test_every_16_bit_value_is_read_and_results_round_as_in_torch(dtype):
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)[:, None]
    torch.testing.assert_close(softfuse.logsumexp(every), every[:, 0], rtol=0, atol=0, equal_nan=True)
    x = logits(64, 1003, dtype=dtype)
    for name in ("softmax", "log_softmax"):
        function = getattr(softfuse, name)
        assert torch.equal(function(x), function(x, dtype=torch.float32).to(dtype))


@pytest.mark.skipif(sys.platform != "linux", reason="uses mprotect")
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=short)
@pytest.mark.parametrize("at_end", [False, True])
def test_no_access_falls_outside_a_tensor(dtype, at_end):
    """Each tensor starts or ends at a guard page, so an out-of-bounds access crashes."""
    page, size = mmap.PAGESIZE, 64 * mmap.PAGESIZE
    area = torch.frombuffer(mmap.mmap(-1, 2 * size + 3 * page), dtype=torch.uint8)
    for fence in (0, size + page, 2 * (size + page)):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(area.data_ptr() + fence), page, 0) == 0

    def fenced(number, values):
        start = page + number * (size + page) + at_end * (size - values.nbytes)
        return area[start : start + values.nbytes].view(values.dtype).view(values.shape).copy_(values)

    for shape in ((1, 1), (3, 5), (19, 31), (2, 33), (47, 7), (16, 6), (2, 130), (2, plan.TILE + 3)):
        for dim in (0, 1):
            values, lengths = logits(*shape, dtype=dtype), torch.full((shape[1 - dim],), shape[dim])
            x, out = fenced(0, values), fenced(1, values)
            assert_right("softmax", softfuse.softmax(x, dim, lengths=lengths, out=out), values, dim)
            assert_right("softmax", softfuse.softmax(x, dim, mask=fenced(1, values < 99)), values, dim)
            assert_right("softmax", softfuse.softmax(x, dim, out=x), values, dim)


@pytest.mark.parametrize(("shape", "dim"), [((64, 65536), 1), ((1, 2**22), 1), ((2048, 2048), 0)])
def test_16_bit_input_is_never_copied(shape, dim, monkeypatch):
    torch.set_num_threads(2)
    x = logits(*shape, dtype=torch.bfloat16)
    softfuse.softmax(x, dim)
    monkeypatch.setattr(memory, "_spare", [])
    with torch.profiler.profile(profile_memory=True) as profile:
        result = softfuse.softmax(x, dim)
    scratch = sum(each.size for each in memory._spare)
    allocated = sum(event.self_cpu_memory_usage for event in profile.events() if event.self_cpu_memory_usage > 0)
    assert allocated == result.nbytes
    assert 0 < scratch < x.nbytes / 4


@pytest.mark.parametrize(
    ("call", "good", "bad", "error"),
    [
        (lambda x, t: softfuse.softmax(x, temperature=t), 1.0, NAN, ValueError),
        (lambda x, t: softfuse.token_logprobs(x, t), 8, 9, IndexError),
        (lambda x, t: softfuse.cross_entropy(x, t), -100, -1, IndexError),
        (lambda x, t: softfuse.sample(x, top_p=t), 1.0, -0.5, ValueError),
    ],
)
@pytest.mark.parametrize("rows", [2, 50])
def test_a_repeated_call_still_checks_its_values(call, good, bad, error, rows):
    x, values = logits(rows, 9), torch.full((rows,), good)
    call(x, values)
    values[-1] = bad
    with pytest.raises(error, match=f"holds {bad}"):
        call(x, values)


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda x: softfuse.softmax(x, mask=x.double()), "a mask of torch.float64"),
        (lambda x: softfuse.sample(x.double()), "torch.float64"),
        (lambda x: softfuse.softmax(x.to("meta")), "meta tensors"),
    ],
)
def test_what_has_no_kernel(call, reason):
    with pytest.raises(RuntimeError, match=f"'cpu' backend was forced, but .*{reason}"):
        call(logits(2, 5))


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="needs Linux with huge pages")
def test_a_large_result_asks_for_huge_pages():
    result = softfuse.softmax(torch.zeros(1, 1).expand(2**11, 2**13))
    middle = result.data_ptr() + result.nbytes // 2
    areas = re.findall(r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text(), re.M | re.S)
    assert ["hg" in flags.split() for start, end, flags in areas if int(start, 16) <= middle < int(end, 16)] == [True]


def test_a_processor_with_only_the_baseline_instructions(monkeypatch):
    """Such a processor has no fused multiply-add, so every product is rounded."""
    triple = routines._processor()[0]
    monkeypatch.setattr(routines, "_processor", lambda: (triple, "generic", ""))
    monkeypatch.setattr(routines, "_loaded", {})
    x = logits(3, plan.TILE + 5)
    assert_right("softmax", softfuse.softmax(x), x)
