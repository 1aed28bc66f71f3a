"""Models on `attn_implementation="softfuse"` under torch.compile and torch.export."""

import pytest
import torch
from hf.inputs import tokens
from hf.models import Family
from hf.observing import is_square, relative_error
from hf.scenarios import packing
from support.attention import inputs
from transformers import CompileConfig

from softfuse.hf.attention import like_eager

pytestmark = pytest.mark.usefixtures("eager_in_float64", "_fresh_compiler")
each_kind = pytest.mark.parametrize("kind", ["llama", "gemma2"])


def pair(kind, device):
    """Two copies of a model: one with softfuse's attention, and one with eager attention in float64."""
    family = Family(kind, "causal")
    return family.get("softfuse").to(device), family.get("eager").to(device, torch.float64)


def batch(length, device, padding=2):
    ids = tokens(2, length).to(device)
    ids[1, :padding] = 0
    return {"input_ids": ids} | ({"attention_mask": ids > 0} if padding else {})


def assert_same_logits(ours, eager, arguments):
    real = arguments["input_ids"] > 0
    assert relative_error([ours(**arguments).logits[real]], [eager(**arguments).logits[real]]) < 1e-4


def recording(graphs):
    return lambda module, inputs: graphs.append(module.graph) or module


def squares_in(graph, length):
    return [node for node in graph.nodes if is_square(node.meta.get("example_value"), length)]


@each_kind
@pytest.mark.parametrize("padding", [0, 2])
@torch.no_grad()
def test_one_whole_graph_serves_every_length(triton_device, triton_launches, kind, padding):
    (model, eager), graphs = pair(kind, triton_device), []
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=recording(graphs))
    for length in (7, 11):
        assert_same_logits(compiled, eager, batch(length, triton_device, padding))
    assert len(graphs) == 1
    assert len(triton_launches) == 2 * 2


@pytest.mark.parametrize("use_cache", [False, True], ids=["by positions", "by boundaries"])
@torch.no_grad()
def test_a_whole_graph_follows_new_sequences(use_cache):
    (model, eager), graphs = pair("gemma2", "cpu"), []
    compiled = torch.compile(model, fullgraph=True, backend=recording(graphs))
    # The last boundaries stop short of the batch, so they are ignored.
    for ends, fit in (((0, 6, 7, 9, 14), True), ((0, 2, 7, 13, 14), True), ((0, 2, 7, 13, 14), False)):
        ids, given = tokens(2, 7), packing(model, (2, 7), ends, boundaries=use_cache)
        expected = eager(ids, position_ids=given["position_ids"], use_cache=use_cache and not fit).logits
        if use_cache and not fit:
            given["cu_seq_lens_q"][-1] = given["cu_seq_lens_k"][-1] = 13
        assert relative_error([compiled(ids, **given, use_cache=use_cache).logits], [expected]) < 1e-4
    assert len(graphs) == 1
    assert sum("varlen_attention" in str(node.target) for node in graphs[0].nodes) == 2
    assert not squares_in(graphs[0], 7)


@torch.no_grad()
def test_a_whole_graph_warns_of_boundaries_that_it_ignores():
    q, k, v = inputs("cpu", 3, 7, dtype=torch.float32)
    layer = torch.compile(like_eager, fullgraph=True, backend="eager")
    with pytest.warns(UserWarning, match="cu_seq_lens_q does not keep packed sequences apart"):
        layer(torch.nn.Module(), q, k, v, cu_seq_lens_q=torch.tensor([0, 1, 3]))


@each_kind
def test_compiled_gradients(triton_device, triton_launches, kind):
    (model, eager), arguments = pair(kind, triton_device), batch(7, triton_device)

    def gradients(run):
        logits = run(**arguments, use_cache=False).logits[arguments["attention_mask"]]
        return torch.autograd.grad(logits.square().sum(), list(run.parameters()))

    def backend(module, inputs):
        assert not squares_in(module.graph, 7)
        return torch._dynamo.lookup_backend("aot_eager")(module, inputs)

    assert relative_error(gradients(torch.compile(model, fullgraph=True, backend=backend)), gradients(eager)) < 1e-4
    assert len(triton_launches) == 2 * 3


@each_kind
@torch.no_grad()
def test_layers_compiled_one_by_one_take_the_mask_as_an_input(triton_device, triton_launches, kind):
    model, eager = pair(kind, triton_device)
    for layer in model.model.layers:
        layer.compile(fullgraph=True, backend="aot_eager")
    for length, padding in ((7, 2), (7, 3), (9, 0)):
        assert_same_logits(model, eager, batch(length, triton_device, padding))
    assert len(triton_launches) == 2 * 3


@each_kind
def test_generate_compiles_its_decode_step(triton_device, triton_launches, kind):
    (model, eager), graphs = pair(kind, triton_device), []
    config = CompileConfig(fullgraph=True, backend=recording(graphs), mode=None)
    config._compile_all_devices = True
    options = batch(6, triton_device) | {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    ours = model.generate(**options, cache_implementation="static", compile_config=config).logits
    assert relative_error(ours, eager.generate(**options).logits) < 1e-4
    assert graphs
    assert len(triton_launches) >= 2 * 4


@each_kind
@pytest.mark.parametrize("strict", [False, True])
@torch.no_grad()
def test_an_exported_model_follows_the_length_and_the_padding(triton_device, triton_launches, kind, strict):
    (model, eager), length = pair(kind, triton_device), {1: torch.export.Dim.DYNAMIC}
    shapes = {"input_ids": length, "attention_mask": length, "use_cache": None}
    example = batch(7, triton_device) | {"use_cache": False}
    program = torch.export.export(model, (), example, dynamic_shapes=shapes, strict=strict)
    assert_same_logits(program.module(), eager, batch(10, triton_device, 4) | {"use_cache": False})
    assert len(triton_launches) == 2
