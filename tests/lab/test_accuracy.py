"""The error measures must reject wrong results."""

import math

import pytest
import torch

from softfuse.lab import accuracy


def test_the_oracle_on_values_known_by_hand():
    x = torch.tensor([0.0, math.log(3)], dtype=torch.float64)
    assert accuracy.formula("softmax", x).tolist() == pytest.approx([0.25, 0.75])
    assert accuracy.formula("log_softmax", x).tolist() == pytest.approx([math.log(0.25), math.log(0.75)])
    assert accuracy.formula("logsumexp", x).item() == pytest.approx(math.log(4))
    assert accuracy.formula("rms_softmax", x, eps=0)[0].item() == pytest.approx(1 / (1 + math.exp(math.sqrt(2))))
    assert accuracy.gradient("softmax", x, torch.tensor([1.0, 0.0])).tolist() == pytest.approx([3 / 16, -3 / 16])


def test_a_uniform_answer_fails_on_a_long_row():
    exact = accuracy.formula("softmax", torch.randn(100_000))
    assert accuracy.error("softmax", torch.full((100_000,), 1e-5), exact) > 10


@pytest.mark.parametrize(("ours", "exact"), [(math.nan, 0.5), (0.5, math.nan), (math.inf, 0.5), (math.inf, -math.inf)])
def test_misplaced_special_values_are_infinitely_wrong(ours, exact):
    ours, exact = torch.tensor([0.5, ours]), torch.tensor([0.5, exact], dtype=torch.float64)
    assert accuracy.error("softmax", ours, exact) == accuracy.gradient_error(ours, exact) == math.inf
    assert accuracy.error("softmax", exact.float(), exact) == 0


def test_one_wrong_row_of_a_gradient_shows():
    exact = torch.randn(100, 50, dtype=torch.float64)
    ours = exact.float()
    ours[7] = 0
    assert accuracy.gradient_error(ours, exact) > 0.5
