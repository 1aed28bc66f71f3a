"""`attn_implementation="softfuse"`, and the example that generates from a paged cache."""

import importlib
import runpy
from pathlib import Path

import pytest
import torch
from attending import exact, inputs

import softfuse
from softfuse.hf import attention_forward
from softfuse.lab import accuracy

transformers = pytest.importorskip("transformers")

EXAMPLE = Path(__file__).parents[2] / "examples" / "paged_generation.py"
SIZES = {"vocab_size": 99, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 16}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.3}
SIZES |= {"pad_token_id": 0, "bos_token_id": None, "eos_token_id": None}
KINDS = {
    "llama": {},
    "gemma2": {"sliding_window": 4, "attn_logit_softcapping": 0.5},
    "gpt_oss": {
        "sliding_window": 4,
        "num_local_experts": 2,
        "num_experts_per_tok": 1,
        "experts_implementation": "eager",
    },
}


def random_model(kind, device):
    softfuse.hf.register()
    config = transformers.AutoConfig.for_model(kind, **SIZES, **KINDS[kind])
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="softfuse").to(device).eval()


def beside_eager(model, function):
    ours = function()
    model.set_attn_implementation("eager")
    return ours, function()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("padding", [0, 3])
def test_logits_and_gradients(triton_device, triton_launches, kind, padding):
    model, tokens = random_model(kind, triton_device), torch.randint(1, 99, (2, 9), device=triton_device)
    tokens[1, :padding] = 0

    def step():
        logits = model(tokens, attention_mask=tokens > 0).logits[tokens > 0]
        return logits, *torch.autograd.grad(logits.square().sum(), list(model.parameters()))

    for ours, eager in zip(*beside_eager(model, step), strict=True):
        assert (ours - eager).norm() <= 1e-4 * eager.norm() + 1e-6
    assert len(triton_launches) == 2 * 3


@pytest.mark.parametrize(
    ("kind", "cache", "padding"), [("llama", "static", 0), ("llama", "dynamic", 3), ("gemma2", "static", 3)]
)
def test_generation(triton_device, kind, cache, padding):
    model, tokens = random_model(kind, triton_device), torch.randint(1, 99, (2, 6), device=triton_device)
    tokens[1, :padding] = 0
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
    ours, eager = beside_eager(
        model, lambda: model.generate(tokens, attention_mask=tokens > 0, cache_implementation=cache, **options).logits
    )
    torch.testing.assert_close(ours, eager, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", ["t5", "umt5"])
def test_an_encoder_decoder_with_position_biases(kind):
    softfuse.hf.register()
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=99, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2
    )
    tokens = torch.randint(1, 99, (2, 7)).tril(4)

    def logits(implementation):
        torch.manual_seed(0)
        model = transformers.AutoModelForSeq2SeqLM.from_config(config, attn_implementation=implementation).eval()
        return model(tokens, attention_mask=tokens > 0, decoder_input_ids=tokens[:, :3]).logits

    torch.testing.assert_close(logits("softfuse"), logits("eager"))


def test_a_window_and_packed_sequences_without_a_mask():
    q, k, v = inputs("cpu", 7, 7, dtype=torch.float64)
    ends, module = torch.tensor([0, 3, 7]), torch.nn.Module()
    apart = torch.block_diag(torch.ones(3, 3), torch.ones(4, 4)).bool()
    for query, given, truth in (
        (q, {"sliding_window": 2}, {"window": 2}),
        (q[:, :, -1:], {"sliding_window": 2}, {"window": 2, "align": "bottom_right"}),
        (q, {"cu_seq_lens_q": ends, "cu_seq_lens_k": ends}, {"attn_mask": apart, "is_causal": True}),
    ):
        output = attention_forward(module, query, k, v, None, **given)[0].transpose(1, 2)
        assert accuracy.norm_error(output, exact(query, k, v, **truth)[0]) < 1e-13


@pytest.mark.parametrize(
    "given",
    [{"indices": torch.zeros(1)}, {"output_attentions": True}, {"sliding_window": 2, "is_causal": False}],
    ids=lambda given: next(iter(given)),
)
def test_what_would_change_the_result_raises(given):
    with pytest.raises(NotImplementedError, match=next(iter(given))):
        attention_forward(torch.nn.Module(), *inputs("cpu", 7, 7), None, **given)


@pytest.mark.parametrize("kind", ["llama", "gpt_oss"])
def test_the_example_generates_the_stock_tokens_on_the_kernels(triton_device, triton_launches, monkeypatch, kind):
    monkeypatch.setattr(softfuse, "sample", softfuse.use_backend("reference")(softfuse.sample))
    example, model = runpy.run_path(str(EXAMPLE)), random_model(kind, triton_device)
    model.set_attn_implementation("eager")
    prompts = [list(range(1, 16)), [5]]
    stock = [example["generate_by_stock"](model, prompt, 4) for prompt in prompts]
    assert example["generate"](model, prompts, 4) == stock
    kernels = [launch.kernel.fn.__name__ for launch in triton_launches]
    assert kernels == ["softfuse_attention"] * 2 + ["softfuse_decode"] * 8


def test_a_seeded_prompt_gets_the_same_text_in_any_batch():
    generate, model = runpy.run_path(str(EXAMPLE))["generate"], random_model("llama", "cpu")
    alone = generate(model, [[5]], 6, temperature=2.0, seed=1)[0]
    assert alone == generate(model, [[1, 2, 3], [5]], 6, temperature=2.0, seed=1)[1] != generate(model, [[5]], 6)[0]


def test_the_example_with_a_real_model(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["example", "--model", "distilbert/distilgpt2", "--tokens", "5"])
    try:
        transformers.AutoConfig.from_pretrained("distilbert/distilgpt2")
    except OSError as error:
        pytest.skip(f"distilgpt2 cannot be fetched: {error}")
    assert runpy.run_path(str(EXAMPLE))["main"]() == 0
    assert capsys.readouterr().out.count("[the same as the stock model]") == 2


@pytest.mark.parametrize("kind", ["bloom", "splinter", "doge"])
def test_a_model_written_for_eager_attention_is_right_or_refused(kind):
    softfuse.hf.register()
    sizes = {"vocab_size": 99, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(kind, **sizes, initializer_range=0.3)
    model, tokens = transformers.AutoModel.from_config(config, attn_implementation="softfuse"), torch.arange(8)[None]
    if kind == "bloom":
        with pytest.raises(NotImplementedError, match="the models of BloomConfig have their own attention"):
            model(tokens)
    else:
        torch.testing.assert_close(*beside_eager(model, lambda: model.eval()(tokens)[0]))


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


def test_a_model_compiles_whole(triton_device):
    model, tokens = random_model("llama", triton_device), torch.randint(1, 99, (1, 5), device=triton_device)
    torch.compiler.reset()
    with torch.no_grad():
        compiled = torch.compile(model, fullgraph=True, backend="eager")(tokens, attention_mask=tokens > 0).logits
        torch.testing.assert_close(compiled, model(tokens).logits, rtol=1e-4, atol=1e-4)
