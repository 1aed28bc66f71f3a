"""`apply(attention="auto")` takes the calls in which the Hopper kernels are faster, and changes no result."""

import copy

import pytest
import torch
from hf.applied import pretending_that_attention_is_faster
from hf.inputs import tokens
from hf.models import tiny
from hf.observing import attention_calls, is_varlen, relative_error, step
from hf.scenarios import packing

import softfuse
from softfuse.hf import apply, auto

LENGTH = 70
each_stock = pytest.mark.parametrize("stock", ["sdpa", "eager"])


@pytest.fixture
def hopper(hopper_device, monkeypatch):
    monkeypatch.setattr(auto, "MIN_TOKENS", 2 * LENGTH)
    return hopper_device


def pair(device, stock="sdpa", kind="llama", dtype=torch.bfloat16, **changes):
    model = tiny(kind, stock, num_hidden_layers=1, **changes).to(device, dtype)
    oracle = copy.deepcopy(model).double()
    return model, oracle, apply(model, loss=False)


def batch(model, kind):
    ids, arguments = tokens(2, LENGTH), {"use_cache": False}
    if kind == "padded":
        arguments["attention_mask"] = torch.arange(LENGTH) < torch.tensor([[LENGTH], [40]])
    elif kind == "packed":
        arguments |= packing(model, (2, LENGTH), (0, 9, LENGTH, LENGTH + 30, 2 * LENGTH))
    return ids.to(model.device), {
        name: x.to(model.device) if torch.is_tensor(x) else x for name, x in arguments.items()
    }


@each_stock
@pytest.mark.parametrize("kind", ["plain", "padded", "packed"])
def test_a_long_batch_runs_on_the_hopper_kernels(hopper, stock, kind):
    model, oracle, report = pair(hopper, stock)
    ids, arguments = batch(model, kind)
    with attention_calls() as calls:
        _, found = step(model, ids, **arguments)
    assert report.attention
    assert [is_varlen(call) for call in calls] == [kind != "plain"]
    assert relative_error(found, step(oracle, ids, **arguments)[1]) < 3e-2


@each_stock
def test_short_batches_and_decoding_are_the_stock_models(hopper, stock):
    model = pair(hopper, stock)[0]
    options = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    with attention_calls() as calls:
        for ids in (tokens(1, LENGTH).to(hopper), tokens(2 * LENGTH, 1).to(hopper)):
            softfuse.hf.remove(twin := copy.deepcopy(model))
            found, expected = (torch.stack(x.eval().generate(ids, **options).logits) for x in (model, twin))
            assert torch.equal(found, expected)
    assert not calls


def test_float32_waits_for_autocast(hopper):
    model, _, report = pair(hopper, dtype=torch.float32)
    ids, arguments = batch(model, "plain")
    with attention_calls() as calls:
        model(ids, **arguments)
        assert (calls, "autocast" in report.reasons["attention"]) == ([], True)
        with torch.autocast(hopper.type, torch.bfloat16):
            model(ids, **arguments)
            assert (len(calls), report.attention) == (1, True)


@each_stock
@pytest.mark.parametrize("kind", ["plain", "padded", "packed"])
@pytest.mark.parametrize(
    ("changes", "more"),
    [
        ({"attention_dropout": 0.3}, {}),
        ({"head_dim": 12}, {}),
        ({}, {"unheard_of": 1}),
        ({}, {"output_attentions": True}),
    ],
    ids=["dropout", "an odd head dim", "an unknown argument", "attention weights"],
)
def test_a_call_that_softfuse_does_not_take_is_the_stock_one(stock, kind, changes, more):
    other = copy.deepcopy(model := tiny("mistral" if kind == "padded" else "llama", stock, **changes))
    ids, arguments = batch(model, kind)
    with pretending_that_attention_is_faster(), attention_calls() as calls:
        apply(model, loss=False)
        assert model.config._attn_implementation == auto.NAMES[stock]
        found, expected = ((torch.manual_seed(0), step(x, ids, **arguments, **more))[1] for x in (model, other))
    assert not calls
    assert relative_error(found[1], expected[1]) < 1e-6
    assert len(found[0].attentions or ()) == len(expected[0].attentions or ())


@each_stock
def test_left_padding_gives_the_stock_loss(stock):
    """The last padding token has no keys, and predicts the first real one. Eager attention and sdpa disagree there."""
    other, ids = copy.deepcopy(model := tiny(implementation=stock)), tokens(2, 9)
    mask = torch.arange(9) >= torch.tensor([[0], [4]])
    arguments = {"attention_mask": mask, "labels": ids.where(mask, -100)}
    with pretending_that_attention_is_faster(), attention_calls() as calls:
        apply(model)
        assert relative_error(step(model, ids, **arguments)[1], step(other, ids, **arguments)[1]) < 1e-5
    assert bool(calls) == (stock == "sdpa")


def test_a_layer_gets_no_mask_where_sdpa_gives_it_none():
    model, masks = tiny(implementation="sdpa"), []
    layer = model.model.layers[0].self_attn
    layer.register_forward_pre_hook(lambda _, args, kwargs: masks.append(kwargs["attention_mask"]), with_kwargs=True)
    with pretending_that_attention_is_faster(), attention_calls() as calls:
        apply(model)
        model(tokens(2, 9))
    assert (masks, [call["is_causal"] for call in calls]) == ([None], [True] * model.config.num_hidden_layers)


def test_an_export_keeps_the_stock_attention_at_any_length(monkeypatch):
    model, shapes = tiny(implementation="sdpa").eval(), ({1: torch.export.Dim.DYNAMIC}, None)
    with pretending_that_attention_is_faster():
        monkeypatch.setattr(auto, "MIN_QUERIES", 8)
        apply(model)
        exported = torch.export.export(model, (tokens(2, 9),), {"use_cache": False}, dynamic_shapes=shapes)
        monkeypatch.undo()
    assert "softfuse" not in exported.graph_module.code
    ids = tokens(2, 5)
    torch.testing.assert_close(exported.module()(ids, use_cache=False).logits, model(ids).logits)


def test_boundaries_mean_no_more_than_they_do_to_the_stock_model():
    other = copy.deepcopy(model := tiny(implementation="sdpa"))
    ids, arguments = batch(model, "packed")
    del arguments["position_ids"]
    with pretending_that_attention_is_faster(), attention_calls() as calls:
        apply(model)
        assert relative_error(step(model, ids, **arguments)[1], step(other, ids, **arguments)[1]) < 1e-5
    assert calls


@pytest.mark.parametrize(
    ("kind", "stock", "reason"),
    [("gpt2", "eager", "code of its own for 'eager'"), ("llama", "flex_attention", "was given 'flex_attention'")],
)
def test_a_model_that_might_differ_is_left_alone(kind, stock, reason):
    model = tiny(kind, stock)
    with pretending_that_attention_is_faster():
        assert reason in apply(model).reasons["attention"]
    assert model.config._attn_implementation == stock


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_cpu_keeps_its_attention():
    assert "only on a Hopper GPU" in apply(model := tiny(implementation="sdpa")).reasons["attention"]
    assert model.config._attn_implementation == "sdpa"


@pytest.mark.gpu
def test_a_model_may_move_to_the_gpu_afterwards(hopper):
    model, _, report = pair("cpu")
    assert "once the model is on a Hopper GPU" in report.reasons["attention"]
    with attention_calls() as calls:
        for device in ("cpu", hopper):
            model.to(device)(tokens(2, LENGTH).to(device))
    assert (len(calls), report.attention) == (1, True)


@pytest.mark.usefixtures("_fresh_compiler")
@pytest.mark.parametrize("kind", ["plain", "packed"])
def test_a_compiled_step_has_softfuses_attention_and_loss(hopper, kind):
    (model, oracle, _), graphs = pair(hopper), []
    apply(model)
    ids, arguments = batch(model, kind)
    compiled = torch.compile(model, fullgraph=True, backend=lambda graph, inputs: graphs.append(graph) or graph)
    assert relative_error(step(compiled, ids, **arguments)[1], step(oracle, ids, **arguments)[1]) < 3e-2
    assert "softfuse.linear_cross_entropy" in graphs[0].code
    assert "softfuse.varlen_attention" in graphs[0].code or "softfuse.attention" in graphs[0].code
