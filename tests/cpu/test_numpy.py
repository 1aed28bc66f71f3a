"""softfuse.numpy, against SciPy."""

import inspect
import itertools
import random
import tracemalloc

import numpy as np
import pytest
import scipy.special
import torch

import softfuse
import softfuse.numpy as fused

NAMES = ("softmax", "log_softmax", "logsumexp", "rms_softmax")
each_operation = pytest.mark.parametrize("name", NAMES)


def exact(name, x, axis, **options):
    x = np.asarray(x, np.float64)
    if name == "rms_softmax":
        return scipy.special.softmax(x / np.sqrt(np.mean(x * x, axis, keepdims=True) + options.get("eps", 1e-5)), axis)
    return getattr(scipy.special, name)(x, axis, **options)


def assert_right(name, x, axis=None, dtype=np.float64, **options):
    ours, theirs = getattr(fused, name)(x, axis, **options), exact(name, x, axis, **options)
    assert (ours.dtype, ours.shape, np.isscalar(ours)) == (dtype, theirs.shape, np.isscalar(theirs))
    eps = np.finfo(dtype).eps * (1 if dtype == np.float16 else 16)
    np.testing.assert_allclose(ours, theirs, eps, eps if "log" in name else np.finfo(dtype).smallest_subnormal)


@each_operation
def test_every_choice_of_axes(name):
    x = np.random.default_rng(0).normal(size=(3, 1, 40, 7))
    for array in (x, np.asfortranarray(x), x[::-1, :, ::-1, ::-1], x[:, :, 1::2, :-1]):
        for axis in (None, 0, -1, np.int64(2), *(c for n in range(5) for c in itertools.permutations(range(4), n))):
            assert_right(name, array, axis)
            if name == "logsumexp":
                assert_right(name, array, axis, keepdims=True)


@pytest.mark.parametrize("seed", range(12))
def test_random_views(seed):
    chance, numbers = random.Random(seed), np.random.default_rng(seed)
    for name, dtype in itertools.product(NAMES, (np.float16, np.float32, np.float64)):
        x = numbers.normal(size=[chance.choice([1, 2, 9, 50]) for _ in range(chance.randint(1, 3))]).astype(dtype)
        x = x[tuple(slice(None, None, chance.choice([1, -1, 2, -3])) for _ in x.shape)]
        x = np.broadcast_to(x, (chance.choice([1, 3]), *x.shape)).transpose(numbers.permutation(x.ndim + 1))
        axis = tuple(chance.sample(range(x.ndim), chance.randint(1, x.ndim)))
        with softfuse.batch_invariant() if seed % 2 else softfuse.use_backend("cpu"):
            assert_right(name, x, axis, dtype)


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int16, np.int64])
def test_integers_give_float64(dtype):
    assert_right("softmax", (np.arange(120).reshape(3, 40) % 5 * 7 - 7).astype(dtype), 1)


@each_operation
def test_lists_scalars_and_odd_memory(name):
    records = np.zeros(50, [("flag", "u1"), ("score", "f4")])
    records["score"] = np.linspace(-3, 3, 50)
    for x in ([[1, 2], [3, 5]], (0.5, 2), 3.0, np.array(2.0), range(4), np.arange(9.0).astype(">f8")):
        assert_right(name, x)
    assert_right(name, records["score"], dtype=np.float32)
    assert_right(name, np.frombuffer(b"\0" + records["score"].tobytes(), np.float32, offset=1), dtype=np.float32)


@pytest.mark.parametrize("name", NAMES[:3])
def test_the_signature_is_scipys(name):
    ours, theirs = (inspect.signature(getattr(module, name)).parameters.values() for module in (fused, scipy.special))
    assert [(each.name, each.kind, each.default) for each in ours] == [(p.name, p.kind, p.default) for p in theirs]


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.longdouble, np.int64])
@pytest.mark.parametrize("return_sign", [False, np.True_])
def test_weights_and_signs(dtype, return_sign):
    numbers = np.random.default_rng(0)
    a, b = (3 * numbers.normal(size=(2, 4, 6))).astype(dtype)
    for weights, axis, keepdims in itertools.product((None, 2, -0.5, b, b[0], abs(b)[:, None]), (None, 0, -1), (0, 1)):
        with np.errstate(all="ignore"):
            theirs = scipy.special.logsumexp(a, axis, weights, bool(keepdims), return_sign)
        with softfuse.use_backend("cpu" if weights is None and dtype != np.longdouble else "reference"):
            ours = fused.logsumexp(a, axis, weights, keepdims, return_sign)
        np.testing.assert_allclose(ours, theirs, 2e-5 if dtype == np.float32 else 1e-12, strict=True)


@softfuse.use_backend("reference")
def test_weights_that_drop_or_cancel_terms():
    assert fused.logsumexp([np.inf, np.nan, 1.0], b=[0, 0, 2]) == pytest.approx(1 + np.log(2))
    assert fused.logsumexp([1.0, 1.0], b=[1, -1], return_sign=True) == (-np.inf, 0)
    assert fused.logsumexp([1000.0, 0.0], b=[-1, 1], return_sign=True) == (1000, -1)
    assert fused.logsumexp([0, -40], b=1) == pytest.approx(4.248354255291589e-18, rel=1e-15, abs=0)


@pytest.mark.parametrize("name", NAMES[:3])
@softfuse.use_backend("reference")
def test_long_doubles_keep_their_precision(name):
    x = np.random.default_rng(0).normal(size=(3, 7)).astype(np.longdouble)
    rtol = 16 * np.finfo(np.longdouble).eps
    np.testing.assert_allclose(getattr(fused, name)(x, 1), getattr(scipy.special, name)(x, 1), rtol, strict=True)


def test_empty_arrays():
    assert fused.logsumexp([]) == -np.inf
    assert fused.logsumexp(np.zeros((2, 0, 3)), (0, 1)).tolist() == [-np.inf] * 3
    assert fused.logsumexp(np.zeros((0, 3)), 1).shape == (0,)
    assert fused.softmax(np.zeros((2, 0)), 1).shape == (2, 0)


def test_float64_keeps_what_scipy_keeps():
    assert fused.logsumexp([0, -40]) == pytest.approx(4.248354255291589e-18, rel=1e-15, abs=0)
    far_apart = np.full(100_000, -np.inf)
    far_apart[[5, -5]] = -40, 0
    assert fused.logsumexp(far_apart) == pytest.approx(4.248354255291589e-18, rel=1e-15, abs=0)
    assert fused.logsumexp(far_apart.reshape(-1, 10)[:, :7]) == pytest.approx(4.248354255291589e-18, rel=1e-14, abs=0)
    np.testing.assert_allclose(fused.softmax([0, -700, -720, -800]), np.exp([0, -700, -720, -800]), 1e-10)
    assert fused.softmax([1e308, 1e308, -1e308]).tolist() == [0.5, 0.5, 0]
    special = np.array([[-np.inf, -np.inf], [np.inf, 0], [np.inf, np.inf], [np.nan, np.inf], [-np.inf, 1]])
    np.testing.assert_equal(fused.logsumexp(special, 1), [-np.inf, np.inf, np.inf, np.nan, 1])


@pytest.mark.parametrize("name", ["softmax", "logsumexp"])
@pytest.mark.parametrize("axis", [None, 0, -1, (0, 2)])
@pytest.mark.parametrize("dtype", [np.float32, np.int16])
def test_no_memory_beyond_the_result(name, axis, dtype):
    x = np.ones((64, 64, 256), dtype)[::-1, :, 1:]
    x.flags.writeable = False
    getattr(fused, name)(x, axis)
    tracemalloc.start()
    result = getattr(fused, name)(x, axis)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak - result.nbytes < x.nbytes / 20


@each_operation
def test_the_reference_serves_arrays_too(name):
    x = np.random.default_rng(0).normal(size=(3, 4, 5))[::-1]
    with softfuse.use_backend("reference"):
        for axis in (None, 1, (0, 2)):
            assert_right(name, x, axis)
    with softfuse.use_backend("cuda"), pytest.raises(RuntimeError, match=f"has no {name} of arrays"):
        getattr(fused, name)(x)


def test_inside_a_compiled_function():
    def step(x):
        return torch.from_numpy(fused.softmax(x.numpy(), 1)) + torch.from_numpy(fused.logsumexp(x.numpy(), 0))

    x = torch.randn(4, 100)
    torch.testing.assert_close(torch.compile(step, backend="eager")(x), x.softmax(1) + x.logsumexp(0))


def test_eps():
    assert_right("rms_softmax", [1e-3, 0], eps=1e-9)


@pytest.mark.parametrize(
    ("name", "arguments", "error", "message"),
    [
        ("softmax", {"x": [1j]}, TypeError, "x must hold integers or real floats, not complex128"),
        ("softmax", {"x": ["1"]}, TypeError, "x must hold"),
        ("softmax", {"x": None}, TypeError, "x must hold"),
        ("softmax", {"x": [[1], [1, 2]]}, ValueError, "x cannot be made an array"),
        ("logsumexp", {"a": np.ma.array([1, 2], mask=[0, 1])}, TypeError, "a is a masked array"),
        ("softmax", {"x": [1], "axis": 1}, np.exceptions.AxisError, "axis 1 is out of bounds"),
        ("softmax", {"x": [1], "axis": (0, -1)}, ValueError, "axis names an axis more than once"),
        ("softmax", {"x": [1], "axis": 0.0}, TypeError, "axis must be an int"),
        ("softmax", {"x": [1], "axis": False}, TypeError, "axis must be an int"),
        ("logsumexp", {"a": [1], "keepdims": "yes"}, TypeError, "keepdims must be a bool"),
        ("logsumexp", {"a": [1, 2], "b": [1, 2, 3]}, ValueError, r"b of shape \(3,\) does not broadcast"),
        ("rms_softmax", {"x": [1], "eps": -1}, ValueError, "eps must be"),
    ],
)
def test_a_bad_argument_is_named(name, arguments, error, message):
    with pytest.raises(error, match=f"^{name}: {message}"):
        getattr(fused, name)(**arguments)
