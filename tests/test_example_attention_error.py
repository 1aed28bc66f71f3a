from types import SimpleNamespace

import pytest
import torch
from support.examples import load_example

import softfuse

EXAMPLE = load_example("attention_error")


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs the example on a CPU, in a folder that holds the saved layer qkv.pt."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    torch.save({"tiny": (*(torch.randn(1, heads, 40, 16).bfloat16() for heads in (4, 2, 2)), 0.5)}, "qkv.pt")

    def run(*words):
        monkeypatch.setattr("sys.argv", ["example", *words])
        return EXAMPLE["main"]()

    return run


@pytest.fixture
def model():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 9, "hidden_size": 64, "intermediate_size": 8, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(num_attention_heads=4, num_key_value_heads=2, initializer_range=0.2, **sizes)
    return transformers.LlamaModel(config).eval()


def test_the_captured_tensors_give_each_layers_own_attention(model):
    tokens, expected = torch.randint(9, (1, 30)), []
    for layer in model.layers:
        layer.self_attn.o_proj.register_forward_pre_hook(lambda module, inputs: expected.append(inputs[0]))
    model(tokens)
    for (*tensors, scale), own in zip(EXAMPLE["capture"](model, tokens), expected[:2], strict=True):
        found = softfuse.attention(*tensors, is_causal=True, scale=scale, enable_gqa=True).transpose(1, 2).flatten(2)
        assert (found - own).norm() < 0.02 * own.norm()


def test_the_hardest_kv_head_keeps_its_own_query_heads():
    query, key, value = (torch.randn(1, heads, 20, 8) for heads in (6, 3, 3))
    query[:, 3] *= 10
    kept = EXAMPLE["hardest_heads"]((query, key, value, 0.5), 1)
    torch.testing.assert_close(kept, (query[:, 2:4], key[:, 1:2], value[:, 1:2], 0.5))


def test_saved_layers_give_the_same_report(run, model, monkeypatch, capsys):
    model.save_pretrained("llama")
    encoding = SimpleNamespace(input_ids=torch.randint(9, (30,)).tolist())
    monkeypatch.setattr("transformers.AutoTokenizer.from_pretrained", lambda name: lambda text, **options: encoding)
    with pytest.raises(SystemExit):
        run("--model", "llama", "--layers", "2")
    assert "--layers must be from 0 to 1" in capsys.readouterr().err
    assert run("--model", "llama", "--layers", "1", "--heads", "1", "--save", "new.pt") == 0
    printed = capsys.readouterr().out
    assert {name: layer[0].shape for name, layer in torch.load("new.pt").items()} == {"llama layer 1": (1, 2, 30, 16)}
    assert run("--load", "new.pt") == 0
    assert capsys.readouterr().out == printed


@pytest.mark.parametrize(("factor", "status"), [(1.0, 0), (1.01, 1), (torch.nan, 1)])
def test_one_wrong_gradient_fails_the_report(run, monkeypatch, capsys, factor, status):
    def attention(query, key, value, **options):
        key.register_hook(lambda grad: grad * factor)
        return softfuse.attention(query, key, value, **options)

    def explain(function, *arguments, **options):
        return softfuse.explain(softfuse.attention, *arguments, **options)

    monkeypatch.setitem(EXAMPLE["main"].__globals__, "softfuse", SimpleNamespace(attention=attention, explain=explain))
    assert run("--load", "qkv.pt") == status
    assert capsys.readouterr().out.count("times torch's error, in tiny") == 8


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("--save qkv.pt", "exists already"),
        ("--heads 0", "--heads must be at least 1"),
        ("--load qkv.pt --layers 0", "goes with no other option"),
        ("--load missing.pt", "is not a file from --save"),
        ("--load other.pt", "'logits' is not a query, a key"),
    ],
)
def test_bad_options(run, capsys, words, complaint):
    torch.save({"logits": torch.zeros(3)}, "other.pt")
    with pytest.raises(SystemExit):
        run(*words.split())
    assert complaint in capsys.readouterr().err
