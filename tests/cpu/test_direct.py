"""The direct routines, which access contiguous rows in place and convert them in registers."""

import ctypes
import mmap
import sys

import pytest
import torch
from support import DTYPES, INF, NAN, assert_right_gradient, bits, forget, logits, short

import softfuse
from softfuse.cpu import plan, routines

each_name = pytest.mark.parametrize("name", ["softmax", "log_softmax"])
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=short)
SHAPES = [(5, 1003), (3, plan.TILE + 1), (1, 9 * plan.TILE + 21), (1, plan.KEPT_TERMS + 21)]
"""One tile, a last tile of one value, a row that threads split, and a row whose exponentials are recomputed."""


@pytest.fixture
def loaded(monkeypatch):
    """A set that collects the names of the routines that calls are prepared with."""
    names, address = set(), routines.address
    monkeypatch.setattr(routines, "address", lambda name, dtype: names.add(name) or address(name, dtype))
    forget()
    torch.set_num_threads(2)
    return names


def with_gradient(name, x, upstream, **options):
    leaf = x.detach().requires_grad_()
    result = getattr(softfuse, name)(leaf, **options)
    return result.detach(), torch.autograd.grad(result, leaf, upstream)[0]


def strided(x):
    """The same values with a gap after each, which only a general routine can read."""
    return torch.stack([x, x], -1)[..., 0]


def assert_same(found, expected):
    """Compares bit for bit, but for the sign and payload of a NaN."""
    assert torch.equal(bits(found.where(found == found, NAN)), bits(expected.where(expected == expected, NAN)))


@each_name
@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64], ids=short)
def test_contiguous_rows_are_right_with_no_routine_that_converts(name, dtype, loaded):
    whole = [(32, 4096), (2, 128256)] if dtype.itemsize == 2 else []
    for shape in (*SHAPES, *whole, *((2, width) for width in range(129, 144))):
        x = logits(*shape, dtype=dtype)
        assert softfuse.explain(name, x).backend == "cpu"
        assert_right_gradient(name, x)
    assert loaded == {"drive", f"{name} direct {short(dtype)}", f"{name}_backward direct {short(dtype)}"}


@pytest.mark.parametrize(
    ("call", "is_direct"),
    [
        (lambda x: softfuse.softmax(x[:, 3:200]), True),
        (lambda x: softfuse.softmax(x, temperature=torch.rand(4) + 1), True),
        (lambda x: softfuse.softmax(x.float(), is_causal=True), True),
        (lambda x: softfuse.softmax(x.float()), False),
        (lambda x: softfuse.softmax(x[:, ::2]), False),
        (lambda x: softfuse.softmax(x[:, :32]), False),
        (lambda x: softfuse.softmax(x, dtype=torch.float32), False),
        (lambda x: softfuse.softmax(x, mask=x), False),
        (lambda x: softfuse.softmax(x, softcap=5.0), False),
        (lambda x: softfuse.softmax(x, scale=-1.0), False),
    ],
)
def test_which_calls_get_a_direct_routine(call, is_direct, loaded):
    call(logits(4, 256, dtype=torch.bfloat16))
    assert ("softmax" not in loaded) == any(" direct " in name for name in loaded) == is_direct


@each_name
@each_dtype
def test_the_general_routine_gives_the_same_bits(name, dtype, loaded):
    for shape in (*SHAPES, (9, 131)):
        x, upstream = logits(*shape, dtype=dtype), torch.randn(shape).to(dtype)
        if len(x) == 9:
            x[0], x[1, -1], x[2, -1], x[3, -1], x[4, 0], upstream[5, -1] = -INF, NAN, INF, -INF, NAN, INF
        lengths = torch.randint(shape[1] + 1, shape[:1])
        for options in ({}, {"temperature": 0.7}, {"lengths": lengths}, {"is_causal": True}):
            direct = with_gradient(name, x, upstream, **options)
            general = with_gradient(name, strided(x), strided(upstream), **options)
            assert_same(direct[0], general[0])
            assert_same(direct[1], general[1])
    assert loaded >= {name, f"{name}_backward", *(f"{name}{end} direct {short(dtype)}" for end in ("", "_backward"))}


@each_name
@pytest.mark.parametrize("width", [197, 4096, 5 * plan.TILE + 3])
def test_a_row_alone_has_the_bits_that_it_has_in_a_batch(name, width):
    x, upstream = logits(9, width, dtype=torch.bfloat16), torch.randn(9, width).bfloat16()
    with softfuse.batch_invariant():
        torch.set_num_threads(1)
        together = with_gradient(name, x, upstream)
        torch.set_num_threads(2)
        for row in (0, 3, 8):
            for alone, batch in zip(with_gradient(name, x[row].clone(), upstream[row]), together, strict=True):
                assert torch.equal(bits(alone), bits(batch[row]))


@each_name
@each_dtype
def test_in_place_on_a_slice_leaves_its_neighbours_alone(name, dtype, loaded):
    function = getattr(softfuse, name)
    for rows, width in (*SHAPES, *((2, width) for width in range(129, 144))):
        wider = logits(rows, width + 20, dtype=dtype)
        expected, x = wider.clone(), wider[:, 1 : width + 1]
        expected[:, 1 : width + 1] = function(x)
        function(x, out=x)
        assert torch.equal(bits(wider), bits(expected))
    assert loaded == {"drive", f"{name} direct {short(dtype)}"}


def test_a_nan_with_a_full_payload_stays_a_nan_in_bfloat16():
    mask = torch.zeros(2, 256, dtype=torch.int32)
    mask[:, 0] = torch.tensor([2**31 - 1, -1])
    assert softfuse.softmax(logits(2, 256, dtype=torch.bfloat16), mask=mask.view(torch.float32)).isnan().all()


@pytest.mark.skipif(sys.platform != "linux", reason="uses mprotect")
@each_name
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=short)
def test_no_load_crosses_the_end_of_a_tensor(name, dtype):
    """The input and the upstream gradient end at a guard page, so a load past the last row crashes."""
    size = 16 * mmap.PAGESIZE
    area = torch.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), dtype=torch.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(area.data_ptr() + size), mmap.PAGESIZE, 0) == 0
    for width in (*range(129, 144), plan.TILE + 1):
        values = logits(1, width, dtype=dtype)
        x = area[size - values.nbytes : size].view(dtype).view(values.shape).copy_(values)
        assert_right_gradient(name, x, upstream=x)
