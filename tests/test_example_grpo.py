"""The GRPO example has the loss and the gradients of the plain formula, and it learns."""

import copy
import statistics

import pytest
import torch
from support.examples import character_tokenizer, load_example, tiny_gpt2

pytest.importorskip("transformers")
EXAMPLE = load_example("grpo")
END, PROMPT = 0, "tat"


@pytest.fixture
def tokenizer():
    """Its tokens are a few letters, so a random model often ends early."""
    return character_tokenizer("$aeiost", eos_token="$")


@pytest.fixture
def model():
    return tiny_gpt2(vocab_size=7, n_embd=16, n_positions=64).eval()


@pytest.fixture
def run(model, tokenizer, tmp_path, monkeypatch):
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)

    def run(*words):
        monkeypatch.setattr("sys.argv", ["example", "--model", str(tmp_path), *words])
        EXAMPLE["main"]()

    return run


@pytest.mark.parametrize(("template", "prompt"), [(None, PROMPT), ("s{{ messages[0].content }}o", f"s{PROMPT}o")])
def test_the_labels_are_each_completion_up_to_its_first_end_token(model, tokenizer, template, prompt):
    tokenizer.chat_template, start = template, len(prompt)
    tokens, labels, rewards = EXAMPLE["rollout"](model, tokenizer, PROMPT)
    assert len(rewards.unique()) > 2
    for row, found, reward in zip(tokens.tolist(), labels.tolist(), rewards.tolist(), strict=True):
        end = [*row, END].index(END, start)
        assert row[:start] == tokenizer(prompt).input_ids
        assert found == [token if start <= at <= end else -100 for at, token in enumerate(row)]
        assert reward == -abs(end - start - 20)


def test_the_loss_and_its_gradients_match_float64(model, tokenizer):
    tokens, labels, rewards = EXAMPLE["rollout"](model, tokenizer, PROMPT)
    models = [model, copy.deepcopy(model), copy.deepcopy(model)]  # In training, the sampler and the reference.
    for other in models[1:]:
        for weight in other.requires_grad_(False).parameters():
            weight += 0.2 * torch.randn_like(weight)
    exact_models = [copy.deepcopy(each).double() for each in models]
    loss = EXAMPLE["grpo_loss"](*(EXAMPLE["logprobs_of"](each, tokens, labels) for each in models), labels, rewards)

    probabilities = [(each(tokens).logits[:, :-1] / 0.9).softmax(-1) for each in exact_models]
    advantages, terms, clipped = (rewards.double() - rewards.mean()) / (rewards.std() + 1e-4), [], set()
    for row, advantage in enumerate(advantages):
        (at,) = (labels[row, 1:] != -100).nonzero(as_tuple=True)
        new, old, reference = (each[row, at, tokens[row, at + 1]] for each in probabilities)
        ratio = (new / old).clamp(max=1.2) if advantage > 0 else (new / old).clamp(min=0.8)
        terms.append((0.04 * (reference / new - (reference / new).log() - 1) - ratio * advantage).mean())
        clipped |= set(ratio.tolist()) & {0.8, 1.2}
    assert clipped == {0.8, 1.2}
    exact = torch.stack(terms).mean()
    found = [loss, *torch.autograd.grad(loss, [*model.parameters()])]
    expected = [exact, *torch.autograd.grad(exact, [*exact_models[0].parameters()])]
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-6, check_dtype=False)


def test_the_reward_rises(run, capsys):
    run("--steps", "12", "--learning-rate", "1e-2")
    rewards = [float(line.split()[4]) for line in capsys.readouterr().out.splitlines()]
    assert len(rewards) == 12
    assert statistics.mean(rewards[-3:]) > rewards[0] + 5


@pytest.mark.parametrize(("words", "complaint"), [("--steps 0", "must be positive"), ("--model {}/no", "cannot load")])
def test_bad_options(run, tmp_path, capsys, words, complaint):
    with pytest.raises(SystemExit):
        run(*(word.format(tmp_path) for word in words.split()))
    assert complaint in capsys.readouterr().err
