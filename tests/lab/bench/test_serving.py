"""The benchmark's packed and paged batches: their shapes, their float64 results, and how each contender is called."""

import sys
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch

import softfuse
from softfuse.lab import accuracy, timing
from softfuse.lab.bench import attention, cases, contenders, measure, serving, suites
from softfuse.lab.bench.cases import DRAFT, FP8_DECODE, FP8_PREFILL, MIXED, PACKED, PREFILL_64, Case
from softfuse.lab.bench.contenders import PEERS, Contender
from softfuse.lab.bench.runs import Measurement, Result

FA4_PREFILL = {"fa4", "fa4_per_head", "fa4_tma", "fa4_tma_per_head"}
OFFERED = {
    Case(PACKED, (3, 8, 60, 16), "bfloat16"): {"flash", "fa4", "fa4_per_head"},
    Case(PACKED, (3, 8, 60, 16), "bfloat16", backward=True): {"flash", "fa4", "fa4_per_head", "fa4_deterministic"},
    Case("paged_prefill", (2, 8, 9, 37, 16), "bfloat16"): {"dense", *FA4_PREFILL},
    Case(PREFILL_64, (1, 8, 9, 140, 16), "float16"): {"dense", *FA4_PREFILL},
    Case(FP8_PREFILL, (1, 8, 9, 37, 16), "bfloat16"): {"dense", "unquantized"},
    Case(MIXED, (3, 8, 9, 21, 16), "bfloat16"): {"apart", "fa4", "fa4_tma"},
    Case(DRAFT, (3, 8, 4, 37, 16), "bfloat16"): {"copy", "dense", "fa4", "fa4_tma"},
    Case(FP8_DECODE, (3, 8, 37, 16), "float16"): {"copy", "unquantized"},
}
"""A small case of each kind, with the columns that it has beside softfuse's and Triton's."""
SMALL = {case.operation: case for case in OFFERED}
each_case = pytest.mark.parametrize("case", OFFERED, ids=lambda case: case.title)


@pytest.fixture(autouse=True)
def _untimed(monkeypatch):
    monkeypatch.setattr(timing, "wall_times", lambda calls: dict.fromkeys(calls, 1.0))


def measured(case, *peers):
    return measure.measure(case, torch.device("cpu"), peers, lambda contender: None)


def causal(query, keys, values, cu_seq_q):
    """The plain formula, aligned bottom right, on packed queries and on each sequence's keys and values."""
    outputs = []
    for (start, end), key, value in zip(pairwise(cu_seq_q.tolist()), keys, values, strict=True):
        keep = torch.ones(end - start, len(key), dtype=torch.bool).tril(len(key) - (end - start))
        outputs.append(accuracy.attention(*(x.transpose(0, 1) for x in (query[start:end], key, value)), keep)[0])
    return torch.cat(outputs, 1).transpose(0, 1)


def packed(q, k, v, cu_seq_q, cu_seq_k, max_q, max_k, is_causal):
    assert (max_q, max_k) == (cu_seq_q.diff().max(), cu_seq_k.diff().max())
    assert is_causal
    assert cu_seq_q.dtype == cu_seq_k.dtype == torch.int32
    return causal(q, *(x.split(cu_seq_k.diff().tolist()) for x in (k, v)), cu_seq_q).to(q.dtype)


def varlen_of_torch_2_11(q, k, v, cu_seq_q, cu_seq_k, max_q, max_k, *, window_size=(-1, -1)):
    return packed(q, k, v, cu_seq_q, cu_seq_k, max_q, max_k, window_size == (-1, 0))


def varlen_of_torch_2_13(q, k, v, cu_seq_q, cu_seq_k, max_q, max_k, *, window_size=(-1, -1), enable_gqa=False):
    assert enable_gqa
    return packed(q, k, v, cu_seq_q, cu_seq_k, max_q, max_k, window_size == (-1, 0))


@pytest.fixture
def fa4_calls(monkeypatch):
    """Installs stand-ins for the two libraries, and lists the page size and the options of FlashAttention-4's calls."""
    calls = []

    def flash_attn_varlen_func(
        q, k, v, qv=None, cu_seqlens_q=None, cu_seqlens_k=None, max_seqlen_q=None, max_seqlen_k=None, *,
        seqused_k=None, page_table=None, causal=False, pack_gqa=None, deterministic=False,
    ):  # fmt: skip
        assert qv is None
        assert q.dtype == k.dtype == v.dtype
        calls.append((None if page_table is None else k.shape[1], pack_gqa, deterministic))
        if page_table is not None:
            assert cu_seqlens_k is None
            assert page_table.dtype == seqused_k.dtype == torch.int32
            rows = list(zip(page_table, seqused_k, strict=True))
            k, v = (torch.cat([x[pages].flatten(0, 1)[:length] for pages, length in rows]) for x in (k, v))
            cu_seqlens_k = torch.nn.functional.pad(seqused_k.cumsum(0).int(), (1, 0))
        return packed(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, causal), None

    monkeypatch.setitem(sys.modules, "flash_attn.cute", SimpleNamespace(flash_attn_varlen_func=flash_attn_varlen_func))
    monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", varlen_of_torch_2_11)
    return calls


def peer(name):
    return next(each for each in PEERS if each.name == name)


@each_case
def test_the_float64_results_are_the_plain_formula(monkeypatch, case):
    monkeypatch.setattr(attention, "SLAB_QUERIES", 4)
    given, upstream = measure._attention_inputs(case, torch.Generator())
    query, key, value = leaves = [x.double().requires_grad_() for x in (given.query, given.key, given.value)]
    output = causal(query, key.split(case.lengths), value.split(case.lengths), given.cu_seq_q)
    expected = [output, *(torch.autograd.grad(output, leaves, upstream.double()) if case.backward else ())]
    torch.testing.assert_close(serving.exact(given, upstream), expected, rtol=0, atol=1e-12)


@pytest.mark.usefixtures("fa4_calls")
@each_case
def test_each_contender_is_right_in_the_cases_that_it_offers(case):
    result = measured(case, *(each for each in PEERS if each.name != "triton"))
    assert {name: each.note for name, each in result.measurements.items()} == dict.fromkeys(
        {"softfuse", *OFFERED[case]}
    )
    assert all(0 < each.error < 0.005 for name, each in result.measurements.items() if name != "copy")


@pytest.mark.parametrize(
    ("name", "operation", "call"),
    [
        ("fa4", PACKED, (None, None, False)),
        ("fa4_deterministic", PACKED, (None, None, True)),
        ("fa4", "paged_prefill", (16, None, False)),
        ("fa4_per_head", PREFILL_64, (64, False, False)),
        ("fa4_tma", MIXED, (128, None, False)),
        ("fa4_tma_per_head", PREFILL_64, (128, False, False)),
    ],
)
def test_fa4_gets_the_pages_and_options_that_its_column_names(fa4_calls, name, operation, call):
    measure.run_once(SMALL[operation], torch.device("cpu"), peer(name))
    assert fa4_calls == [call]


def test_a_newer_torch_is_asked_for_grouped_queries(monkeypatch):
    monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", varlen_of_torch_2_13)
    assert measured(SMALL[PACKED], peer("flash")).measurements["flash"].note is None


def test_the_triton_column_forces_that_backend(monkeypatch):
    forced = []

    def watched(*tensors, real=softfuse.paged_attention, **options):
        forced.append(softfuse.dispatch.settings.current.settings.backend)
        with softfuse.use_backend("reference"):
            return real(*tensors, **options)

    monkeypatch.setattr(softfuse, "paged_attention", watched)
    for contender in (peer("triton"), contenders.SOFTFUSE):
        measure.run_once(SMALL[DRAFT], torch.device("cpu"), contender)
    assert forced == ["triton", None]


@pytest.mark.parametrize(
    ("operation", "result", "at"), [(MIXED, 0, (-1, 3, slice(2))), (PACKED, 0, (17, 3)), (PACKED, 2, (17, 1))]
)
def test_one_wrong_head_of_one_token_is_not_timed(operation, result, at):
    def off(given, upstream):
        results = attention.by_softfuse(given, upstream)
        results[result][at] = 0
        return results

    assert measured(SMALL[operation], Contender("peer", lambda _: off)).measurements["peer"].note.startswith("wrong")


def test_a_failure_of_softfuse_is_reported_beside_the_peers(monkeypatch):
    def broken(*arguments, **options):
        raise RuntimeError("no kernel")

    monkeypatch.setattr(softfuse, "paged_attention", broken)
    monkeypatch.setattr(softfuse, "explain", broken)
    result = measured(SMALL[DRAFT], peer("dense"))
    assert result.measurements["softfuse"].note == "failed: RuntimeError no kernel"
    assert result.softfuse_failed
    assert result.time("dense")


@pytest.mark.parametrize(
    ("name", "note", "failed"),
    [("triton", "wrong: NaN", True), ("triton", "failed: x", False), ("fa4", "wrong", False)],
)
def test_an_alternative_fails_the_run_only_with_a_wrong_result(name, note, failed):
    measurements = {"softfuse": Measurement(1.0), name: Measurement(note=note)}
    assert Result(SMALL[DRAFT], "cuda", None, measurements).softfuse_failed == failed


def test_an_fp8_cache_holds_exactly_the_values_of_the_other_in_half_the_bytes():
    case = Case(FP8_DECODE, (3, 16, 32, 16), "float16")
    given = serving.inputs(case, torch.Generator())
    for stored, wide, name in zip(given.stored, given.paged, ("k_scale", "v_scale"), strict=False):
        assert stored.dtype == torch.float8_e4m3fn
        assert torch.equal(stored.float() * given.options[name][:, None], wide.float())
    assert not torch.equal(given.options["k_scale"], given.options["v_scale"])
    assert case.least_bytes == given.cache.nbytes == given.paged.key_cache.nbytes
    times = {"copy": Measurement(20.0), "softfuse": Measurement(12.5), "unquantized": Measurement(25.0)}
    result = Result(case, "cuda", None, times)
    assert (result.share_of_copy, result.lead) == (pytest.approx(0.8), None)


@each_case
def test_the_bytes_and_the_flops_are_those_of_the_batch(case):
    given = serving.inputs(case, torch.Generator())
    values = given.query.numel() if case.operation == PACKED else 2 * given.key.numel()
    assert case.tensor_bytes == values * given.tensors[1].itemsize
    sizes = zip(case.query_lengths, case.lengths, strict=True)
    scores = sum(int(torch.ones(queries, keys).tril(keys - queries).sum()) for queries, keys in sizes)
    assert case.flops == 2 * 8 * scores * 16 * (7 if case.backward else 2)


def test_the_suite_has_the_batches_that_the_docs_describe():
    batches = {}
    for case in suites.by_name(cases.GPU_VALUES)["serving"]:
        assert (case.shape[1], case.key_heads, case.shape[-1], case.dtype) == (32, 8, 128, "bfloat16")
        batches.setdefault(case.operation, []).append((case.query_lengths, case.lengths))
    summaries = [(len(keys), sum(keys), min(keys), max(keys)) for _, keys in batches.pop(PACKED)]
    assert summaries == [(12, 16384, 64, 4000), (128, 16384, 7, 370)] * 2
    assert batches == {
        **{operation: [([2048], [10240])] for operation in cases.PAGED_PREFILL},
        MIXED: [([2048, *[1] * 63], [10240, *[4096] * 63])],
        DRAFT: [([4] * 16, [4096] * 16)],
        FP8_DECODE: [([1] * 64, [4096] * 64)],
    }


@pytest.mark.parametrize(
    ("operation", "shape", "complaint"),
    [
        (DRAFT, (2, 8, 16, 16), "BATCHxHEADSxQUERIESxKEYSxDIM"),
        (FP8_DECODE, (2, 8, 4, 16, 16), "BATCHxHEADSxTOKENSxDIM"),
        (PREFILL_64, (1, 8, 17, 16, 16), "no more queries than keys"),
        (PACKED, (9, 8, 8, 16), "no more sequences than tokens"),
        (PACKED, (2, 6, 8, 16), "a multiple of 4 heads"),
        (MIXED, (1, 8, 4, 16, 16), "two or more sequences"),
    ],
)
def test_shapes_that_describe_no_batch_are_refused(operation, shape, complaint):
    with pytest.raises(ValueError, match=complaint):
        Case(operation, shape, "bfloat16")
