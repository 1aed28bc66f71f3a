"""`patch`: what it sends to softfuse, what it leaves to torch, and that the results stay torch's."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import INF, NAN, assert_right, exact_loss, logits, short, thorough, tolerance
from torch import bfloat16, float32, nn
from torch import softmax as imported_early
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils.flop_counter import FlopCounterMode

import softfuse
from softfuse.core.errors import Unavailable
from softfuse.cpu import backend as cpu_backend
from softfuse.lab import accuracy
from softfuse.ops.patch import rules

SPELLINGS = {
    "softmax": [
        lambda x: torch.softmax(x, 1),
        lambda x: imported_early(input=x, dim=-1),
        lambda x: torch.softmax(x=x, axis=1, dtype=None),
        lambda x: torch.softmax(x, 1, out=torch.empty_like(x)),
        lambda x: x.softmax(1, float32),
        lambda x: torch.special.softmax(x, dim=1),
        lambda x: F.softmax(x, 1, 3, float32),
        lambda x: F.softmin(-x, 1),
        nn.Softmax(1),
        lambda x: nn.Softmin(1)(-x),
    ],
    "log_softmax": [
        lambda x: torch.log_softmax(x, 1),
        lambda x: x.log_softmax(axis=1),
        lambda x: torch.special.log_softmax(x, 1, dtype=float32),
        lambda x: F.log_softmax(x, dim=1),
        nn.LogSoftmax(1),
    ],
    "logsumexp": [
        lambda x: torch.logsumexp(x, 1),
        lambda x: x.logsumexp([1]),
        lambda x: x[:, None].logsumexp((1, 2)),
        lambda x: torch.special.logsumexp(x, axis=1, keepdims=True)[:, 0],
        lambda x: torch.logsumexp(x, 1, out=x.new_empty(len(x))),
    ],
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling(device, launches, name):
    x = logits(3, 40, device=device)
    with softfuse.patch() as report:
        results = [spelling(x) for spelling in SPELLINGS[name]]
    assert launches == [name] * len(results)
    assert (report.sent, report.left) == ({name: len(results)}, {})
    for result in results:
        assert_right(name, result, x)


def test_torch_chooses_a_missing_dim_and_draws_the_noise(device, launches):
    x = logits(3, 40, device=device)
    torch.manual_seed(1)
    expected = F.gumbel_softmax(x.clone(), tau=2.0)
    torch.manual_seed(1)
    with softfuse.patch():
        noisy = F.gumbel_softmax(x, tau=2.0)
        with pytest.warns(UserWarning, match="Implicit dimension"):
            implicit = nn.Softmax()(x[None].expand(2, 3, 40))
    assert launches == ["softmax"] * 2
    assert accuracy.error("softmax", noisy, expected.double()) < 1e-5
    assert (implicit == 0.5).all()


@pytest.mark.parametrize("dtype", [bfloat16, float32], ids=short)
@pytest.mark.parametrize("options", [{}, {"reduction": "none", "label_smoothing": 0.1, "ignore_index": 2}], ids=str)
def test_a_loss_has_torchs_dtype(device, launches, dtype, options):
    x, target = logits(5, 40, dtype=dtype, device=device).requires_grad_(), torch.arange(5, device=device)
    weight, double = torch.rand(40).to(x) if options else None, x.detach().double().requires_grad_()
    with softfuse.patch():
        loss = nn.CrossEntropyLoss(weight, **options)(x, target)
        loss *= 2
        loss.sum().backward()
    exact = 2 * exact_loss(double, target, weight, **options)
    exact.sum().backward()
    assert [name for name in launches if "entropy" in name] == ["cross_entropy", "cross_entropy_backward"]
    assert loss.dtype == dtype
    assert accuracy.error("log_softmax", loss, exact.detach()) <= tolerance(dtype)
    assert accuracy.gradient_error(x.grad, double.grad) <= tolerance(dtype) + 1e-5


def _zeros(x):
    return torch.zeros_like(x[:, 0], dtype=torch.int64)


ROW_CALLS = {
    "softmax": lambda x: x.softmax(1),
    "log_softmax": lambda x: x.log_softmax(1),
    "logsumexp": lambda x: x.logsumexp(1),
    "losses": lambda x: F.cross_entropy(x, _zeros(x), reduction="none"),
    "smoothed": lambda x: F.cross_entropy(x, _zeros(x), reduction="none", label_smoothing=0.1),
    "all ignored": lambda x: F.cross_entropy(x, _zeros(x), ignore_index=0),
}


@pytest.mark.parametrize("any_kernels", ["cuda", thorough("cpu")], indirect=True)
@pytest.mark.parametrize("call", ROW_CALLS.values(), ids=ROW_CALLS)
def test_special_values_strides_and_autocast_are_torchs(any_kernels, launches, call):
    rows = [[0, 1, 2], [-INF, 0, 1], [0, -INF, 1], [-INF] * 3, [INF, 0, 1], [INF, INF, 0], [NAN, 0, 1]]
    special = torch.tensor(rows, device=any_kernels)
    image = logits(2, 3, 4, 5, device=any_kernels).to(memory_format=torch.channels_last)
    autocast = torch.autocast(any_kernels.type, bfloat16)
    for x, context in (
        (special, contextlib.nullcontext()),
        (image, contextlib.nullcontext()),
        (special.bfloat16(), autocast),
    ):
        with context:
            expected = call(x)
            assert not launches
            with softfuse.patch():
                found = call(x)
        assert launches
        launches.clear()
        rtol = 2e-2 if x.dtype == bfloat16 else 1e-5
        torch.testing.assert_close(found, expected, rtol=rtol, atol=1e-6, equal_nan=True, check_stride=True)


class Subclass(torch.Tensor):
    pass


def _counting_flops(x):
    with FlopCounterMode(display=False):
        return x.softmax(1)


def _dropping(x):
    torch.manual_seed(1)
    return sdpa(*[x[None, None].half()] * 3, dropout_p=0.5)


LEFT = {
    "float64": lambda x: x.double().softmax(1),
    "result is torch.float64": lambda x: x.softmax(1, torch.float64),
    "int64": lambda x: x.long().logsumexp(1),
    "empty": lambda x: x[:0].softmax(1),
    "Subclass": lambda x: F.softmax(x.as_subclass(Subclass), 1),
    "sparse": lambda x: torch.nested.as_nested_tensor([x, x]).softmax(-1).unbind()[0],
    "transform": torch.vmap(partial(torch.softmax, dim=0)),
    "dispatch mode": _counting_flops,
    "class indices": lambda x: F.cross_entropy(x, x.abs()),
    "to interpret": lambda x: F.cross_entropy(x, _zeros(x), label_smoothing=-0.1),
    "dropout": _dropping,
    "broadcast": lambda x: sdpa(x.expand(2, 1, 3, 40), x[None, None], x[None, None]),
    "no kernels for torch.float32": lambda x: sdpa(*[x[None, None]] * 3),
}


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("reason", LEFT)
def test_torch_serves_what_no_kernel_does_even_if_a_backend_is_forced(device, launches, reason):
    x = logits(3, 40, device=device)
    expected = LEFT[reason](x)
    with softfuse.patch() as report:
        found = [LEFT[reason](x) for _ in range(2)]
    assert (launches, report.sent) == ([], {})
    assert reason in str(report)
    assert type(found[1]) is type(expected)
    torch.testing.assert_close(found, [expected] * 2, rtol=0, atol=0, equal_nan=True)


BAD = [
    lambda x: torch.softmax(x, 2),
    lambda x: x.logsumexp((1, 1)),
    lambda x: x.long().softmax(1),
    lambda x: torch.softmax(x, 1, out=x.half()),
    lambda x: F.cross_entropy(x, _zeros(x).int()),
    lambda x: F.cross_entropy(x, _zeros(x)[:2]),
    lambda x: F.cross_entropy(x, _zeros(x), x[0].double()),
    lambda x: F.cross_entropy(x, _zeros(x), reduction="most"),
    lambda x: F.cross_entropy(x, _zeros(x), label_smoothing=2.0),
    lambda x: sdpa(x[None, None].half(), *[x[None, None].bfloat16()] * 2),
]


@pytest.mark.parametrize("call", BAD)
def test_errors_are_torchs(device, call):
    x = logits(3, 40, device=device)
    with pytest.raises((IndexError, RuntimeError, ValueError)) as expected:
        call(x)
    with softfuse.patch(), pytest.raises(expected.type) as found:
        call(x)
    assert str(found.value) == str(expected.value)


def test_a_bad_target_does_not_decide_for_later_calls(launches):
    x, good = logits(3, 40), torch.arange(3)
    with softfuse.use_backend("cpu"), softfuse.patch():
        for _ in range(2):
            with pytest.raises(IndexError, match=r"^Target 40 is out of bounds"):
                F.cross_entropy(x, good + 38)
            F.cross_entropy(x, good)
    assert launches.count("cross_entropy") == 2


def test_a_decision_is_made_once(device, launches, monkeypatch):
    asked, x = [], logits(3, 40, device=device)
    monkeypatch.setattr(rules, "explain", lambda *args, **kwargs: asked.append(0) or softfuse.explain(*args, **kwargs))
    for _ in range(3):
        with softfuse.patch():
            x.softmax(1), sdpa(*[x[None, None]] * 3)
    assert (len(asked), launches) == (2, ["softmax"] * 3)


@pytest.mark.parametrize(
    ("shape", "gradient", "is_sent"),
    [((512, 512), False, True), ((511, 512), False, False), ((1024, 256), False, False), ((512, 512), True, False)],
)
def test_small_cpu_inputs_stay_torchs(launches, shape, gradient, is_sent):
    x = logits(*shape).requires_grad_(gradient)
    with softfuse.patch() as report:
        x.softmax(1)
        assert (launches, "torch is as fast" in str(report)) == (["softmax"] * is_sent, not is_sent)
        with softfuse.use_backend("reference"):
            x.softmax(1)
        assert launches == ["softmax"] * is_sent
        with softfuse.batch_invariant():
            x.softmax(1)
    assert launches == ["softmax"] * (is_sent + 1)


@pytest.mark.gpu
@pytest.mark.parametrize(("shape", "is_sent"), [((1024, 4096), True), ((1, 2**15), True), ((1023, 4096), False)])
def test_small_gpu_inputs_stay_torchs(launches, shape, is_sent):
    x = logits(*shape, device="cuda")
    with softfuse.patch():
        assert_right("softmax", x.softmax(1), x)
    assert launches == ["softmax"] * is_sent


def test_torch_serves_if_the_compiler_is_broken(launches, monkeypatch):
    def broken(*arguments):
        raise Unavailable("the compiler is missing in this test")

    monkeypatch.setattr(cpu_backend, "prepare", broken)
    x = logits(512, 512)
    with softfuse.patch() as report, pytest.warns(RuntimeWarning, match="missing"):
        found = x.softmax(1)
    assert torch.equal(found, x.softmax(1))
    assert (launches, str(report)) == ([], "softmax: 1 left to torch: the compiler is missing in this test")


def test_it_nests_decorates_and_ends_with_an_exception(device, launches):
    x = logits(3, 40, device=device)
    decorated = softfuse.patch()(lambda: x.softmax(1))
    with contextlib.suppress(KeyError), softfuse.patch() as outer:
        with softfuse.patch() as inner:
            x.softmax(1), x.double().softmax(1)
        decorated(), x.softmax(1)
        raise KeyError
    x.softmax(1), decorated()
    assert launches == ["softmax"] * 4
    assert not torch.overrides.has_torch_function((x,))
    assert str(inner) == "softmax: 1 sent to softfuse\nsoftmax: 1 left to torch: the input is torch.float64"
    assert (outer.sent["softmax"], outer.left) == (3, inner.left)


def test_other_threads_are_not_patched(launches):
    x = logits(512, 512)
    with softfuse.patch() as report, ThreadPoolExecutor(1) as pool:
        pool.submit(x.softmax, 1).result()
        assert not launches
        pool.submit(softfuse.patch()(lambda: x.softmax(1))).result()
    assert (launches, report.sent) == (["softmax"], {})


def test_deterministic_algorithms_keep_the_kernels(device, launches):
    x, before = logits(3, 40, device=device), torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        with softfuse.patch():
            found = x.softmax(1)
    finally:
        torch.use_deterministic_algorithms(before)
    assert launches == ["softmax"]
    assert_right("softmax", found, x)


def test_softfuses_own_functions_work_inside(launches):
    x = logits(512, 512)
    with softfuse.patch(), softfuse.patch() as report:
        direct = softfuse.softmax(x)
        assert not report.sent
        with softfuse.use_backend("reference"):
            by_formula = softfuse.softmax(x)
    assert launches == ["softmax"]
    assert_right("softmax", direct, x)
    assert_right("softmax", by_formula, x)
