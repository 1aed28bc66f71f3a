"""`divergence` and its gradients, against the textbook formula in float64."""

import math

import pytest
import torch
from support import DTYPES, INF, NAN, SCHEDULES, forced, rows_for, short, tolerance, transformed

import softfuse
from softfuse.lab import accuracy

BETAS = (0.0, 0.3, 1.0)


def with_gradients(function, student, teacher, upstream, **options):
    leaves = [x.detach().requires_grad_() for x in (student, teacher)]
    loss = function(*leaves, **options)
    return loss.detach(), *torch.autograd.grad(loss, leaves, upstream.to(loss))


def exact(student, teacher, beta=0.0, mask=None, **options):
    keep = torch.ones_like(student[..., 0], dtype=torch.bool) if mask is None else mask
    sides = (transformed(x.where(keep[..., None], 0.0), **options) for x in (student, teacher))
    return accuracy.divergence(*sides, beta)


def errors(student, teacher, **options):
    """The relative errors of the loss and of each gradient."""
    upstream = torch.rand(student.shape[:-1]) + 0.5
    loss, *gradients = with_gradients(softfuse.divergence, student, teacher, upstream, **options)
    truth, *exact_gradients = with_gradients(exact, student.double(), teacher.double(), upstream, **options)
    assert loss.dtype == torch.promote_types(torch.promote_types(student.dtype, teacher.dtype), torch.float32)
    assert [each.dtype for each in gradients] == [student.dtype, teacher.dtype]
    assert (loss >= 0).all()
    return accuracy.error("softmax", loss, truth), *map(accuracy.gradient_error, gradients, exact_gradients)


def assert_right(student, teacher, **options):
    of_loss, *of_gradients = errors(student, teacher, **options)
    beta = options.get("beta", 0)
    assert of_loss < max(5e-6, 1.5e-6 / (min(beta, 1 - beta) or 1))
    for error, x in zip(of_gradients, (student, teacher), strict=True):
        assert error < tolerance(x.dtype) + 5e-5


@pytest.mark.parametrize(("label", "n"), [(label, n) for n, label in enumerate(SCHEDULES)])
def test_every_schedule(device, label, n):
    dtype, beta = DTYPES[n % 3], BETAS[(n + n // 3) % 3]
    with forced(label, device) as width:
        student, teacher = (rows_for(label, 5, width, dtype, device) for _ in range(2))
        assert_right(student, teacher, beta=beta, mask=torch.tensor([True, False, True, True, False], device=device))


@pytest.mark.parametrize("beta", [0.0, 0.1, 0.5, 0.9, 1.0])
def test_every_beta_at_every_distance(served, beta):
    teacher = 2 * torch.randn(4, 1003, device=served)
    distances = torch.tensor([[0.1], [0.5], [2.0], [20.0]], device=served)
    assert_right(teacher + distances * torch.randn_like(teacher) + 7, teacher, beta=beta)


@pytest.mark.parametrize(
    ("beta", "limit"), [(1e-7, 1e-6), (1e-4, 1e-6), (1e-3, 1.5e-3), (0.99, 1.5e-4), (1 - 1e-4, 1e-6)]
)
def test_a_beta_near_its_ends(kernel_device, beta, limit):
    teacher = 2 * torch.randn(4, 1003, device=kernel_device)
    student = teacher + torch.tensor([[0.1], [0.5], [2.0], [5.0]], device=kernel_device) * torch.randn_like(teacher)
    assert softfuse.explain("divergence", student, teacher, beta=beta).backend == (
        "cuda" if limit > 1e-6 else "reference"
    )
    assert max(errors(student, teacher, beta=beta)) < limit


@pytest.mark.parametrize("beta", BETAS)
def test_the_temperature_the_softcap_and_unlike_dtypes(served, beta):
    student, teacher = (3 * torch.randn(2, 3, 301, device=served) for _ in range(2))
    assert_right(student, teacher.bfloat16(), beta=beta, temperature=2.0, softcap=8.0)
    assert_right(student.half(), teacher, beta=beta, temperature=torch.rand(2, 3, device=served) + 0.5)


@pytest.mark.gpu
@pytest.mark.parametrize("beta", BETAS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=short)
@pytest.mark.parametrize("width", [10, 4096, 50_257, 151_936, 2**21 + 3])
def test_real_sizes(device, width, dtype, beta):
    teacher = 3 * torch.randn(5, width, device=device)
    assert_right((teacher + torch.randn_like(teacher)).to(dtype), teacher.to(dtype), beta=beta)


@pytest.mark.parametrize(("beta", "expected"), [(0, 0.130812), (0.25, 0.024870), (0.5, 0.033822), (1, 0.143841)])
def test_both_sides_underflow(served, beta, expected):
    student, teacher = torch.tensor([[0, 0, -200.0], [math.log(3), 0, -200]], device=served)
    loss, *gradients = with_gradients(softfuse.divergence, student, teacher, torch.ones(()), beta=beta)
    assert loss.item() == pytest.approx(expected, abs=6e-7)
    assert all(gradient.isfinite().all() and gradient[2].abs() < 1e-37 for gradient in gradients)


@pytest.mark.parametrize("beta", [0.0, 0.01, 0.5, 1.0])
@pytest.mark.parametrize(("noise", "softcap"), [(1e-3, None), (1e-4, None), (1e-4, 30.0)])
def test_a_student_near_its_teacher(served, noise, softcap, beta):
    """The rows are flat, usual, peaked, and so peaked that one token has all but 1e-4. One student is also shifted."""
    teacher = torch.randn(5, 2501, device=served) * torch.tensor([[0.1], [3], [8], [1], [3]], device=served)
    teacher[3, 7] = 17.5
    student = teacher + noise * torch.randn_like(teacher)
    student[4] += 2
    for row in range(5):
        assert max(errors(student[row], teacher[row], beta=beta, softcap=softcap)) < 2e-3


@pytest.mark.parametrize("beta", BETAS)
def test_equal_sides_give_exactly_zero(served, beta):
    x = 3 * torch.randn(3, 1003, device=served)
    loss, *gradients = with_gradients(softfuse.divergence, x, x, torch.ones(3), beta=beta)
    assert loss.max() < 1e-30
    assert loss.min() >= 0
    assert max(gradient.abs().max() for gradient in gradients) < 1e-15


@pytest.mark.parametrize("low", [-INF, torch.finfo(torch.float32).min, -1e4])
@pytest.mark.parametrize("beta", BETAS)
def test_tokens_that_are_masked_out(served, beta, low):
    student, teacher = (torch.randn(3, 70, device=served) for _ in range(2))
    student[:, 60:], teacher[:, 60:] = -INF, low
    (student if beta == 1 else teacher)[1, :30] = low
    if 0 < beta < 1:
        student[2, 5:50] = low
    assert_right(student, teacher, beta=beta)


def test_a_token_that_only_one_side_rules_out_makes_its_kl_infinite(served):
    full = torch.tensor([[0.0, 1.0, 2.0], [0.0, 1.0, -200.0]], device=served)
    cut = torch.tensor([[0.0, 1.0, -INF]] * 2, device=served)
    assert softfuse.divergence(cut, full).tolist() == softfuse.divergence(full, cut, beta=1).tolist() == [INF, INF]
    gradient = with_gradients(softfuse.divergence, cut, full, torch.ones(2))[1]
    torch.testing.assert_close(gradient, cut.softmax(-1) - full.softmax(-1))


@pytest.mark.parametrize("beta", BETAS)
def test_a_row_without_a_softmax_is_nan_unless_it_is_dropped(served, beta):
    student, teacher = (torch.randn(7, 70, device=served) for _ in range(2))
    student[0, 3], student[1, 3], student[2], teacher[3, 3], teacher[4, 3], teacher[5] = [NAN, INF, -INF] * 2
    loss, *gradients = with_gradients(softfuse.divergence, student, teacher, torch.ones(7), beta=beta)
    for result in (loss[:, None], *gradients):
        assert result.isnan().all(-1).tolist() == result.isnan().any(-1).tolist() == [True] * 6 + [False]
    mask, upstream = torch.arange(7, device=served) == 6, torch.tensor([NAN] * 6 + [1])
    dropped = with_gradients(softfuse.divergence, student, teacher, upstream, beta=beta, mask=mask)
    for result, before in zip(dropped, (loss, *gradients), strict=True):
        assert not result[:6].any()
        assert torch.equal(result[6], before[6])


@pytest.mark.parametrize("beta", BETAS)
def test_a_row_that_the_loss_leaves_out_gets_a_zero_gradient(served, beta):
    student, teacher = (torch.randn(4, 50, device=served) for _ in range(2))
    teacher[1, 10:], student[2, 10:], student[3, 0] = -INF, -INF, NAN
    _, *gradients = with_gradients(softfuse.divergence, student, teacher, torch.eye(4)[0], beta=beta, temperature=0.9)
    assert all(gradient[0].abs().min() > 0 and not gradient[1:].any() for gradient in gradients)


def test_it_reads_each_kept_row_once_in_each_pass_and_writes_only_a_gradient(emulate, launches):
    emulator = emulate()
    student, teacher = (torch.randn(3, 40_000).bfloat16() for _ in range(2))
    with softfuse.use_backend("cuda"):
        softfuse.divergence(student.requires_grad_(), teacher, mask=torch.tensor([True, False, True])).sum().backward()
    assert launches == ["divergence", "divergence_backward"]
    assert emulator.traffic["vector_loaded"] == 4 * student[:2].nbytes
    assert emulator.traffic["stored"] == student.nbytes + 3 * 8 * 4


@pytest.mark.gpu
def test_it_takes_no_memory_but_the_gradient(device):
    student, teacher = (torch.randn(64, 151_936, device=device, dtype=torch.bfloat16) for _ in range(2))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    softfuse.divergence(student.requires_grad_(), teacher, beta=0.5).mean().backward()
    assert torch.cuda.max_memory_allocated() - before < student.nbytes + 2**21


def test_the_reference_works_in_slabs():
    student, teacher = (torch.randn(8, 8, 20_000) for _ in range(2))
    with torch.profiler.profile(profile_memory=True) as profile:
        softfuse.divergence(student.requires_grad_(), teacher, beta=0.5).sum().backward()
    sizes = sorted(event.self_cpu_memory_usage for event in profile.events())
    assert sizes[-1] == student.nbytes
    assert sizes[-2] <= 2**20
    assert_right(student, teacher, beta=0.5)


def test_a_repeated_call_follows_its_numbers(device, monkeypatch):
    student, teacher = (torch.randn(2, 70, device=device) for _ in range(2))
    for beta in (0.0, 0.5, 1.0):
        assert_right(student, teacher, beta=beta)
    monkeypatch.delattr("softfuse.ops.divergence.function.check_divergence")
    for beta, temperature in ((0.2, 1.0), (1.0, 1.0), (0.7, 1.0), (0.0, 1.0)):
        assert_right(student, teacher, beta=beta, temperature=temperature)
    with pytest.raises(ValueError, match="beta must be from 0 to 1"):
        softfuse.divergence(student.requires_grad_(), teacher.requires_grad_(), beta=1.5)


def test_only_the_teacher_may_ask_for_a_gradient(device, launches):
    student, teacher = (torch.randn(2, 70, device=device) for _ in range(2))
    softfuse.divergence(student, teacher.requires_grad_()).mul_(2).sum().backward()
    assert launches == ["divergence", "divergence_teacher_backward"]
    truth = with_gradients(exact, student.double(), teacher.double(), torch.full((2,), 2))[2]
    assert accuracy.gradient_error(teacher.grad, truth) < 1e-5


@pytest.mark.parametrize("beta", BETAS)
def test_higher_and_forward_derivatives_and_that_of_a_temperature(beta):
    student, teacher = (torch.randn(2, 5, dtype=torch.float64, requires_grad=True) for _ in range(2))
    temperature, mask = torch.tensor([0.7, 2.0], dtype=torch.float64), torch.tensor([True, False])

    def function(student, teacher, temperature=temperature):
        return softfuse.divergence(student, teacher, beta=beta, temperature=temperature, softcap=3.0, mask=mask)

    assert torch.autograd.gradcheck(function, (student, teacher), check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(function, (student, teacher))
    assert torch.autograd.gradcheck(function, (student, teacher, temperature.clone().requires_grad_()))


def test_it_compiles_whole(served):
    student, teacher = (torch.randn(3, 70, device=served) for _ in range(2))
    torch.compiler.reset()
    compiled = torch.compile(softfuse.divergence, fullgraph=True, backend="aot_eager")
    options = {"beta": 0.5, "temperature": 2.0, "mask": student[:, 0] > 0}
    found, eager = (
        with_gradients(f, student, teacher, torch.ones(3), **options) for f in (compiled, softfuse.divergence)
    )
    assert all(map(torch.equal, found, eager))


def test_a_row_has_the_same_bits_in_any_batch(served):
    student, teacher = (torch.randn(5, 1003, device=served) for _ in range(2))
    with softfuse.batch_invariant():
        together = with_gradients(softfuse.divergence, student, teacher, torch.ones(5), beta=0.5)
        alone = with_gradients(softfuse.divergence, student[3].clone(), teacher[3].clone(), torch.ones(()), beta=0.5)
    assert all(torch.equal(a[3], b) for a, b in zip(together, alone, strict=True))


@pytest.mark.parametrize("shape", [(0, 5), (2, 0), (2, 1)])
def test_rows_with_nothing_to_compare(served, shape):
    student, teacher = (torch.randn(shape, device=served) for _ in range(2))
    found = with_gradients(softfuse.divergence, student, teacher, torch.ones(shape[0]))
    assert [tuple(each.shape) for each in found] == [shape[:1], shape, shape]
    assert not any(each.any() for each in found)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"student": [1.0]}, TypeError, "student must be a Tensor"),
        ({"teacher": torch.zeros(2, 5).long()}, NotImplementedError, "teacher has dtype torch.int64"),
        ({"teacher": torch.zeros(2, 6)}, ValueError, r"teacher must have the student's shape \(2, 5\), not \(2, 6\)"),
        ({"teacher": torch.zeros(2, 5, device="meta")}, RuntimeError, "teacher is on meta, but student is on cpu"),
        ({"beta": -0.1}, ValueError, "beta must be from 0 to 1"),
        ({"beta": NAN}, ValueError, "beta must be"),
        ({"beta": torch.tensor([0.5, 0.5])}, TypeError, "beta must be a number"),
        ({"temperature": 0}, ValueError, "temperature must be positive"),
        ({"softcap": 0}, ValueError, "softcap must be positive"),
        ({"mask": torch.ones(2)}, TypeError, "mask must be boolean"),
        ({"mask": torch.ones(2, 5).bool()}, ValueError, r"mask must have shape \(2,\)"),
    ],
)
def test_a_bad_argument_is_named(change, error, message):
    with pytest.raises(error, match=f"divergence: {message}"):
        softfuse.divergence(**{"student": torch.zeros(2, 5), "teacher": torch.zeros(2, 5)} | change)
