"""The benchmark's attention cases: their float64 results, the `hopper` suite, and how FlashAttention-4 is called."""

import math
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from softfuse.lab import accuracy
from softfuse.lab.bench import attention, cases, measure, suites
from softfuse.lab.bench.cases import DECODE, PREFILL, Case
from softfuse.lab.bench.contenders import PEERS, NotOffered

CPU, GPU = torch.device("cpu"), torch.device("cuda")
PEER = {peer.name: peer for peer in PEERS}
WINDOW = 7


@pytest.fixture
def short_window(monkeypatch):
    monkeypatch.setattr(attention, "WINDOW", WINDOW)


def kept(case):
    """The keys that each query sees, from the meaning of the case."""
    key = torch.arange(case.shape[2])
    query, padding = key[:, None], torch.tensor(case.padding)[:, None, None, None]
    return {
        "attention": torch.tensor(True),
        "padded_attention": (key <= query) & (key >= padding) | (key == query),
        "windowed_attention": (key <= query) & (key > query - WINDOW),
    }.get(case.operation, key <= query)


@pytest.mark.usefixtures("short_window")
@pytest.mark.parametrize(("scores", "queries"), [(1, 1024), (1500, 5), (2**22, 1024)])
@pytest.mark.parametrize("operation", PREFILL)
def test_the_slabs_give_the_plain_formula(monkeypatch, operation, scores, queries):
    monkeypatch.setitem(attention.SLAB_SCORES, "cpu", scores)
    monkeypatch.setattr(attention, "SLAB_QUERIES", queries)
    case = Case(operation, (3, 8, 23, 8), "bfloat16", backward=True)
    given, upstream = measure._attention_inputs(case, torch.Generator())
    leaves = [x.double().requires_grad_() for x in given.tensors]
    output = accuracy.attention(*leaves, kept(case))[0]
    expected = [output, *torch.autograd.grad(output, leaves, upstream.double())]
    torch.testing.assert_close(attention.exact(given, upstream), expected, rtol=0, atol=1e-12)
    torch.testing.assert_close(attention.exact(given, None), expected[:1], rtol=0, atol=1e-12)


@pytest.mark.parametrize("operation", DECODE)
def test_the_slabs_of_decoding_give_the_plain_formula(monkeypatch, operation):
    monkeypatch.setitem(attention.SLAB_SCORES, "cpu", 1000)
    given = attention.inputs(Case(operation, (3, 8, 40, 8), "bfloat16"), torch.Generator())
    expected = [accuracy.attention(*dense[:3], torch.tensor(True))[0][:, :, 0] for dense in given.dense]
    torch.testing.assert_close(attention.exact(given, None), [torch.cat(expected)], rtol=0, atol=1e-12)


@pytest.mark.parametrize(
    ("operation", "slabs", "share"),
    [("attention", 128, 1), ("causal_attention", 96, 0.54), ("windowed_attention", 20, 0.13)],
)
def test_the_longest_cases_take_few_slabs_and_skip_hidden_keys(monkeypatch, operation, slabs, share):
    monkeypatch.setitem(attention.SLAB_SCORES, "meta", attention.SLAB_SCORES["cuda"])
    x, mask = torch.empty(1, 32, 16384, 64, device="meta"), torch.empty(1, 1, 16384, 16384, device="meta").bool()
    masks = {"attention": (), "causal_attention": (None, True), "windowed_attention": (mask, False, cases.WINDOW)}
    sizes, exact_slab = [], attention._exact_slab

    def counted(hidden, query, key, value):
        sizes.append(math.prod(query.shape[:3]) * key.shape[2])
        return exact_slab(hidden, query, key, value)

    monkeypatch.setattr(attention, "_exact_slab", counted)
    attention.exact_call(attention.Dense(x, x, x, *masks[operation]), None)
    assert len(sizes) <= slabs
    assert max(sizes) <= attention.SLAB_SCORES["cuda"]
    assert sum(sizes) <= share * 32 * 16384**2


@pytest.mark.parametrize("tokens", [500, 1024, 3000])
def test_the_flops_of_a_window_are_those_of_its_mask(tokens):
    case = Case("windowed_attention", (2, 3, tokens, 8), "bfloat16")
    (dense,) = attention.inputs(case, torch.Generator()).dense
    assert dense.mask.sum(-1).max() == min(tokens, 1024)
    assert case.flops == pytest.approx(2 * 2 * 3 * int(dense.mask.sum()) * 8 * 2, rel=2.1e-3)


def test_the_hopper_suite_has_each_line_with_and_without_the_backward_pass():
    named = suites.by_name(cases.GPU_VALUES)
    lines = [
        {(case.operation, case.shape, case.dtype) for case in named["hopper"] if case.backward == backward}
        for backward in (False, True)
    ]
    assert lines[0] == lines[1]
    assert len(lines[0]) == 19
    for _, (batch, heads, tokens, dim), _ in lines[0]:
        assert batch * tokens == 16384
        assert 2048 - dim < heads * dim <= 2048
    assert ("windowed_attention", (2, 16, 8192, 128), "bfloat16") in lines[0]
    assert not any(case.operation == "windowed_attention" for case in named["all"])


@pytest.fixture
def fa4_calls(monkeypatch):
    """Installs a stand-in with the layout, the window and the results of FlashAttention-4, and lists its calls."""
    calls = []

    def flash_attn_func(q, k, v, *, causal=False, window_size=(None, None), deterministic=False):
        calls.append(SimpleNamespace(tensors=(q, k, v), deterministic=deterministic))
        left, right = (math.inf if side is None else side for side in window_size)
        ahead = torch.arange(k.shape[1]) - torch.arange(q.shape[1])[:, None]
        keep = (ahead >= -left) & (ahead <= (0 if causal else right))
        output = accuracy.attention(*(x.transpose(1, 2) for x in (q, k, v)), keep)[0]
        return output.transpose(1, 2).to(q.dtype).contiguous(), None

    monkeypatch.setitem(sys.modules, "flash_attn.cute", SimpleNamespace(flash_attn_func=flash_attn_func))
    return calls


@pytest.mark.usefixtures("short_window")
@pytest.mark.parametrize(("name", "backward"), [("fa4", False), ("fa4", True), ("fa4_deterministic", True)])
@pytest.mark.parametrize("operation", [name for name in PREFILL if name != "padded_attention"])
def test_fa4_computes_the_case_on_views_of_its_inputs(fa4_calls, operation, name, backward):
    case = Case(operation, (2, 8, 24, 16), "float16", backward=backward)
    given, upstream = measure._attention_inputs(case, torch.Generator())
    found = PEER[name].build(case)(given, upstream)
    assert attention.error(found, attention.exact(given, upstream)) < 5e-4
    (call,) = fa4_calls
    assert [x.data_ptr() for x in call.tensors] == [x.data_ptr() for x in given.tensors]
    assert call.deterministic == (name == "fa4_deterministic")


@pytest.mark.parametrize(
    ("name", "operation", "dim", "dtype"),
    [
        ("fa4", "padded_attention", 64, "bfloat16"),
        ("fa4", "paged_attention", 64, "bfloat16"),
        ("fa4", "softmax", 64, "bfloat16"),
        ("fa4", "attention", 64, "float32"),
        ("fa4", "attention", 20, "bfloat16"),
        ("fa4", "attention", 264, "bfloat16"),
        ("fa4_deterministic", "attention", 64, "bfloat16"),
        ("flash", "windowed_attention", 64, "bfloat16"),
    ],
)
def test_a_peer_is_left_out_of_what_it_cannot_run(fa4_calls, name, operation, dim, dtype):
    with pytest.raises(NotOffered):
        PEER[name].build(Case(operation, (1, 4, 8, dim), dtype))


@pytest.mark.parametrize(
    ("files", "is_installed"),
    [
        ({}, False),
        ({"__init__.py": ""}, False),
        ({"__init__.py": "raise OSError('a library is missing')"}, False),
        ({"cute/__init__.py": ""}, True),
    ],
    ids=["missing", "version 2", "broken version 2", "version 4"],
)
def test_only_version_4_of_flash_attn_counts_as_installed(tmp_path, monkeypatch, files, is_installed):
    for name, text in files.items():
        path = tmp_path / "flash_attn" / name
        path.parent.mkdir(parents=True)
        path.write_text(text)
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    with mock.patch.dict(sys.modules):
        for name in ("flash_attn", "flash_attn.cute"):
            sys.modules.pop(name, None)
        assert PEER["fa4"].runs_on(GPU) == is_installed
        assert not PEER["fa4"].runs_on(CPU)
