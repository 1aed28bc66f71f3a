"""The tuned schedules at every size: bands of widths, the limits between them, and very large tensors."""

import pytest
import torch
from emulator import AMPERE
from support import NAMES, THOROUGH, assert_right, assert_right_gradient, logits, short, thorough

import softfuse
from softfuse.cuda.rows.schedule import Device
from softfuse.cuda.runtime import runtime_of
from softfuse.lab.jobs import Job


def limits(name, dtype, device, upto, columns=False):
    """The largest width of each tuned schedule, found by bisection."""

    def schedule(width):
        job = Job(name, dtype, (width, 64), 0) if columns else Job(name, dtype, (2, width), 1)
        return job.plan(runtime_of(device).device).kernel.schedule

    def search(low, high):
        if schedule(low) == schedule(high):
            return []
        middle = (low + high) // 2
        return [low] if middle == low else search(low, middle) + search(middle, high)

    return search(2 if columns else 32, upto)


@pytest.mark.parametrize("dtype", [torch.bfloat16, thorough(torch.float32)], ids=short)
def test_every_width_up_to_4096(device, dtype):
    pool = logits(2 * 4096 + 1, dtype=dtype, device=device)
    canvas = torch.empty(2 * 4096 + 64, dtype=dtype, device=device)
    every = device.type == "cuda" or THOROUGH
    for width in (*range(1, 512), *range(512, 4097, 1 if every else 7)):
        x, out = pool[1 : 1 + 2 * width].view(2, width), canvas.fill_(7)[17 : 17 + 2 * width].view(2, width)
        assert_right("softmax", softfuse.softmax(x, out=out), x)
        assert (canvas == 7).sum() == canvas.numel() - out.numel()


@pytest.mark.parametrize(
    ("name", "dtype"), [("softmax", torch.bfloat16), thorough("logsumexp", torch.float32)], ids=short
)
def test_both_sides_of_every_limit(device, name, dtype):
    found = limits(name, dtype, device, 2**22)
    assert len(found) > 5
    for limit in found:
        for width in range(limit - (device.type == "cuda"), limit + 2):
            x = logits(2 * width + 1, dtype=dtype, device=device)[1:].view(2, width)
            assert_right(name, getattr(softfuse, name)(x), x)


@pytest.mark.gpu
@pytest.mark.parametrize("columns", [False, True])
@pytest.mark.parametrize("name", NAMES)
def test_gradients_on_both_sides_of_every_limit(device, name, columns):
    dtype = (torch.float16, torch.float32)[(NAMES.index(name) + columns) % 2]
    for limit in limits(f"{name}_backward", dtype, device, 2**16 if columns else 2**22, columns):
        for width in (max(limit, 12), max(limit, 12) + 1):
            x = logits(*((width, 35) if columns else (3, width)), dtype=dtype, device=device) / 2
            assert_right_gradient(name, x, 0 if columns else 1)


@pytest.mark.parametrize("width", [50257, 128256, 151936, 262208])
@pytest.mark.parametrize(("name", "dtype"), [("log_softmax", torch.bfloat16), ("softmax", torch.float32)], ids=short)
def test_vocabularies(device, name, dtype, width):
    x = logits(2, width, dtype=dtype, device=device)
    assert_right_gradient(name, x)
    explanation = softfuse.explain(name, x)
    assert explanation.bytes_read == explanation.bytes_written == x.nbytes or explanation.plan.kernel.schedule.split
    assert explanation.schedule == "cluster" or runtime_of(device).device.max_cluster < 16


@pytest.mark.parametrize("name", ["softmax", thorough("logsumexp")])
def test_a_row_of_2_to_the_24(device, name):
    x = logits(1, 2**24, device=device)
    assert softfuse.explain(name, x).schedule == "split"
    assert_right(name, getattr(softfuse, name)(x), x)


@pytest.mark.parametrize(
    "hardware", [AMPERE, Device("a slice of a Hopper", (9, 0), 232_448, 2)], ids=["sm_80", "slice"]
)
@pytest.mark.parametrize(("shape", "dim"), [((2, 20000), 1), ((2, 50257), 1), ((2, 262208), 1), ((5000, 40), 0)])
def test_gpus_with_small_clusters_or_none(emulate, hardware, shape, dim):
    emulate(hardware)
    with softfuse.use_backend("cuda"):
        x = logits(*shape, dtype=torch.bfloat16)
        assert softfuse.explain("softmax", x, dim).plan.kernel.schedule.cluster <= hardware.max_cluster
        assert_right_gradient("softmax", x, dim)


def test_more_rows_than_a_grid_axis_holds(device):
    x = logits(65536 * 2 + 1, 8, device=device)
    assert_right("softmax", softfuse.softmax(x), x)


@pytest.mark.parametrize(("shape", "strides"), [((3, 1003), (2**30 + 1, 1)), ((40, 3), (1, 2**30 + 1))])
def test_offsets_past_2_to_the_31(device, shape, strides):
    """The memory is reserved, but only the values in use are ever touched."""
    x = torch.empty_strided(shape, strides, dtype=torch.bfloat16, device=device)
    original = logits(*shape, dtype=torch.bfloat16, device=device)
    assert_right("softmax", softfuse.softmax(x.copy_(original), out=x), original)


def needs_memory(gibibytes):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < gibibytes << 30:
        pytest.skip(f"needs {gibibytes} GiB of free GPU memory")


@pytest.mark.gpu
def test_a_batch_of_logits_past_2_to_the_31(device):
    needs_memory(20)
    x = torch.randn(42800, 50257, dtype=torch.bfloat16, device=device).requires_grad_()
    result = softfuse.log_softmax(x)
    (grad,) = torch.autograd.grad(result, x, x.detach())
    assert_right("log_softmax", result[-2:], x[-2:])
    assert_right("logsumexp", softfuse.logsumexp(x)[-2:], x[-2:])
    y, dy = result.detach()[-2:].double(), x.detach()[-2:].double()
    torch.testing.assert_close(grad[-2:].double(), dy - y.exp() * dy.sum(-1, keepdim=True), rtol=2**-8, atol=1e-5)


@pytest.mark.gpu
def test_a_row_past_2_to_the_31(device):
    needs_memory(10)
    x = torch.full((2**31 + 11,), -torch.inf, dtype=torch.bfloat16, device=device)
    x[[5, 2**30, -20, -1]] = 3.0
    softfuse.softmax(x, out=x)
    assert x[[5, 2**30, -20, -1]].tolist() == [0.25] * 4
    assert x.sum().item() == 1
