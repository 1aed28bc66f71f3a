"""The drop-in contract, and what bad arguments do."""

import numpy as np
import pytest
import torch
from support import NAMES, assert_right, logits, short

import softfuse

DROP_INS = NAMES[:3]
WRITERS = ("softmax", "log_softmax", "rms_softmax")


@pytest.mark.parametrize("name", DROP_INS)
@pytest.mark.parametrize("shape", [(), (1,), (0,), (0, 5), (5, 0), (2, 0, 3), (1, 1, 1)])
def test_tiny_and_empty_tensors_match_torch(any_backend, name, shape):
    x = torch.randn(shape).to(any_backend).requires_grad_()
    for dim in range(-max(len(shape), 1), max(len(shape), 1)):
        ours, theirs = getattr(softfuse, name)(x, dim), getattr(torch, name)(x, dim)
        torch.testing.assert_close(ours, theirs)
        torch.testing.assert_close(*(torch.autograd.grad(result.sum(), x)[0] for result in (ours, theirs)))


@pytest.mark.parametrize("shape", [(), (0, 5), (5, 0)])
def test_tiny_and_empty_rms_softmax(any_backend, shape):
    x = torch.randn(shape).to(any_backend).requires_grad_()
    result = softfuse.rms_softmax(x)
    torch.testing.assert_close(result, torch.ones_like(x))
    torch.testing.assert_close(torch.autograd.grad(result.sum(), x)[0], torch.zeros_like(x))


@pytest.mark.parametrize("keepdim", [False, True])
@pytest.mark.parametrize("dim", [1, (1,), (1, 2), [-1, 0], (0, 1, 2)])
def test_logsumexp_over_several_dims(any_backend, dim, keepdim):
    x = logits(3, 8, 8, device=any_backend).requires_grad_()
    ours, theirs = softfuse.logsumexp(x, dim, keepdim), torch.logsumexp(x.double(), dim, keepdim)
    torch.testing.assert_close(ours, theirs.float())
    torch.testing.assert_close(*(torch.autograd.grad(result.square().sum(), x)[0] for result in (ours, theirs)))


def test_the_result_of_logsumexp_can_be_changed_in_place(any_backend):
    x = logits(3, 64, device=any_backend).requires_grad_()
    (grad,) = torch.autograd.grad(softfuse.logsumexp(x).mul_(2).sum(), x)
    assert_right("softmax", grad / 2, x)


@pytest.mark.parametrize(
    ("source", "target"),
    [
        (torch.float16, torch.float32),
        (torch.float32, torch.bfloat16),
        (torch.float16, torch.bfloat16),
        (torch.int64, torch.float32),
        (torch.bool, torch.float32),
    ],
    ids=short,
)
def test_dtype_casts_first_as_in_torch(any_backend, source, target):
    x = logits(3, 64, device=any_backend).to(source)
    result = softfuse.softmax(x, -1, target)
    assert result.dtype == target
    assert_right("softmax", result, x.to(target))


@pytest.mark.parametrize("name", NAMES)
def test_float64_stays_float64(kernel_device, name):
    x = logits(3, 64, dtype=torch.float64, device=kernel_device)
    result = getattr(softfuse, name)(x)
    assert result.dtype == torch.float64
    assert_right(name, result, x)


@pytest.mark.parametrize("dtype", [torch.int32, torch.bool, torch.complex64], ids=short)
def test_logsumexp_of_other_dtypes_matches_torch(kernel_device, dtype):
    x = torch.arange(128).view(2, 64).remainder(5).to(dtype)
    torch.testing.assert_close(softfuse.logsumexp(x.to(kernel_device)).cpu(), torch.logsumexp(x, -1))


def test_numpy_integers_are_dims():
    x = logits(3, 4)
    assert torch.equal(softfuse.softmax(x, np.int64(0)), softfuse.softmax(x, 0))


X = torch.zeros(2, 64)
BAD_CALLS = [
    *((name, (X, dim), "dim") for name in DROP_INS for dim in (2, -3, 1.0, "1", True)),
    *((name, (value, 0), "input") for name in DROP_INS for value in ([1.0], np.zeros(3), None)),
    *((name, (X.to(dtype), 0), "input") for name in DROP_INS[:2] for dtype in (torch.int64, torch.bool, torch.cfloat)),
    *((name, (X, 0, dtype), "dtype") for name in DROP_INS[:2] for dtype in (torch.int32, "float32")),
    *((name, (X.to_sparse(), 0), "input") for name in DROP_INS),
    ("softmax", (X, (0, 1)), "dim"),
    ("logsumexp", (X, (0, -2)), "dim"),
    ("logsumexp", (X, ()), "dim"),
    ("logsumexp", (X, 0, 1), "keepdim"),
]


@pytest.mark.parametrize(("name", "arguments", "culprit"), BAD_CALLS)
def test_bad_arguments_raise_what_torch_raises(emulate, name, arguments, culprit):
    emulate()
    softfuse.softmax(X, 1)  # A cached call must not let 1.0 or True through.
    with pytest.raises((TypeError, IndexError, RuntimeError)) as theirs:
        getattr(torch, name)(*arguments)
    # Torch takes a string for the name of a dim, where its version has named tensors.
    expected = TypeError if isinstance(arguments[1], str) else theirs.type
    with pytest.raises(expected, match=f"^{name}: {culprit} "):
        getattr(softfuse, name)(*arguments)


@pytest.mark.parametrize("eps", [-1e-5, float("nan"), float("inf"), 1e39, 10**400, "1e-5", None, True, torch.ones(())])
def test_bad_eps(eps):
    expected = ValueError if type(eps) in (int, float) else TypeError
    with pytest.raises(expected, match="eps must be"):
        softfuse.rms_softmax(X, eps=eps)
    with pytest.raises(expected, match="eps must be"):
        softfuse.nn.RMSSoftmax(eps=eps)


BAD_OUTS = {
    "has shape": lambda pool: pool[2].view(-1),
    "has shape \\(0,\\)": lambda pool: pool[2, 0, :0],
    "has dtype": lambda pool: pool[2].view(torch.int32),
    "is on meta": lambda pool: pool[2].to("meta"),
    "partly overlaps": lambda pool: pool.view(-1)[1:65].view(8, 8),
    "partly overlaps input": lambda pool: pool[0].t(),
    "share memory with each other": lambda pool: pool[2, :1].expand(8, 8),
    "may share memory": lambda pool: pool[2].as_strided((8, 8), (4, 1)),
    "out requires grad": lambda pool: pool[2].detach().requires_grad_(),
    "must be a Tensor": lambda pool: [],
}


@pytest.mark.parametrize("complaint", BAD_OUTS)
@pytest.mark.parametrize("name", WRITERS)
def test_a_bad_out_raises_before_anything_is_written(any_backend, name, complaint):
    pool = logits(3, 8, 8, device=any_backend)
    before = pool.clone()
    with pytest.raises((RuntimeError, TypeError), match=complaint):
        getattr(softfuse, name)(pool[0], out=BAD_OUTS[complaint](pool))
    assert torch.equal(pool, before)


def test_out_refuses_an_input_that_needs_a_gradient(any_backend):
    x = logits(2, 64, device=any_backend).requires_grad_()
    out = torch.zeros_like(x)
    with pytest.raises(RuntimeError, match="input requires grad"):
        softfuse.softmax(x, out=out)
    with torch.no_grad():
        assert_right("softmax", softfuse.softmax(x, out=out), x)


def test_out_refuses_an_inference_tensor_outside_inference_mode(any_backend):
    x = logits(2, 64, device=any_backend)
    with torch.inference_mode():
        out = softfuse.softmax(x, out=torch.empty_like(x))
    with pytest.raises(RuntimeError, match="inference mode"):
        softfuse.log_softmax(x, out=out)
    assert_right("softmax", out, x)


@pytest.mark.parametrize("name", WRITERS)
def test_out_may_be_the_input_or_lie_between_its_rows(any_backend, name):
    pool = logits(4, 128, device=any_backend)
    x, original = pool[:, :64], pool[:, :64].clone()
    assert_right(name, getattr(softfuse, name)(x, out=pool[:, 64:]), original)
    assert getattr(softfuse, name)(x, out=x) is x
    assert_right(name, x, original)


def test_autograd_notices_a_saved_tensor_overwritten_through_out(any_backend):
    weight, x = torch.ones(64, device=any_backend, requires_grad=True), logits(64, device=any_backend)
    loss = (weight * x).sum()
    softfuse.softmax(x, out=x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_lazily_negated_tensor_is_honoured(any_backend):
    x = logits(2, 64, device=any_backend)
    softfuse.softmax(x)
    assert_right("softmax", softfuse.softmax(x._neg_view()), -x)
    assert_right("softmax", softfuse.softmax(x, out=torch.empty_like(x)._neg_view()), x)
