"""Tiny models on `attn_implementation="softfuse"`, against eager attention in float64."""

import importlib

import pytest
import torch
import transformers
from hf import scenarios
from hf.inputs import call, moved, noise, tokens
from hf.models import Family
from hf.observing import attention_calls, is_dense, is_varlen, relative_error

import softfuse
from softfuse.hf.attention import HARMLESS, like_eager

pytestmark = pytest.mark.usefixtures("eager_in_float64")

TRL_PACKING = {"shape": (2, 6), "ends": (0, 3, 6, 8, 12, 12, 12)}
SHARED_KEYS = {"num_kv_shared_layers": 2}


def assert_like_eager(family, run, device="cpu", variant="stock"):
    """Returns the calls that reached `softfuse.attention`, and asserts that there was at least one."""
    eager = family.get("eager")
    eager.set_experts_implementation("eager")  # The grouped matmul does not support float64.
    inputs = scenarios.Inputs(eager.to("cpu", torch.float32))
    with torch.no_grad():
        expected = run(eager.to(device, torch.float64), inputs)
        with attention_calls() as calls:
            found = run(family.get("softfuse", variant).to(device), inputs)
    assert calls
    assert relative_error(found, expected) < 1e-4
    return calls


@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt_oss"])
@pytest.mark.parametrize("padding", [0, 3])
def test_logits_and_gradients_on_the_kernels(triton_device, triton_launches, kind, padding):
    ids = tokens(2, 9).to(triton_device)
    ids[1, :padding] = 0

    @torch.enable_grad()
    def step(model, _):
        logits = model(ids, attention_mask=ids > 0).logits[ids > 0]
        return logits, *torch.autograd.grad(logits.square().sum(), list(model.parameters()))

    calls = assert_like_eager(Family(kind, "causal"), step, triton_device)
    assert len(triton_launches) == 2 * 3
    assert [call["window"] for call in calls] == [None if kind == "llama" else 4, None]
    assert [(is_varlen(call), call.get("attn_mask")) for call in calls] == [(padding > 0, None)] * 2


@pytest.mark.parametrize(
    ("kind", "scenario"), [("llama", "static cache"), ("llama", "padded steps"), ("gemma2", "padded static cache")]
)
def test_generation_on_the_kernels(triton_device, triton_launches, kind, scenario):
    calls = assert_like_eager(Family(kind, "causal"), scenarios.SCENARIOS[scenario], triton_device)
    assert len(triton_launches) >= len(calls)
    assert not any(map(is_dense, calls))


def test_beam_search():
    def search(model, inputs):
        ids = tokens(2, 6).tril(4).flip(1)
        options = {"num_beams": 2, "max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
        return model.generate(ids, attention_mask=ids > 0, **options).logits

    assert_like_eager(Family("mistral", "causal"), search)


@pytest.mark.parametrize("variant", ["subclassed_model", "subclassed_layers"])
def test_subclasses_in_a_users_file(attention_device, variant):
    family = Family("llama", "causal")
    calls = assert_like_eager(family, scenarios.plain, attention_device, variant)
    assert [(call["is_causal"], call["attn_mask"]) for call in calls] == [(True, None)] * 2
    model = family.get("softfuse", variant)
    parts = [model, model.config] if variant == "subclassed_model" else [model.model.layers[0].self_attn]
    assert all(type(part).__module__.startswith("users_file") for part in parts)


@pytest.mark.parametrize("scenario", ["logits to keep", "static cache", "prompt lookup"])
def test_a_model_that_cuts_its_queries(attention_device, scenario):
    family = Family("gemma4_text", "causal", **SHARED_KEYS)
    assert not any(map(is_dense, assert_like_eager(family, scenarios.SCENARIOS[scenario], attention_device)))


def test_cross_attention_that_declares_nothing_is_not_causal(attention_device):
    family = Family("mllama", "causal")
    for implementation in ("eager", "softfuse"):
        gates = [x for name, x in family.get(implementation).named_parameters() if name.endswith("_gate")]
        assert [gate.detach().fill_(1) for gate in gates]

    def run(model, inputs):
        return [call(model, **inputs.plain, cross_attention_states=noise(2, 7, 64), use_cache=False).logits]

    calls = assert_like_eager(family, run, attention_device)
    assert {(call["key"].shape[2], call["is_causal"]) for call in calls} == {(12, True), (7, False)}


def test_the_boundaries_of_the_text_do_not_cut_an_image(attention_device):
    calls = assert_like_eager(Family("qwen2_vl", "image-text"), scenarios.packed_image, attention_device)
    assert {(call["key"].shape[0 if is_varlen(call) else 2], is_varlen(call)) for call in calls} == {
        (16, False),
        (10, True),
    }


def test_a_packed_batch_gets_the_loss_of_its_sequences_alone(attention_device):
    family, ids = Family("llama", "causal"), tokens(2, 6)
    packing = scenarios.packing(family.get("eager"), **TRL_PACKING)
    batch = {"input_ids": ids, "labels": ids.masked_fill(packing["position_ids"] == 0, -100), "use_cache": False}
    with attention_calls() as calls:
        ours = call(family.get("softfuse").to(attention_device), **batch, **packing).loss.cpu()
    sdpa, eager = call(family.get("sdpa"), **batch, **packing).loss, family.get("eager").double()
    alone = sum(eager(x, labels=x, num_items_in_batch=8).loss for x in ids.view(1, 12).split([3, 3, 2, 4], 1))
    assert len(calls) == 2
    assert relative_error([ours, ours], [sdpa, alone]) < 1e-5


@pytest.mark.parametrize(("kind", "boundaries"), [("llama", True), ("gemma2", False)])
@pytest.mark.filterwarnings("error:.*cu_seq_lens_q")
def test_a_packed_sequence_depends_on_no_other(attention_device, kind, boundaries):
    model = Family(kind, "causal").get("softfuse").to(attention_device).train()
    embeddings = noise(2, 6, 64).to(attention_device).requires_grad_()
    packing = moved(model, scenarios.packing(model, **TRL_PACKING, boundaries=boundaries))
    logits = model(inputs_embeds=embeddings, **packing, use_cache=False).logits.flatten(0, 1)
    for start, stop in ((3, 6), (8, 12)):
        (gradient,) = torch.autograd.grad(logits[start:stop].square().sum(), embeddings, retain_graph=True)
        assert gradient.flatten(0, 1).any(1).nonzero().flatten().tolist() == list(range(start, stop))


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(attention_device, reentrant):
    def step(model, inputs):
        enable = getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)
        enable({"use_reentrant": reentrant})
        model.train()
        with torch.enable_grad():
            scenarios.padded(model, inputs, "left")[0].square().sum().backward()
        return [x.grad for x in model.parameters()]

    calls = assert_like_eager(Family("gemma2", "causal"), step, attention_device)
    assert len(calls) == 2 * 2
    assert not any(map(is_dense, calls))


def test_what_padded_queries_give_does_not_reach_real_tokens():
    family, ids, mask = Family("llama", "causal"), tokens(1, 8), torch.arange(8)[None] >= 3
    with attention_calls() as calls:
        padded = family.get("softfuse")(ids, attention_mask=mask, position_ids=mask.cumsum(1) - 1).logits
    assert not softfuse.varlen_attention(**calls[0])[:3].any()
    assert relative_error([padded[:, 3:]], [family.get("eager").double()(ids[:, 3:]).logits]) < 1e-5


@pytest.mark.parametrize("boolean", [False, True])
def test_a_mask_of_four_dims_from_the_caller(boolean):
    """A boolean mask keeps the keys that are True, as in sdpa. Eager attention would add it as ones and zeros."""
    family, keep = Family("llama", "causal"), (torch.rand(2, 1, 12, 12) < 0.5) | torch.eye(12, dtype=torch.bool)

    def run(model, inputs):
        mask = keep if boolean and model is not family.get("eager") else keep.float().log()
        return [call(model, **inputs.plain, attention_mask=mask).logits]

    assert_like_eager(family, run)


def test_a_query_without_keys_gives_zeros_as_in_sdpa():
    family, ids, mask = Family("llama", "causal"), tokens(1, 8), torch.arange(8)[None] >= 3
    ours, sdpa, eager = (family.get(name)(ids, attention_mask=mask).logits for name in ("softfuse", "sdpa", "eager"))
    assert relative_error([ours], [sdpa]) < 1e-5 < 0.1 < relative_error([ours], [eager])


def test_a_model_with_attention_of_its_own_runs_that():
    family, ids = Family("bloom", "causal"), tokens(2, 8).tril(5).flip(1)
    with attention_calls() as calls:
        ours, eager = (family.get(name)(ids, attention_mask=ids > 0).logits for name in ("softfuse", "eager"))
    assert not calls
    assert torch.equal(ours, eager)


@pytest.mark.parametrize("kind", ["falcon", "gptj", "git"])
def test_a_model_with_a_table_of_attention_classes_is_refused(kind):
    softfuse.hf.register()
    config = transformers.AutoConfig.for_model(kind, num_hidden_layers=1)
    module = importlib.import_module(f"transformers.models.{kind}.modeling_{kind}")
    if not any(name.endswith("_ATTENTION_CLASSES") for name in vars(module)):
        pytest.skip(f"in this release of transformers, {kind} has no such table")
    with torch.device("meta"):
        with pytest.raises(NotImplementedError, match=f"the models of {type(config).__name__} have their own"):
            transformers.AutoModel.from_config(config, attn_implementation="softfuse")
        transformers.AutoModel.from_config(config, attn_implementation="eager")


@pytest.mark.skipif("inkling2_text" not in transformers.CONFIG_MAPPING, reason="this transformers has no Inkling 2")
def test_a_sink_for_each_query_is_refused():
    with pytest.raises(NotImplementedError, match='attn_implementation="softfuse" does not know the argument sinks'):
        Family("inkling2_text", "causal").get("softfuse")(tokens(2, 8))


@pytest.mark.parametrize(
    "given",
    [{"novelty": 1}, {"output_attentions": True}, {"softcap": 1.0}, {"position_bias": torch.ones(8, 8).triu()}],
    ids=lambda given: next(iter(given)),
)
def test_an_argument_that_may_change_the_result_is_refused(given):
    """Llama forwards all these arguments to its attention function, but its eager attention has no softcap or bias."""
    with pytest.raises(NotImplementedError, match=f'attn_implementation="softfuse".* {next(iter(given))}'):
        Family("llama", "causal").get("softfuse")(tokens(2, 8), **given)


def test_an_argument_that_the_user_calls_harmless_is_ignored():
    family, ids = Family("llama", "causal"), tokens(2, 8)
    with pytest.raises(NotImplementedError, match=r"register\(harmless=\['sample_id'\]\)"):
        family.get("softfuse")(ids, sample_id=3)
    for unclear in ("sample_id", None, ["sample_id", 3]):
        with pytest.raises(TypeError, match="harmless must be a list of argument names"):
            softfuse.hf.register(harmless=unclear)
    softfuse.hf.register(harmless=["sample_id"])
    try:
        assert_like_eager(family, lambda model, _: [model(ids, sample_id=3).logits])
    finally:
        HARMLESS.remove("sample_id")


def test_a_window_over_a_cache_without_a_mask_is_refused():
    q, kv = noise(1, 2, 1, 8), noise(1, 2, 5, 8)
    with pytest.raises(NotImplementedError, match=r"passes no mask.*attention_forward"):
        like_eager(torch.nn.Module(), q, kv, kv, is_causal=True, sliding_window=4)
    output, _ = like_eager(torch.nn.Module(), q, kv, kv, is_causal=True, sliding_window=5)
    assert torch.equal(output.transpose(1, 2), softfuse.attention(q, kv, kv))


def test_a_causal_layer_without_a_mask_is_refused():
    model = Family("llama", "causal").get("softfuse").model
    states = noise(1, 5, 64)
    with pytest.raises(NotImplementedError, match="LlamaAttention says that it is causal, but passes no mask"):
        model.layers[0](states, position_embeddings=model.rotary_emb(states, torch.arange(5)[None]))
