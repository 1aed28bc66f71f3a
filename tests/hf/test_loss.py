"""`causal_lm_loss`, against transformers' loss and against the formula in float64."""

import functools

import pytest
import torch
import transformers
from hf.inputs import tokens
from hf.models import Family
from hf.observing import relative_error
from support import logits

import softfuse
from softfuse.hf import causal_lm_loss

TEXTS = ["The river had risen in the night, and by morning the road was under water.", "Cut two onions into slices."]


def distilgpt2():
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
        model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    except OSError as error:
        pytest.skip(f"distilgpt2 cannot be fetched: {error}")
    tokenizer.pad_token = tokenizer.eos_token
    return model, dict(tokenizer(TEXTS, padding=True, return_tensors="pt"))


def random_llama():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50257, **sizes))
    return model, {
        "input_ids": torch.randint(50257, (2, 9)),
        "attention_mask": torch.ones(2, 9, dtype=torch.int64).tril(7),
    }


@pytest.mark.parametrize("make", [distilgpt2, random_llama])
def test_a_model_gets_the_stock_loss_and_gradients(device, launches, make):
    model, batch = make()
    model, batch = model.to(device).eval(), {key: value.to(device) for key, value in batch.items()}
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)

    def step():
        output = model(**batch, labels=labels, num_items_in_batch=torch.tensor(40))
        return output.loss, torch.autograd.grad(output.loss, list(model.parameters())), output.logits

    def in_float64(logits, labels, **kwargs):
        shifted = logits[:, :-1].double().transpose(1, 2)
        return torch.nn.functional.cross_entropy(shifted, labels[:, 1:], reduction="sum") / 40

    stock = step()
    model.loss_function = in_float64
    exact_grads = step()[1]
    model.loss_function = softfuse.hf.causal_lm_loss
    loss, grads, returned = step()
    assert launches == ["cross_entropy", "cross_entropy_backward"]
    assert torch.equal(returned, stock[2])
    torch.testing.assert_close(loss, stock[0], rtol=1e-5, atol=0)
    for ours, theirs, exact in zip(grads, stock[1], exact_grads, strict=True):
        assert (ours - theirs).norm() <= 2e-3 * theirs.norm()  # On a CPU, the stock loss is that far from float64.
        assert (ours - exact).norm() <= 2e-5 * exact.norm()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_every_argument_means_what_it_does_in_transformers(any_backend, dtype):
    from transformers.loss.loss_utils import ForCausalLMLoss

    x, labels = logits(2, 5, 64, dtype=dtype, device=any_backend), torch.randint(64, (2, 5))
    for options in (
        {"use_cache": False},
        {"num_items_in_batch": 7},
        {"ignore_index": int(labels[0, 1])},
        {"shift_labels": labels.flip(1)},
        {"shift_labels": labels.flatten(), "labels": None},
        {"logits": x[0], "labels": labels[0]},
    ):
        arguments = {"logits": x, "labels": labels, "vocab_size": 64} | options
        torch.testing.assert_close(causal_lm_loss(**arguments), ForCausalLMLoss(**arguments))


def by_the_formula(x, labels, weight=None, reduction="mean", label_smoothing=0.0, z_loss=0.0, softcap=None, **_):
    x, labels = x[:, :-1].double().transpose(1, 2), labels[:, 1:]
    x = x if softcap is None else softcap * torch.tanh(x / softcap)
    weight = None if weight is None else weight.double()
    loss = torch.nn.functional.cross_entropy(x, labels, weight, reduction=reduction, label_smoothing=label_smoothing)
    return loss + z_loss * x.logsumexp(1)[labels != -100].square().mean()


@pytest.mark.parametrize(
    "options",
    [
        {"label_smoothing": 0.3},
        {"z_loss": 0.1},
        {"softcap": 2.0},
        {"weight": torch.linspace(0.1, 2, 64)},
        {"reduction": "sum"},
        {"inplace_backward": True},
    ],
    ids=lambda options: next(iter(options)),
)
def test_the_options_of_cross_entropy_are_applied(any_backend, options):
    leaf, labels = (3 * torch.randn(2, 5, 64)).to(any_backend).requires_grad_(), torch.randint(64, (2, 5))
    labels[0, 2] = -100
    labels, options = labels.to(any_backend), {k: v.to(leaf) if k == "weight" else v for k, v in options.items()}
    ours, exact = causal_lm_loss(leaf.clone(), labels, 64, **options), by_the_formula(leaf, labels, **options)
    grads = [torch.autograd.grad(loss, leaf)[0] for loss in (ours, exact)]
    assert relative_error([ours, grads[0]], [exact, grads[1]]) < 1e-5


@pytest.mark.parametrize("inplace", [False, True])
def test_inplace_backward_writes_the_gradient_over_the_logits(device, inplace):
    leaf, labels = torch.randn(2, 5, 64, device=device, requires_grad=True), torch.randint(64, (2, 5))
    x = leaf.clone()
    causal_lm_loss(x, labels, inplace_backward=inplace).backward()
    assert torch.equal(x, leaf.grad if inplace else leaf)


def test_options_reach_the_loss_from_a_model_on_softfuse_attention():
    model, ids = Family("llama", "causal").get("softfuse"), tokens(2, 9)
    model.loss_function = functools.partial(causal_lm_loss, softcap=2.0)
    output = model(ids, labels=ids, label_smoothing=0.3, z_loss=0.1)
    exact = by_the_formula(output.logits, ids, softcap=2.0, label_smoothing=0.3, z_loss=0.1)
    assert relative_error([output.loss], [exact]) < 1e-6


def test_bad_arguments_are_named():
    x, labels = torch.zeros(2, 5, 64), torch.zeros(2, 5, dtype=torch.int64)
    with pytest.raises(ValueError, match=r"logits must have shape \(..., tokens, 32\)"):
        causal_lm_loss(x, labels, 32)
    with pytest.raises(ValueError, match="shift_labels needs one entry for each token"):
        causal_lm_loss(x, labels, 64, shift_labels=labels[:, 1:])
    with pytest.raises(TypeError, match="labels must be a Tensor"):
        causal_lm_loss(x, None, 64)
    with pytest.raises(ValueError, match="num_items_in_batch divides the sum, so reduction cannot be 'mean'"):
        causal_lm_loss(x, labels, 64, 7, reduction="mean")
