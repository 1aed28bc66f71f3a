"""Calls from a thread whose current CUDA context is not the primary one."""

import contextlib

import pytest
import torch
from support import assert_right, forced, logits, rows_for
from support.attention import assert_close, exact, inputs

import softfuse

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:.*set_context")]


@contextlib.contextmanager
def green_context(multiprocessors, device):
    green = torch.cuda.green_contexts.GreenContext.create(num_sms=multiprocessors, device_id=device.index)
    torch.cuda.synchronize()
    green.set_context()
    try:
        yield
    finally:
        torch.cuda.current_stream().synchronize()
        green.pop_context()


def write_late(target, values):
    """A launch that is not ordered with the current stream would run first, and see the old values."""
    torch.cuda._sleep(200_000_000)
    target.copy_(values)


@pytest.mark.parametrize("label", ["block", "cluster", "split"])
@pytest.mark.parametrize("is_known", [False, True])
def test_a_launch_is_ordered_with_the_work_of_a_green_context(device, label, is_known):
    with forced(label, device) as width:
        x, new = (rows_for(label, 9, width, torch.float32, device) for _ in range(2))
        out, copy = torch.zeros_like(x), torch.zeros_like(x)
        for _ in range(2 * is_known):
            softfuse.softmax(x, out=out), softfuse.log_softmax(x)
        with green_context(16, device):
            write_late(x, new)
            copy.copy_(softfuse.softmax(x, out=out))
            logs = softfuse.log_softmax(x)
    assert_right("softmax", copy, new)
    assert_right("log_softmax", logs, new)


@pytest.mark.parametrize("multiprocessors", [8, 64])
def test_a_cluster_that_a_green_context_may_be_too_small_for(device, multiprocessors):
    x, new = logits(2, 3, 2**19, device=device)
    softfuse.softmax(x), softfuse.sample(x, temperature=0)
    with green_context(multiprocessors, device):
        write_late(x, new)
        result, tokens = softfuse.softmax(x).clone(), softfuse.sample(x, temperature=0).tokens.clone()
    assert_right("softmax", result, new)
    assert torch.equal(tokens, new.argmax(-1))


def test_attention_in_a_green_context(triton_device):
    query, key, value = inputs(triton_device, 200, 200, heads=(2, 2))
    new = torch.randn_like(query)
    softfuse.attention(query, key, value, return_lse=True)
    with green_context(16, triton_device):
        write_late(query, new)
        found = softfuse.attention(query, key, value, return_lse=True)
    assert_close(found, exact(new, key, value))


def test_a_launch_is_ordered_with_the_work_of_a_separate_context(device):
    """Such a context shares no kernels with the primary one, so its work here is done through the driver."""
    from cuda.bindings import driver

    x, new = logits(2, 9, 1003, device=device)
    out, copy, filler = torch.zeros_like(x), torch.zeros_like(x), torch.empty(2**28, device=device)
    softfuse.softmax(x, out=out)
    torch.cuda.synchronize()
    parameters = [None] * (driver.CUDA_VERSION >= 13000)
    status, context = driver.cuCtxCreate(*parameters, 0, driver.cuDeviceGet(device.index)[1])
    assert not status
    try:
        for _ in range(50):
            driver.cuMemcpyDtoDAsync(filler.data_ptr(), filler[2**27 :].data_ptr(), filler.nbytes // 2, 0)
        assert not driver.cuMemcpyDtoDAsync(x.data_ptr(), new.data_ptr(), x.nbytes, 0)[0]
        softfuse.softmax(x, out=out)
        assert not driver.cuMemcpyDtoDAsync(copy.data_ptr(), out.data_ptr(), x.nbytes, 0)[0]
        assert int(driver.cuCtxGetCurrent()[1]) == int(context)
        driver.cuCtxSynchronize()
    finally:
        driver.cuCtxDestroy(context)
    assert_right("softmax", copy, new)
