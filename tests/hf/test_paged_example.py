"""The example that batches requests continuously over a paged cache."""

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
    prompts = [list(range(1, 19)), [5]]
    stock = [example["generate_by_stock"](model, prompt, 3) for prompt in prompts]
    assert example["generate"](model, prompts, 3, budget=16) == stock
    assert len(triton_launches) >= 2 * 4


def test_requests_come_and_go_and_share_pages():
    example, model = runpy.run_path(str(EXAMPLE)), random_model("llama", "cpu")
    prefix, other = list(range(1, 33)), list(range(40, 80))
    # The second request shares pages before they are written, and outlives their owner. The third differs from the
    # prefix only in its first page, and has to wait for free pages. The last comes when the prefix has been freed.
    given = [([*prefix, 7], 2, 0), ([*prefix, 8, 9], 6, 0), (other[:16] + prefix[16:] + [7], 3, 1), (prefix, 1, 30)]
    requests = [example["Request"](*each) for each in given]
    steps = example["serve"](model, requests, budget=20, pages=6)
    assert [x.generated for x in requests] == [example["generate_by_stock"](model, x.prompt, x.count) for x in requests]
    assert steps == [[20], [13, 2], [1, 1], [1, 19], [1, 14], [1, 1], [1, 1], [20], [12]]
    assert requests[0].pages[:2] == requests[1].pages[:2]
    assert requests[0].pages[2] in requests[2].pages


def test_a_request_that_can_never_fit_raises_and_the_model_is_restored():
    generate, model = runpy.run_path(str(EXAMPLE))["generate"], random_model("llama", "cpu")
    with pytest.raises(ValueError, match="pages is 1, which is too few"):
        generate(model, [[5] * 16], 2, pages=1)
    assert model.config._attn_implementation == "eager"


def test_a_seeded_prompt_gets_the_same_text_in_any_batch():
    generate, model = runpy.run_path(str(EXAMPLE))["generate"], random_model("llama", "cpu")
    alone = generate(model, [[5]], 6, temperature=2.0, seed=1)[0]
    assert alone == generate(model, [[1, 2, 3], [5]], 6, temperature=2.0, seed=1)[1] != generate(model, [[5]], 6)[0]


def test_the_example_with_a_real_model(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["example", "--model", "distilbert/distilgpt2", "--tokens", "2"])
    try:
        transformers.AutoConfig.from_pretrained("distilbert/distilgpt2")
    except OSError as error:
        pytest.skip(f"distilgpt2 cannot be fetched: {error}")
    assert runpy.run_path(str(EXAMPLE))["main"]() == 0
    assert capsys.readouterr().out.count("[the same as the stock model]") == 4
