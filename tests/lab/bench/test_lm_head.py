import os
import sys
from types import SimpleNamespace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import softfuse
from softfuse.lab.bench import cases, head_peers, lm_head, measure, suites
from softfuse.lab.bench.cases import BOUNDED, FROZEN, HEAD, HEAD_LOSSES, IGNORING, WITH_ENTROPY, Case
from softfuse.lab.bench.contenders import PEERS, Contender

PEER = {peer.name: peer for peer in PEERS}
SHAPE = (24, 16, 90)
KINDS = [*((operation, True) for operation in HEAD), (WITH_ENTROPY, False)]


def case_of(operation="linear_cross_entropy", backward=True, dtype="float32", shape=SHAPE):
    return Case(operation, shape, dtype, backward=backward)


def inputs(case):
    return lm_head.inputs(case, torch.Generator().manual_seed(0))


def measured(case, *peers, device="cpu"):
    return measure.measure(case, torch.device(device), peers, lambda contender: None)


@pytest.fixture(autouse=True)
def _small_slabs(monkeypatch):
    monkeypatch.setitem(lm_head.SLAB_VALUES, "cpu", 1000)


def test_the_suite_has_each_case_on_each_head_and_stays_out_of_all():
    named = suites.by_name(cases.GPU_VALUES)
    for head in ((896, 151936), (2048, 128256), (4096, 128256)):
        wanted = {case_of(*kind, "bfloat16", (8192, *head)) for kind in KINDS if kind[0] != FROZEN}
        assert {*wanted, case_of(dtype="bfloat16", shape=(65536, *head))} <= {*named["head"]}
    assert not any(case.operation in HEAD for case in named["all"])


def test_the_inputs_are_those_of_a_trained_model():
    given = inputs(case_of(IGNORING, shape=(200, 256, 500)))
    logits = given.input @ given.weight.T
    assert (logits.mean(), logits.std()) == pytest.approx((-10, 3), abs=0.1)
    assert logits.gather(1, given.every_target[:, None]).mean() > -5
    assert (given.target == -100).sum() == 150


@pytest.mark.parametrize(("operation", "backward"), KINDS)
def test_the_float64_results_are_autograds(operation, backward):
    case = case_of(operation, backward)
    given = inputs(case)
    truth = lm_head.exact(case, given)

    def formula(x, weight, target):
        logits = x @ weight.T
        if operation in HEAD_LOSSES:
            return torch.nn.functional.cross_entropy(logits, target)
        each = torch.distributions.Categorical(logits=logits)
        return (each.log_prob(target), each.entropy())[: 1 + (operation == WITH_ENTROPY)]

    wide = given._replace(input=given.input.double(), weight=given.weight.double())
    torch.testing.assert_close(tuple(truth.values()), lm_head.step(case, formula, wide), rtol=1e-9, atol=1e-12)
    assert ("weight_grad" in truth) == (backward and operation != FROZEN)


@pytest.mark.parametrize(("operation", "backward"), KINDS)
def test_each_kind_is_checked_and_timed(operation, backward):
    result = measured(case_of(operation, backward), PEER["torch"], PEER["chunked"])
    contenders = {"softfuse", "chunked"} | (set() if operation == BOUNDED else {"torch"})
    assert result.measurements.keys() == contenders | {"products"} | (
        {"none_ignored"} if operation == IGNORING else set()
    )
    assert all(each.microseconds for each in result.measurements.values())
    assert all(0 < max(result.measurements[name].errors.values()) < 1e-4 for name in contenders)


def test_the_bound_reaches_softfuse_and_a_failure_does_not_end_the_run(monkeypatch):
    monkeypatch.setattr(lm_head, "MAX_MEMORY", 100)
    result = measured(case_of(BOUNDED))
    assert "max_memory of 100 bytes is too small" in result.measurements["softfuse"].note
    assert result.time("products")


@pytest.mark.parametrize(("kind", "count"), [((HEAD[0], True), 3), ((FROZEN, True), 2), ((WITH_ENTROPY, False), 1)])
def test_the_floor_is_whole_products_in_chunks(monkeypatch, kind, count):
    monkeypatch.setattr(lm_head, "FLOOR_ROWS", 10)
    call = lm_head.products(case_of(*kind), inputs(case_of(*kind)))
    with FlopCounterMode(display=False) as counter:
        call()
    assert counter.get_total_flops() == count * 2 * 24 * 16 * 90


@pytest.mark.parametrize("wrong", ["logprobs", "entropy", "input_grad", "weight_grad"])
def test_a_peer_with_one_wrong_result_is_not_timed(wrong):
    def off(x, weight, target):
        def skewed(name, tensor):
            return tensor + 0.01 * (name == wrong) * (tensor - tensor.detach() if "grad" in name else 1)

        logprobs, entropy = PEER["torch"].build(case)(skewed("input_grad", x), skewed("weight_grad", weight), target)
        return skewed("logprobs", logprobs), skewed("entropy", entropy)

    case = case_of(WITH_ENTROPY)
    found = measured(case, Contender("peer", lambda _: off)).measurements["peer"]
    assert (found.microseconds, found.note) == (None, f"wrong: error 0.01 in {wrong}")
    assert found.errors[wrong] == pytest.approx(0.01, rel=0.01)


def test_peers_that_hold_too_many_logits_are_skipped(monkeypatch):
    monkeypatch.setattr(measure, "MAX_HELD_LOGITS", 1000)
    found = measured(case_of(), PEER["torch"], PEER["compile"], PEER["chunked"]).measurements
    assert found["torch"].note == found["compile"].note == "skipped: it would hold all the logits"
    assert found["chunked"].microseconds


def test_a_fallback_is_not_timed_as_the_fused_kernels(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    chosen = [case_of(dtype="bfloat16"), case_of(), case_of(dtype="float16", shape=(8, 12, 90))]
    assert [lm_head.should_be_fused(case, torch.device("cuda")) for case in chosen] == [True, False, False]
    monkeypatch.setattr(lm_head, "should_be_fused", lambda case, device: True)
    assert measured(case_of()).measurements["softfuse"].note == "failed: RuntimeError chunked, not fused"


def test_the_fused_kernels_are_not_timed_as_the_chunked_path(monkeypatch):
    fused = softfuse.Explanation("", "cuda", None, 0, 0, False, head=SimpleNamespace(kind="fused"))
    monkeypatch.setattr(lm_head, "explain", lambda case, given: fused)
    assert measured(case_of(), PEER["chunked"]).measurements["chunked"].note.endswith("fused, not chunked")


@pytest.mark.thorough
def test_hopper_takes_both_paths(hopper_device):
    result = measured(case_of(dtype="bfloat16", shape=(64, 64, 500)), PEER["chunked"], device=hopper_device)
    assert result.schedule.startswith("fused: 3 products")
    assert {name: each.note for name, each in result.measurements.items() if not each.microseconds} == {}


@pytest.fixture
def peer_calls(monkeypatch):
    """Installs stand-ins for QuACK and Liger, and returns the options that each was last called with."""
    calls = {}

    def loss(x, weight, target, reduction="mean"):
        return torch.nn.functional.cross_entropy((x @ weight.T).float(), target, reduction=reduction)

    def quack(*tensors, **options):
        calls["quack"] = options, sys.modules["quack.linear_cross_entropy"]._lce_vscale_epi
        return loss(*tensors)

    def liger(x, weight, target, *options):
        calls["liger"] = options
        return loss(x, weight, target).to(x.dtype), None

    def per_token(x, weight, target, *options):
        calls["liger_token"] = options, os.environ["LIGER_SCALED_CE_SM90_VALIDATE_TARGETS"]
        each = loss(x, weight, target, "none")
        return (each, torch.distributions.Categorical(logits=(x @ weight.T).float()).entropy()) if options[3] else each

    modules = {
        "quack.linear_cross_entropy": {"chunked_linear_cross_entropy": quack},
        "quack.epilogue.frontend": {"gemm_epilogue": lambda ops: lambda function: (ops, function(2, 3))},
        "quack.epilogue.ops": {"ColVecLoad": lambda name: f"column {name}"},
        "liger_kernel.ops.fused_linear_cross_entropy": {
            "LigerFusedLinearCrossEntropyFunction": SimpleNamespace(apply=liger)
        },
        "liger_kernel.ops.fused_linear_scaled_cross_entropy": {
            "LigerFusedLinearScaledCrossEntropyFunction": SimpleNamespace(apply=per_token)
        },
    }
    for name, contents in modules.items():
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(**contents))
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(head_peers, "_patched_quack", head_peers._patched_quack.__wrapped__)
    return calls


@pytest.mark.parametrize(
    ("operation", "dtype", "offered"),
    [
        (IGNORING, "bfloat16", ["quack", "liger", "liger_token"]),
        (BOUNDED, "bfloat16", ["liger", "liger_token"]),
        (HEAD[0], "float16", ["quack", "liger"]),
        ("linear_token_logprobs", "bfloat16", ["liger_token"]),
        (WITH_ENTROPY, "bfloat16", ["liger_token"]),
    ],
)
def test_quack_and_liger_get_their_arguments_where_they_serve(peer_calls, operation, dtype, offered):
    result = measured(case_of(operation, dtype=dtype), PEER["quack"], PEER["liger"], PEER["liger_token"])
    expected = {
        "quack": ({"chunk_size": 4096, "tuned": False, "use_scaled_exp": None}, ({"v": "column v"}, {"D": 6})),
        "liger": (None, None, -100, 0.0, 0.0, "mean", None, False, None, False, False, False, None, None, 1),
        "liger_token": ((1.0, -100, 1, operation == WITH_ENTROPY, None, None), "0"),
    }
    assert peer_calls == {name: expected[name] for name in offered}
    assert all(each.microseconds for each in result.measurements.values())
