"""What only a real GPU can show: graphs, streams, host synchronisation, and accuracy beside torch's kernels."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import DTYPES, NAMES, SCHEDULES, assert_right, forced, forget, logits, rows_for, short

import softfuse
from softfuse.lab import accuracy
from softfuse.lab.bench.cases import Case
from softfuse.lab.bench.contenders import PEERS

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("label", SCHEDULES)
def test_a_first_call_inside_a_capture_follows_its_input(device, label, tmp_path, monkeypatch):
    monkeypatch.setenv("SOFTFUSE_CACHE_DIR", str(tmp_path))
    graph = torch.cuda.CUDAGraph()
    with forced(label, device) as width:
        x = rows_for(label, 9, width, torch.float32, device)
        forget()
        with torch.cuda.graph(graph):
            result = softfuse.rms_softmax(x)
    assert list(tmp_path.iterdir())
    for _ in range(2):
        x.normal_()
        graph.replay()
        assert_right("rms_softmax", result, x)


@pytest.mark.parametrize("name", NAMES)
def test_a_captured_training_step(device, name):
    x, graph = logits(9, 50257, device=device), torch.cuda.CUDAGraph()

    def step():
        leaf = x.detach().requires_grad_()
        return torch.autograd.grad(getattr(softfuse, name)(leaf).square().sum(), leaf)[0]

    step()
    with torch.cuda.graph(graph):
        grad = step()
    x.normal_()
    graph.replay()
    assert torch.equal(grad, step())


@pytest.mark.parametrize("label", ["block", "cluster", "shared-cluster", "split", "column-split"])
def test_two_streams_a_thousand_rounds(device, label):
    with forced(label, device) as width:
        inputs = [rows_for(label, 64, width, torch.float32, device) for _ in range(2)]
        solo = [softfuse.rms_softmax(x) for x in inputs]
        wrong = [torch.zeros((), dtype=torch.int64, device=device) for _ in range(2)]
        streams = [torch.cuda.Stream() for _ in range(2)]
        for stream in streams:
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                torch.cuda._sleep(50_000_000)  # Work queues up behind this, so that the two really overlap.
        for _ in range(1000):
            for i, stream in enumerate(streams):
                with torch.cuda.stream(stream):
                    wrong[i] += (softfuse.rms_softmax(inputs[i]) != solo[i]).sum()
    torch.cuda.synchronize()
    assert [count.item() for count in wrong] == [0, 0]


def test_the_kernel_runs_in_order_on_a_side_stream(device):
    x, later = logits(8, 4096, device=device), logits(8, 4096, device=device)
    softfuse.softmax(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        result = softfuse.softmax(x.copy_(later))
        assert not torch.cuda.current_stream().query(), "the host waited for the GPU"
    torch.cuda.synchronize()
    assert_right("softmax", result, later)


def test_a_thread_that_has_never_touched_cuda(device):
    x = logits(8, 4096, device=device)
    softfuse.softmax(x).fill_(torch.nan)

    def work(out):
        with softfuse.use_backend("cuda"):
            return softfuse.softmax(x, out=out)

    for out in (None, torch.full_like(x, torch.nan)):
        with ThreadPoolExecutor(1) as pool:
            assert_right("softmax", pool.submit(work, out).result(), x)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_tensor_on_another_gpu(device):
    x = logits(8, 50257, device="cuda:1")
    with torch.cuda.device(0):
        result = softfuse.softmax(x)
        assert torch.cuda.current_device() == 0
    assert_right("softmax", result, x)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=short)
@pytest.mark.parametrize("name", NAMES)
def test_autocast_widens_as_torch_does(device, name, dtype):
    x = logits(4, 1000, dtype=dtype, device=device)
    function = getattr(softfuse, name)
    assert function(x).dtype == dtype
    with torch.autocast("cuda", dtype):
        result = function(x)
        assert result.dtype == getattr(torch, name.removeprefix("rms_"))(x, -1).dtype == torch.float32
        assert torch.autograd.grad(function(x.requires_grad_()).sum(), x)[0].dtype == dtype
    assert_right(name, result, x)


@pytest.mark.parametrize("width", [128, 4096, 50257, 262208])
@pytest.mark.parametrize("dtype", DTYPES, ids=short)
@pytest.mark.parametrize("name", NAMES)
def test_error_is_at_most_twice_torchs(device, name, dtype, width):
    x = (3 * torch.randn(2**23 // width, width, device=device)).to(dtype).requires_grad_()
    exact = accuracy.formula(name, x.detach())
    upstream = torch.randn_like(exact).to(dtype)
    exact_grad = accuracy.gradient(name, x, upstream)

    def errors(function):
        result = function(x)
        (grad,) = torch.autograd.grad(result, x, upstream)
        return accuracy.error(name, result, exact), accuracy.gradient_error(grad, exact_grad)

    ours, theirs = errors(getattr(softfuse, name)), errors(PEERS[0].build(Case(name, x.shape, short(dtype))))
    assert ours[0] <= 2 * theirs[0]
    assert ours[1] <= 2 * theirs[1]


@pytest.mark.parametrize("width", [21, 64, 4096, 50257])
def test_prefetching_changes_no_bit(device, width):
    x = torch.randn(2**26 // width, width, device=device, dtype=torch.bfloat16)
    together = softfuse.softmax(x)
    for rows in (slice(8), slice((len(x) - 8) // 8 * 8, None)):
        assert_right("softmax", together[rows], x[rows])
        assert torch.equal(together[rows], softfuse.softmax(x[rows]))


def test_profilers_see_one_named_kernel(device):
    x = logits(3, 5, 50257, dtype=torch.bfloat16, device=device)[:, :-1]
    softfuse.log_softmax(x, dtype=torch.float32)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        softfuse.log_softmax(x, dtype=torch.float32)
        torch.cuda.synchronize()
    (kernel,) = [event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    assert kernel.startswith("softfuse_log_softmax_")
