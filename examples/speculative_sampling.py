"""Speculative sampling (Leviathan, Kalman and Matias, 2023) from `sample` and `sampling_probs`.

A cheap draft model proposes tokens, and the target model verifies them together. Whatever the draft proposes, the
tokens that come out follow the target's filtered distribution. Nothing here waits for the GPU.

    python examples/speculative_sampling.py
"""

from typing import Any

import torch
from torch import Tensor

import softfuse

PROPOSE, ACCEPT, CORRECT = range(3)
"""The three draws at one position. If two of them shared a random number, the tokens would be biased."""


def propose(draft_logits: Tensor, seed: Tensor, position: Tensor, **settings: Any) -> tuple[Tensor, Tensor]:
    """One step of the draft: its token, and the distribution that the token was drawn from."""
    token = softfuse.sample(draft_logits, seed=seed, position=position, draw=PROPOSE, **settings).tokens
    return token, softfuse.sampling_probs(draft_logits, **settings)


def verify(
    target_logits: Tensor, drafts: Tensor, draft_probs: Tensor, seed: Tensor, position: Tensor, **settings: Any
) -> Tensor:
    """Returns tokens (B, K + 1): the accepted drafts, one token from the target, and then -1.

    `target_logits` (B, K + 1, V) are for the K `drafts` (B, K) and for the position after them. `seed` and `position`
    have one value for each sequence, and `position` is that of the first draft. A tensor among the settings has to
    broadcast over the K + 1 positions, and `counts` has to include the earlier drafts.
    """
    steps = torch.arange(target_logits.shape[1], device=drafts.device)
    randomness = {"seed": seed[:, None], "position": position[:, None] + steps}
    p = softfuse.sampling_probs(target_logits, **settings)
    # The last position has no draft. With q = 0 there, its correction is a draw from p.
    q, drafts = torch.nn.functional.pad(draft_probs, (0, 0, 0, 1)), torch.nn.functional.pad(drafts, (0, 1))

    # A draft of -1 comes with a q of NaN. The coin is then -1 too, which rejects that draft.
    index = drafts.clamp(min=0)[..., None]
    chance = (p.gather(-1, index) / q.gather(-1, index)).clamp(max=1)
    coin = softfuse.sample(torch.cat([chance, 1 - chance], -1).log(), draw=ACCEPT, **randomness).tokens
    accepted = ((coin == 0) & (steps < steps[-1])).cumprod(-1).sum(-1, keepdim=True)

    excess = (p - q).clamp(min=0)
    excess = excess.where((excess > 0).any(-1, keepdim=True), p)  # Rounding can reject a draft where p equals q.
    corrections = softfuse.sample(excess.log(), draw=CORRECT, **randomness).tokens
    return drafts.where(steps < accepted, corrections).masked_fill(steps > accepted, -1)


def main() -> None:
    device, count = "cuda" if torch.cuda.is_available() else "cpu", 20_000
    target = torch.tensor([0.1, 0.2, 0.3, 0.4], device=device)
    seed = torch.arange(count, device=device)
    position = torch.zeros_like(seed)
    drafts, draft_probs = propose(target.flip(0).log().expand(count, -1), seed, position)
    tokens = verify(target.log().expand(count, 2, -1), drafts[:, None], draft_probs[:, None], seed, position)
    for name, found in (("target", target), ("draft", drafts.bincount() / count)):
        print(f"{name:<9}", *(f"{share:.3f}" for share in found.tolist()))
    print("verified ", *(f"{share:.3f}" for share in (tokens[:, 0].bincount() / count).tolist()))


if __name__ == "__main__":
    main()
