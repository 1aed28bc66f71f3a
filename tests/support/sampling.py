"""Schedules and random requests for the tests of the sampler's three functions."""

import torch

from softfuse.cuda.rows.schedule import Schedule
from support import INF

SCHEDULES = {
    "block": Schedule(64, 4, hold="shared"),
    "cluster": Schedule(32, 2, 4, "shared"),
    "stream": Schedule(64, 2, 2, "stream"),
}


def every_setting(x, **settings):
    """Returns every setting as a per-row tensor, so that the tests share one kernel."""
    defaults = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "seed": 7, "position": range(len(x))}
    return {
        name: torch.as_tensor(value, dtype=torch.int64 if name in ("top_k", "seed", "position") else torch.float32)
        .to(x.device)
        .expand(len(x))
        for name, value in (defaults | settings).items()
    }


def mixed(rows, width, chance):
    return {
        "temperature": [chance.choice([0.0, 0.3, 1.0, 1.0, 5.0]) for _ in range(rows)],
        "top_k": [chance.choice([0, -1, 1, 2, 50, chance.randint(1, width + 1)]) for _ in range(rows)],
        "top_p": [chance.choice([1.0, 0.9, 0.999, 1e-9, chance.random()]) for _ in range(rows)],
        "min_p": [chance.choice([0.0, 0.0, 1e-3, 0.2, 1.0]) for _ in range(rows)],
        "seed": [chance.getrandbits(64) - 2**63 for _ in range(rows)],
    }


def varied(rows, width, chance):
    """Rows that are peaked or flat, near zero or far from it, and some with ties or with masked-out entries."""
    x = torch.randn(rows, width)
    for row in x:
        row.mul_(chance.choice([3.0, 1.0, 1e-3, 1e-42])).add_(chance.choice([0.0, 0.0, -100.0, 1e4]))
        if chance.random() < 0.3:
            row.round_(decimals=1)
        if chance.random() < 0.3:
            row[1:].masked_fill_(torch.rand(width - 1) < 0.9, chance.choice([-INF, -6e4]))
    return x


def chi_square(tokens, probabilities):
    """The chi-square statistic of the tokens, in standard deviations from its mean."""
    counts, expected = tokens.bincount(minlength=len(probabilities)).cpu(), probabilities * len(tokens)
    assert not counts[expected == 0].any()
    freedom = (expected > 0).sum() - 1
    return (((counts - expected).square() / expected).nansum() - freedom) / (2 * freedom).sqrt()


def packed(mask):
    """32 booleans to an int32. The bits past the last token are set, and must be ignored."""
    bits = torch.nn.functional.pad(mask, (0, -mask.shape[-1] % 32), value=True).unflatten(-1, (-1, 32))
    return (bits.long() << torch.arange(32, device=mask.device)).sum(-1).int()


def adjustments(rows, width, chance, device):
    """Every setting that comes before the temperature, with values that differ from row to row."""

    def per_row(*values):
        return torch.tensor([chance.choice(values) for _ in range(rows)], device=device)

    allowed = torch.rand(rows, width) < per_row(1.0, 0.5, 0.01).cpu()[:, None]
    allowed[:, chance.randrange(width)] = True
    tensors = {
        "bias": torch.randn(rows, width),
        "counts": torch.randint(-6, 4, (rows, width), dtype=torch.int32).clamp(min=0),
        "in_prompt": torch.rand(rows, width) < 0.2,
        "allowed": packed(allowed),
    }
    return {name: tensor.to(device) for name, tensor in tensors.items()} | {
        "softcap": per_row(INF, 30.0, 5.0),
        "repetition_penalty": per_row(1.0, 1.3, 0.8),
        "frequency_penalty": per_row(0.0, 0.0, 0.4, -0.3),
        "presence_penalty": per_row(0.0, 0.0, 1.5, -0.5),
    }
