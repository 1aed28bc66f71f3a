"""The real code that loads and launches kernels, against a fake driver. The tensors are on the CPU."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

pytest.importorskip("cuda.bindings", reason="NVRTC is not offered on this platform")

from cuda.bindings import driver
from support import forced
from support.fake_driver import OTHER_DEVICE, PRIMARY, FakeDriver

import softfuse
from softfuse.cuda import runtime
from softfuse.cuda.attention.arguments import struct_of as attention_struct
from softfuse.cuda.rows.arguments import struct_of
from softfuse.cuda.runtime.driver import Gpu
from softfuse.lab import program, study

DEPENDENT = ("CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION",)
CPU = torch.device("cpu")


@pytest.fixture
def install(monkeypatch):
    """Returns a function that installs a fake driver, given a description of its card."""
    monkeypatch.setitem(runtime.RUNTIMES, "cpu", lambda index: Gpu(0))
    with softfuse.use_backend("cuda"):
        yield lambda **card: FakeDriver(monkeypatch, **card)


@pytest.fixture
def fake(install):
    return install()


def test_a_launch_has_the_plans_shape_and_the_calls_arguments(fake):
    x = torch.empty(5, 1100)[:, :1003]
    plan = softfuse.explain("softmax", x, temperature=0.5).plan
    layout = struct_of(plan.kernel)
    for temperature in (0.5, 0.25, 0.5):
        y = softfuse.softmax(x, temperature=temperature)
        launched = fake.launched.pop()
        assert launched[:4] == ("softfuse_softmax_block", 5, plan.kernel.schedule.threads, 0)
        assert launched.field(layout, "data", "3Q") == (x.data_ptr(), y.data_ptr(), 0)
        assert launched.field(layout, "rows", "2q") == (5, 1003)
        assert launched.field(layout, "stride", "2q") == (1100, 1003)
        assert launched.field(layout, "numbers.factor", "f") == (1 / temperature,)
    assert (fake.launched, len(fake.modules)) == ([], 1)


def test_a_launch_has_the_tensor_maps_of_its_addresses(fake):
    layout, (q, k, v) = attention_struct(1), torch.empty(3, 2, 300, 4, 64, dtype=torch.bfloat16).transpose(2, 3)
    fake.thread.contexts.clear()  # As in a new thread.
    for key in (k, v, k):
        output, lse = softfuse.attention(q, key, v, return_lse=True)
        launched, described = fake.launched.pop(), (9, 3, 64, 300, 4, 2, 512, 128, 153_600, 64)
        assert launched[:4] == ("softfuse_attention_forward", 16, 512, 232_448)
        assert launched.field(layout, "maps[0].own_qk", "12q") == (q.data_ptr(), *described, 192)
        assert launched.field(layout, "maps[0].streamed_qk", "12q") == (key.data_ptr(), *described, 128)
        assert launched.field(layout, "maps[0].result_vo", "12q") == (output.data_ptr(), *described, 16)
        assert launched.field(layout, "maps[0].extra", "16q") == (0,) * 16
        assert launched.field(layout, "lse", "Q") + launched.field(layout, "counters", "Q") == (lse.data_ptr(), 0)
    assert fake.log.count(("encode", q.data_ptr())) == fake.log.count(("encode", k.data_ptr())) == 1


def test_the_samplers_numbers_come_before_its_pointers(fake):
    x = torch.empty(2, 64)
    layout = struct_of(softfuse.explain("sample", x, seed=0, top_k=5).plan.kernel)
    for seed in (-1, 7):
        tokens, logprobs = softfuse.sample(x, seed=seed, position=3, top_k=5, temperature=0.5)
        assert fake.launched[-1].field(layout, "request.seed", "3qf4xf4xf") == (seed, 3, 5, 0.5, 1.0, 0.0)
        assert fake.launched[-1].field(layout, "row.data", "3Q") == tuple(
            map(torch.Tensor.data_ptr, (x, tokens, logprobs))
        )


@pytest.mark.parametrize("stream", [0, 7])
def test_off_the_default_stream_only_a_kernel_that_follows_one_of_ours_is_a_dependent_launch(fake, stream):
    fake.thread.stream = stream
    softfuse.cross_entropy(torch.empty(4, 33), torch.zeros(4, dtype=torch.int64))
    with forced("split", CPU) as width:
        softfuse.softmax(torch.empty(2, width))
    first = () if stream else DEPENDENT
    assert [launched.attributes for launched in fake.launched] == [first, DEPENDENT, first, DEPENDENT]
    assert {launched.stream for launched in fake.launched} == {stream}


@pytest.mark.parametrize("card", [{"capability": (8, 0)}, {"version": 12020}], ids=["Ampere", "an old driver"])
def test_where_there_is_no_dependent_launch(install, card):
    fake = install(**card)
    softfuse.softmax(torch.empty(2, 64))
    assert [launched.attributes for launched in fake.launched] == [()]


def test_the_launches_of_a_split_row_share_their_scratch(fake):
    with forced("split", CPU) as width:
        x = torch.empty(2, width)
        plan = softfuse.explain("softmax", x).plan
        softfuse.softmax(x)
    assert [launched.name for launched in fake.launched] == ["softfuse_softmax_split_0", "softfuse_softmax_split_1"]
    assert tuple(launched.blocks for launched in fake.launched) == plan.grids
    (scratch,) = {launched.field(struct_of(plan.kernel), "partials", "Q") for launched in fake.launched}
    assert scratch != (0,)


def test_a_kernel_is_allowed_its_shared_memory_and_its_cluster(fake):
    x = torch.empty(1, 2**19 + 2**18)
    plan = softfuse.explain("softmax", x).plan
    assert (plan.kernel.schedule.cluster, plan.shared_bytes > 48 * 1024) == (16, True)
    softfuse.softmax(x)
    assert [(launched.blocks, launched.shared_bytes) for launched in fake.launched] == [(16, plan.shared_bytes)]


def test_a_cluster_that_the_card_cannot_place_is_planned_again(install):
    fake = install(max_cluster=8)
    softfuse.softmax(torch.empty(1, 131072))
    assert [launched.blocks for launched in fake.launched] == [8]
    assert runtime.runtime_of(CPU).device.max_cluster == 8


def test_loading_leaves_the_thread_as_it_was(fake):
    fake.thread.contexts[:] = [OTHER_DEVICE]
    for _ in range(2):
        softfuse.softmax(torch.empty(2, 64))
    assert (fake.thread.contexts, fake.thread.capture_mode) == ([OTHER_DEVICE], "global")
    assert fake.log == [("launch", PRIMARY)] * 2


def test_a_thread_without_a_context_keeps_the_primary_one(fake):
    def in_new_thread():
        softfuse.softmax(torch.empty(2, 64))
        return fake.thread.contexts

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(in_new_thread).result() == [PRIMARY]
    assert fake.log == [("launch", PRIMARY)]


def test_a_context_that_lacks_our_kernels_is_ordered_with_the_primary_one_by_events(fake):
    own = 200
    fake.devices[own], fake.thread.contexts[:] = 0, [own]
    softfuse.softmax(torch.empty(2, 64))
    assert fake.log == [
        *(("record", 1, own), ("wait", 1, PRIMARY), ("destroy", 1)),
        ("launch", PRIMARY),
        *(("record", 2, PRIMARY), ("wait", 2, own), ("destroy", 2)),
    ]
    assert fake.thread.contexts == [own]


def test_a_launch_that_fails_is_reported(fake):
    fake.failure = driver.CUresult.CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES
    with pytest.raises(RuntimeError, match="launch softfuse_softmax_warp: CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES"):
        softfuse.softmax(torch.empty(2, 64))


def test_threads_do_not_share_their_arguments(fake):
    inputs = [torch.empty(2, 64) for _ in range(4)]
    layout = struct_of(softfuse.explain("softmax", inputs[0]).plan.kernel)

    def calls(x):
        out = torch.empty_like(x)
        for _ in range(300):
            softfuse.softmax(x, out=out)
        return out

    with ThreadPoolExecutor(4) as pool:
        expected = {
            (x.data_ptr(), out.data_ptr()) for x, out in zip(inputs, list(pool.map(calls, inputs)), strict=True)
        }
    assert len(fake.launched) == 1200
    assert {launched.field(layout, "data", "2Q") for launched in fake.launched} == expected


def test_the_lab_is_a_client_too(fake):
    x = torch.empty(3, 8192)
    y = study.retained_row_barrier(x, study.Tiling(4096, 128))()
    (launched,) = fake.launched
    assert launched[:4] == ("softfuse_retained_row_barrier", 6, 128, 4096 * 4)
    assert launched.attributes == ("CU_LAUNCH_ATTRIBUTE_COOPERATIVE",)
    layout = program.STRUCTS["retained.cuh"]
    assert launched.field(layout, "x", "2Q") == (x.data_ptr(), y.data_ptr())
    assert launched.field(layout, "rows", "5q") == (3, 0, 8192, 4096, 2)
