"""The speculative-sampling recipe gives the target's filtered distribution, whatever the draft."""

import pytest
import torch
from support.examples import load_example
from support.sampling import chi_square

from softfuse.lab import accuracy

EXAMPLE = load_example("speculative_sampling")
propose, verify = EXAMPLE["propose"], EXAMPLE["verify"]


def sequences(device):
    seed = torch.arange(200_000 if device.type == "cuda" else 2500, device=device)
    return seed, torch.full_like(seed, 7)


def test_the_example_prints_the_target(capsys):
    EXAMPLE["main"]()
    shares = capsys.readouterr().out.splitlines()[-1].split()[1:]
    assert list(map(float, shares)) == pytest.approx([0.1, 0.2, 0.3, 0.4], abs=0.012)


@pytest.mark.parametrize(("correction", "expected"), [(2, [0.1, 0.2, 0.3, 0.4]), (0, [0.1, 0.2, 0.39, 0.31])])
def test_a_correction_needs_a_draw_of_its_own(monkeypatch, correction, expected):
    monkeypatch.setitem(verify.__globals__, "CORRECT", correction)
    seed, target = torch.arange(20_000), torch.tensor([0.1, 0.2, 0.3, 0.4]).log()
    drafts, probabilities = propose(target.flip(0).expand(len(seed), -1), seed, 0 * seed)
    tokens = verify(target.expand(len(seed), 2, -1), drafts[:, None], probabilities[:, None], seed, 0 * seed)
    assert (tokens[:, 0].bincount() / len(seed)).tolist() == pytest.approx(expected, abs=0.025)


def test_every_position_follows_the_filtered_target(served):
    seed, position = sequences(served)
    settings = {"temperature": 1.5, "top_k": 6, "top_p": 0.9}
    target = torch.randn(3, 8, device=served)
    draft = target + torch.randn_like(target)
    steps = [propose(draft[k].expand(len(seed), -1), seed, position + k, **settings) for k in range(2)]
    drafts, probabilities = (torch.stack(each, 1) for each in zip(*steps, strict=True))
    tokens = verify(target.expand(len(seed), -1, -1), drafts, probabilities, seed, position, **settings)
    exact = accuracy.filtered(target, **settings).exp().cpu()
    for k, column in enumerate(tokens.unbind(1)):
        assert (column >= 0).sum() > len(seed) / 10
        assert chi_square(column[column >= 0], exact[k]) < 4
    assert not torch.equal(tokens[:, 0], drafts[:, 0])


def test_a_greedy_target_keeps_exactly_the_drafts_that_it_agrees_with(served):
    target = torch.eye(5, device=served)[None, [3, 1, 4]].expand(3, -1, -1)
    drafts, seed = torch.tensor([[3, 1], [3, 0], [2, 1]], device=served), torch.arange(3, device=served)
    tokens = verify(target, drafts, torch.eye(5, device=served)[drafts], seed, seed, temperature=0)
    assert tokens.tolist() == [[3, 1, 4], [3, 1, -1], [3, -1, -1]]


def test_the_target_replaces_a_draft_that_had_no_distribution(served):
    target, seed = torch.eye(3, device=served)[None, [2, 1]].log(), torch.zeros(1, dtype=torch.int64, device=served)
    drafts, probabilities = propose(torch.full((1, 3), -torch.inf, device=served), seed, seed)
    assert verify(target, drafts[:, None], probabilities[:, None], seed, seed).tolist() == [[2, -1]]
