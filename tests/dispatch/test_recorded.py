"""Graphs that torch.jit.trace and torch.export record at one size, and that then run at another."""

import contextlib

import pytest
import torch
from support.calls import EXAMPLES, assert_agree

import softfuse
from softfuse.reference import attention, decoding

pytestmark = pytest.mark.filterwarnings("ignore:.*(trace|Tracer)")
each_example = pytest.mark.parametrize("example", EXAMPLES.values(), ids=EXAMPLES)
needs_trace = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no torch.jit.trace")
SMALLER, LARGER = {"batch": 3, "tokens": 5, "width": 12}, {"batch": 5, "tokens": 19, "width": 24}


@pytest.fixture(autouse=True)
def _many_slabs(monkeypatch):
    """With these limits, a loop over slabs would run a different number of times at each size."""
    monkeypatch.setattr(attention, "SLAB_SCORES", 1)
    monkeypatch.setattr(attention, "MIN_SLAB_QUERIES", 2)
    monkeypatch.setattr(decoding, "SLAB_TOKENS", 16)


class Module(torch.nn.Module):
    def __init__(self, example):
        super().__init__()
        self.example = example

    def forward(self, *tensors):
        return self.example.results(*tensors)


@needs_trace
@each_example
def test_a_trace_follows_the_sizes(example):
    traced = torch.jit.trace(example.results, example.inputs(), check_trace=False)
    for sizes in (SMALLER, LARGER):
        tensors = example.inputs(**sizes)
        assert_agree(traced(*tensors), example.exact(*tensors))


@needs_trace
def test_a_trace_follows_a_scale_that_is_computed_from_a_size():
    def attend(function):
        return lambda *qkv: function(*qkv, scale=qkv[0].size(-1) ** -1.0, enable_gqa=True)

    example = EXAMPLES["attention"]
    ours, torchs = attend(softfuse.attention), attend(torch.nn.functional.scaled_dot_product_attention)
    traced, tensors = torch.jit.trace(ours, example.inputs()), example.inputs(tokens=9)
    assert_agree([traced(*tensors)], [torchs(*(x.double() for x in tensors))])


@each_example
@pytest.mark.parametrize("backend", [None, "reference"])
def test_an_export_follows_the_sizes_and_under_the_reference_holds_only_torch(example, backend):
    given, later = example.inputs(batch=7), example.inputs(**LARGER)
    dynamic = [
        {d: torch.export.Dim.DYNAMIC for d in range(x.dim()) if x.shape[d] != y.shape[d]}
        for x, y in zip(given, later, strict=True)
    ]
    with softfuse.use_backend(backend) if backend else contextlib.nullcontext():
        graph = torch.export.export(Module(example), tuple(given), dynamic_shapes=(tuple(dynamic),)).module()
    assert ("softfuse" in graph.code) == (backend is None)
    assert_agree(graph(*later), example.exact(*later))
