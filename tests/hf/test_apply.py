"""`apply` and `remove`: their arguments, the report, wrappers, copies and compilation."""

import copy
import gc
import inspect
import pickle
import subprocess
import sys
import weakref

import pytest
import torch
import transformers
from hf.inputs import tokens
from hf.models import Family, tiny
from hf.observing import attention_calls, fused_heads, relative_error, step

import softfuse
from softfuse.core import private
from softfuse.hf import apply, remove

pytestmark = pytest.mark.filterwarnings("error:softfuse.hf.apply")
IDS = tokens(2, 9)


def attributes(model):
    return {name: set(vars(module)) for name, module in model.named_modules()}, model.config._attn_implementation


def is_fused(model):
    return model(IDS, labels=IDS).logits is None


def test_remove_leaves_no_trace_after_any_number_of_calls():
    before = attributes(model := tiny(implementation="sdpa"))
    remove(model)
    apply(model, attention=True, z_loss=0.1)
    report = apply(model, attention=True)
    assert (report.attention, report.loss, report.sampler) == (True, True, True)
    assert model.loss_function.options == {}
    remove(model)
    assert attributes(model) == before
    assert not is_fused(model)
    assert (report.attention, report.loss, report.sampler) == (False, False, False)


def test_only_that_model_changes():
    other = copy.deepcopy(model := tiny())
    before, methods = attributes(other), dict(vars(type(model)))
    apply(model, attention=True)
    with attention_calls() as calls:
        assert (is_fused(other), calls) == (False, [])
        assert (is_fused(model), len(calls)) == (True, model.config.num_hidden_layers)
    assert attributes(other) == before
    assert all(vars(type(model))[name] is value for name, value in methods.items())


def test_apply_neither_runs_the_model_nor_draws_random_numbers():
    model = tiny()
    model.model.register_forward_hook(lambda *_: pytest.fail("the model ran"))
    before = torch.get_rng_state()
    assert apply(model).loss
    assert torch.equal(torch.get_rng_state(), before)


def test_deleting_the_model_frees_it_at_once():
    model = transformers.LlamaForCausalLM(tiny().config)
    report, weight = apply(model, attention=True), weakref.ref(model.lm_head.weight)
    gc.disable()
    try:
        assert is_fused(model)
        del model
        assert weight() is None
    finally:
        gc.enable()
    assert "every call" in str(report)


def test_a_model_without_weights_yet():
    config = tiny().config
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config)
    assert apply(model).loss


def test_the_report_gives_the_reason_for_each_part_that_is_off():
    report = apply(model := tiny(), attention=False, loss=False, sampler=False)
    assert str(report).splitlines()[1:] == [f"  {x:<9}  off: {x}=False" for x in ("attention", "loss", "sampler")]
    assert not is_fused(model)
    report = apply(tiny("vit", task="base"))
    assert (report.reasons["loss"], report.reasons["sampler"]) == (
        "the model has no LM head",
        "the model does not generate",
    )
    assert "no attention layers" in apply(tiny("bloom"), attention=True).reasons["attention"]


@pytest.mark.parametrize(
    ("arguments", "error", "complaint"),
    [
        ({"attention": "softfuse"}, ValueError, "attention must be"),
        ({"attention": 1}, ValueError, "attention must be"),
        ({"loss": "auto"}, TypeError, "loss must be a bool"),
        ({"sampler": None}, TypeError, "sampler must be a bool"),
        ({"smoothing": 0.1}, TypeError, "unexpected argument 'smoothing'"),
        ({"label_smoothing": 1.5}, ValueError, "label_smoothing must be between"),
        ({"z_loss": -1}, ValueError, "z_loss"),
        ({"max_memory": "4GB"}, TypeError, "max_memory"),
        ({"loss": False, "z_loss": 0.1}, ValueError, "z_loss needs loss=True"),
    ],
)
def test_a_bad_argument_changes_nothing(arguments, error, complaint):
    report = apply(model := tiny(), attention=True)
    with pytest.raises(error, match=f"apply: .*{complaint}"):
        apply(model, **arguments)
    assert report.attention
    assert is_fused(model)


def test_a_module_must_hold_exactly_one_model():
    with pytest.raises(TypeError, match="not <class 'str'>"):
        apply("gpt2")
    with pytest.raises(TypeError, match="holds no transformers model"):
        remove(torch.nn.Linear(2, 2))
    pair = torch.nn.ModuleDict({"student": tiny(), "teacher": tiny()})
    with pytest.raises(ValueError, match=r"several transformers models \(student, teacher\)"):
        apply(pair)
    del pair["teacher"]
    assert apply(torch.compile(pair)).loss
    assert is_fused(pair["student"])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["copy", "pickle"])
def test_a_copy_is_applied_and_independent(duplicate):
    apply(model := tiny(), attention=True)
    twin = duplicate(model)
    twin.lm_head.weight.data.zero_()
    assert twin(IDS, labels=IDS).loss.item() == pytest.approx(torch.tensor(model.config.vocab_size).log().item())
    assert is_fused(twin)
    remove(twin)
    assert (is_fused(twin), twin.config._attn_implementation) == (False, "eager")
    assert (is_fused(model), model.config._attn_implementation) == (True, "softfuse")


def test_a_pickle_opens_in_a_new_process(tmp_path):
    apply(model := tiny(), attention=True)
    torch.save(model, tmp_path / "model")
    code = "import sys, torch; model = torch.load(sys.argv[1], weights_only=False)"
    code += "; ids = torch.ones(1, 4).long(); print(model(ids, labels=ids))"
    printed = subprocess.run([sys.executable, "-c", code, tmp_path / "model"], capture_output=True, text=True)
    assert "logits=None" in printed.stdout, printed.stderr


def test_the_saved_files_are_the_stock_ones(tmp_path):
    (model := tiny(tie_word_embeddings=True)).save_pretrained(tmp_path / "stock")
    apply(model, attention=True, z_loss=0.1)
    model.save_pretrained(tmp_path / "ours")
    stock, ours = ({x.name: x.read_bytes() for x in (tmp_path / name).iterdir()} for name in ("stock", "ours"))
    assert "model.safetensors" in stock
    assert stock == ours


def test_the_signature_of_forward_stays():
    before = inspect.signature((model := tiny()).forward)
    apply(model)
    assert inspect.signature(model.forward) == before


def test_a_replica_for_data_parallel_runs_its_own_modules():
    apply(model := tiny())
    replica = getattr(model, private.REPLICATE)()
    replica.lm_head = getattr(model.lm_head, private.REPLICATE)()
    vars(replica.lm_head).update(weight=torch.zeros_like(model.lm_head.weight), bias=None)
    assert not replica(IDS).logits.any()
    assert is_fused(replica)
    assert model(IDS).logits.any()


@pytest.mark.parametrize("is_before", [True, False], ids=["prepared first", "apply first"])
def test_accelerates_mixed_precision(accelerate, is_before):
    model, accelerator = tiny(), accelerate.Accelerator(mixed_precision="bf16", cpu=True)
    before = list(inspect.signature(model.forward).parameters)
    report = None if is_before else apply(model)
    model = accelerator.prepare(model)
    assert (report or apply(model)).loss
    assert list(inspect.signature(model.forward).parameters) == before
    with fused_heads() as fused:
        assert is_fused(model)
    assert fused[0].args[0].dtype == torch.bfloat16
    for _ in range(2):
        remove(model)
        assert not is_fused(model)
        apply(model)
        assert is_fused(model)
    remove(model)
    assert accelerator.unwrap_model(model, keep_fp32_wrapper=False)(IDS).logits.shape[:2] == IDS.shape


def test_an_offloaded_model_falls_back(accelerate):
    stock = copy.deepcopy(model := tiny(tie_word_embeddings=False))
    accelerate.cpu_offload(model, torch.device("cpu"))
    assert "offloaded" in apply(model).reasons["loss"]
    with torch.no_grad():
        torch.testing.assert_close(model(IDS, labels=IDS).loss, stock(IDS, labels=IDS).loss)


@pytest.mark.usefixtures("_fresh_compiler")
@pytest.mark.parametrize("how", ["the module", "its forward", "in place"])
def test_a_compiled_step_is_one_fused_graph(how):
    stock, graphs = copy.deepcopy(model := tiny("gemma2", final_logit_softcapping=0.5)), []
    report = apply(model)
    options = {"fullgraph": True, "dynamic": True, "backend": lambda graph, inputs: graphs.append(graph) or graph}
    compiled = torch.compile(model, **options) if how == "the module" else model
    if how == "its forward":
        model.forward = torch.compile(model.forward, **options)
    elif how == "in place":
        model.compile(**options)
    for ids in (tokens(2, 9), tokens(2, 7)):
        output, found = step(compiled, ids, use_cache=False)
        assert output.logits is None
        assert relative_error(found, step(stock, ids)[1]) < 2e-5
    (graph,) = graphs
    assert "softfuse.linear_cross_entropy" in graph.code
    assert report.loss


@pytest.mark.usefixtures("_fresh_compiler")
def test_a_graph_break_between_the_head_and_the_loss():
    family = Family("cohere", "causal", logit_scale=0.5)
    stock = copy.deepcopy(model := family.get("eager").train())
    apply(model)
    model.loss_function = torch.compiler.disable(model.loss_function)
    output, found = step(torch.compile(model, backend="aot_eager"), IDS)
    assert output.logits is None
    assert relative_error(found, step(stock, IDS)[1]) < 2e-5


def test_an_export_has_the_logits():
    stock = copy.deepcopy(model := tiny().eval())
    apply(model)
    exported = torch.export.export(model, (IDS,), {"use_cache": False})
    torch.testing.assert_close(exported.module()(IDS, use_cache=False).logits, stock(IDS).logits)


def test_importing_softfuse_does_not_import_transformers():
    code = "import sys, softfuse; softfuse.hf.apply; assert 'transformers' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
    assert softfuse.hf.Report is type(apply(tiny()))
