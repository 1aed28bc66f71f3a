"""A row's bits depend on that row alone: not on its neighbours, its layout or the number of threads."""

import contextlib
import random
from dataclasses import dataclass, replace

import pytest
import torch
from support import DTYPES, INF, NAMES, THOROUGH, exact_loss, logits, thorough

import softfuse
from softfuse.dispatch.settings import current

OPERATIONS = (*NAMES, "cross_entropy", "token_logprobs", "sample")
# Around the widths at which the CPU kernels change their schedule, fold a sum, or take another tile.
WIDTHS = (5, 17, 33, 40, 63, 64, 100, 111, 300, 1025, 2100, 8200)
LAYOUTS = ((0, 1, 2), (1, 0, 2), (2, 0, 1), (0, 2, 1))
"""The order in memory of the dims (batch, queries, width)."""


@dataclass(frozen=True)
class Case:
    name: str
    rows: dict
    """Tensors of (batch, queries, width), or of (batch, queries) if they have one value for each row."""
    options: dict

    def changed(self, change):
        return replace(self, rows={role: change(tensor) for role, tensor in self.rows.items()})

    def results(self, dim=2):
        """The results and the gradient, with the rows moved to `dim` for the call."""
        rows = {role: t.movedim(2, dim) if t.dim() == 3 else t for role, t in self.rows.items()}
        x, upstream = rows.pop("input").detach(), rows.pop("upstream")
        function = getattr(softfuse, self.name)
        if self.name == "sample":
            return list(function(x, **rows, **self.options))
        x.requires_grad_()
        if self.name in NAMES:
            found = [function(x, dim, **rows, **self.options)]
        else:
            tokens = rows.pop("tokens")
            classes_at = 1 if self.name == "cross_entropy" else 2
            found = function(x.movedim(2, classes_at), tokens, **rows, **self.options)
            found = list(found) if isinstance(found, tuple) else [found]
        (grad,) = torch.autograd.grad(found, x, [upstream.to(each.dtype) for each in found])
        return [t.detach().movedim(dim, 2) if t.dim() == 3 else t.detach() for t in (*found, grad)]


def draw(name, chance, width, dtype, most_values):
    batch, queries = chance.randint(2, 9), max(min(most_values // width // 9, 70), 2)
    shape = (batch, queries, width)

    def perhaps(**choices):
        return {key: value for key, value in choices.items() if chance.random() < 0.5}

    def each_row(*values):
        return torch.tensor(values)[torch.randint(len(values), shape[:2])]

    # A slope along the row makes the later terms of a sum the larger ones.
    x = logits(*shape) / 3 + torch.rand(batch, queries, 1) * torch.linspace(0, 6, width)
    x[0, -1, 0] = chance.choice([0.0, INF, -INF, float("nan")])
    is_per_row = name not in ("softmax", "log_softmax", "rms_softmax")
    rows = {"input": x.to(dtype), "upstream": torch.randn(shape[:2] if is_per_row else shape).to(dtype)}
    options, temperature = {}, each_row(0.5, 1.0, 1.7)
    if name in ("softmax", "log_softmax"):
        keep = torch.rand(shape) < 0.8
        mask = chance.choice([keep, torch.randn(shape).where(keep, -INF).to(dtype)])
        rows |= perhaps(lengths=torch.randint(width + 1, shape[:2]), mask=mask, temperature=temperature)
        options = perhaps(is_causal=True, scale=chance.choice([0.3, -0.7]), softcap=30.0)
    elif name == "cross_entropy":
        rows["tokens"] = torch.randint(width, shape[:2]).where(torch.rand(shape[:2]) < 0.7, -100)
        options = {"reduction": "none"}
        options |= perhaps(label_smoothing=0.1, z_loss=1e-3, softcap=30.0, weight=torch.rand(width).to(dtype))
    elif name == "token_logprobs":
        rows |= {"tokens": torch.randint(width, shape[:2])} | perhaps(temperature=temperature)
        options = perhaps(softcap=30.0)
    elif name == "sample":
        rows["seed"] = torch.randint(2**40, shape[:2])
        rows |= perhaps(temperature=each_row(0.0, 0.7, 1.0), top_k=each_row(1, 4, width), top_p=each_row(0.3, 0.9, 1.0))
        options = perhaps(min_p=0.05)
    return Case(name, rows, options)


def laid_out(tensor, order):
    order = [dim for dim in order if dim < tensor.dim()]
    return tensor.permute(order).contiguous().permute([order.index(dim) for dim in range(len(order))])


def assert_same(found, expected, label):
    for one, other in zip(found, expected, strict=True):
        torch.testing.assert_close(one, other, rtol=0, atol=0, equal_nan=True, msg=lambda text: f"{label}: {text}")
        assert torch.equal(one.signbit()[one == 0], other.signbit()[one == 0]), f"{label}: the sign of a zero differs"


def check(case, chance, invariant, label):
    """Without `batch_invariant()`, every tensor is contiguous, and has rows of whole 16-byte vectors."""
    with softfuse.batch_invariant() if invariant else contextlib.nullcontext():
        torch.set_num_threads(1)
        whole = case.results()
        torch.set_num_threads(chance.randint(2, 4))
        batch, queries, _ = case.rows["input"].shape
        is_causal = "is_causal" in case.options  # Then a row must keep its place among the queries.
        shuffled = (torch.randperm(batch)[:, None], torch.arange(queries) if is_causal else torch.randperm(queries))
        ends = [(chance.randrange(batch), chance.randrange(queries)) for _ in range(3)]
        for index in (shuffled, *((slice(b, b + 1), slice(0 if is_causal else q, q + 1)) for b, q in ends)):
            part = case.changed(lambda tensor, index=index: tensor[index].clone(memory_format=torch.contiguous_format))
            assert_same(part.results(), [t[index] for t in whole], f"{label}, among other rows")
        if invariant:
            dim = chance.randrange(3) if case.name in NAMES and not is_causal else 2
            for order in (LAYOUTS[1], chance.choice(LAYOUTS[2:])):
                moved = case.changed(lambda tensor, order=order: laid_out(tensor, order))
                assert_same(moved.results(dim), whole, f"{label}, along dim {dim} in the order {order}")


@pytest.fixture(autouse=True)
def _threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize("any_kernels", ["cpu", thorough("cuda")], indirect=True)
def test_random_calls(any_kernels, name):
    """Every seed needs new CUDA kernels, which are slow to build, so CUDA runs only the first few seeds."""
    on_cpu = current.settings.backend == "cpu"
    seeds = (600 if THOROUGH else 48) if on_cpu else 12
    for seed in range(seeds):
        chance = random.Random(f"{name} {seed}")
        torch.manual_seed(seed)
        invariant, width = seed % 3 != 2, WIDTHS[(seed + seed // len(WIDTHS) + 3) % len(WIDTHS)]
        dtypes = [*DTYPES, torch.float64] if on_cpu and name != "sample" else DTYPES
        dtype = chance.choice(dtypes) if seed % 4 == 3 else torch.float32  # 16 bits hide most differences.
        case = draw(name, chance, width if invariant else -(-width // 16) * 16, dtype, 2**17 if on_cpu else 2**12)
        options = {key: value.to(any_kernels) if key == "weight" else value for key, value in case.options.items()}
        case = replace(case.changed(lambda tensor: tensor.to(any_kernels)), options=options)
        check(case, chance, invariant, f"seed {seed}, width {width}, {dtype}, {[*case.rows, *options]}")


def test_sums_over_rows_do_not_depend_on_the_threads():
    x, tokens, weight = torch.randn(100_000, 5), torch.randint(5, (100_000,)), torch.rand(5)
    mask, soft_targets = torch.zeros(1, 1, requires_grad=True), x.flip(0).softmax(1)
    wide, wide_targets = x.view(1, -1), soft_targets.view(1, -1)

    def sums():
        for reduction in ("sum", "mean"):
            yield softfuse.cross_entropy(x, tokens, reduction=reduction)
            yield softfuse.cross_entropy(x, tokens, weight, reduction=reduction, label_smoothing=0.1)
            yield softfuse.cross_entropy(x, soft_targets, reduction=reduction)
        yield softfuse.cross_entropy(wide, wide_targets, reduction="none")
        yield from torch.autograd.grad(softfuse.log_softmax(x, mask=mask), mask, soft_targets)

    torch.set_num_threads(1)
    expected = list(sums())
    assert expected[0].item() == pytest.approx(exact_loss(x, tokens, reduction="sum").item(), rel=1e-6)
    for threads in (2, 3, 4):
        torch.set_num_threads(threads)
        assert_same(list(sums()), expected, f"{threads} threads")


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_a_short_row_beside_longer_ones(any_kernels, name):
    rows = {"input": logits(400, 1, 40), "upstream": torch.randn(400, 1, 40), "lengths": torch.randint(41, (400, 1))}
    case = Case(name, rows, {}).changed(lambda tensor: tensor.to(any_kernels))
    order = rows["lengths"][:, 0].argsort()
    with softfuse.batch_invariant():
        expected = [t[order] for t in case.results()]
        assert_same(case.changed(lambda tensor: tensor[order]).results(), expected, "sorted by length")
