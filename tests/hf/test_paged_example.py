"""The example that generates from a paged cache."""

import runpy
from pathlib import Path

import pytest
import transformers

import softfuse

EXAMPLE = Path(__file__).parents[2] / "examples" / "paged_generation.py"
SIZES = {"vocab_size": 99, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 16}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.3}
SIZES |= {"pad_token_id": 0, "bos_token_id": None, "eos_token_id": None}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1, "experts_implementation": "eager"}
KINDS = {"llama": {}, "gpt_oss": {"sliding_window": 4} | EXPERTS}


def random_model(kind, device):
    config = transformers.AutoConfig.for_model(kind, **SIZES, **KINDS[kind])
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").to(device).eval()


@pytest.mark.parametrize("kind", ["llama", "gpt_oss"])
def test_the_example_generates_the_stock_tokens_on_the_kernels(triton_device, triton_launches, monkeypatch, kind):
    monkeypatch.setattr(softfuse, "sample", softfuse.use_backend("reference")(softfuse.sample))
    example, model = runpy.run_path(str(EXAMPLE)), random_model(kind, triton_device)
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
