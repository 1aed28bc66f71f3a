"""A training step, on a batch of whole sequences or on one packed row."""

import random
from typing import Any

import torch
from torch import Tensor

import softfuse
from softfuse.hf import auto
from softfuse.lab import accuracy, timing
from softfuse.lab.model import contenders, steps
from softfuse.lab.model.contenders import Contender
from softfuse.lab.model.runs import STOCK, Case

IGNORE_INDEX = -100
MIN_LENGTH = 3
"""In a shorter sequence no label depends on a query or a key, so their gradients would be only rounding errors."""


def packed_lengths(tokens: int) -> list[int]:
    """Seeded lengths that are log-uniform from 1/128 to 1/4 of the row. The last one is cut to fit."""
    rng, lengths = random.Random(0), list[int]()
    while left := tokens - sum(lengths):
        lengths.append(min(max(round(tokens * 2 ** rng.uniform(-7, -2)), MIN_LENGTH), left))
    return lengths


class Training(steps.Step):
    contenders, part = contenders.TRAINING, "loss"

    def __init__(self, model: Any, case: Case) -> None:
        super().__init__(model.train(), case)
        self.inputs = {"input_ids": self.tokens, "labels": self.tokens}
        if case.step == "packed":
            positions = torch.cat([torch.arange(n) for n in packed_lengths(case.tokens)])[None].to(self.device)
            self.inputs |= {"position_ids": positions, "labels": self.tokens.where(positions > 0, IGNORE_INDEX)}
        self.stock_gradients: list[Tensor] = []
        # A learning rate of 0 costs as much as any other, and keeps the weights the same in every step.
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)

    def __call__(self, model: Any) -> None:
        try:
            model(**self.inputs, use_cache=False).loss.backward()
            self.optimizer.step()
        finally:
            self.optimizer.zero_grad()

    def prepare(self) -> None:
        """Allocates the optimizer's state in memory of its own, where it splits no block that the logits need."""
        self.stock_gradients = []
        timing.release_cached_memory(self.device)
        for parameter in self.model.parameters():
            parameter.grad = torch.zeros_like(parameter)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def check(self, contender: Contender, model: Any) -> steps.Checked:
        try:
            with steps.watching(self.device) as calls:
                output = model(**self.inputs, use_cache=False)
                loss, has_logits = output.loss, output.logits is not None
                del output  # The logits would add to the peak of the backward pass.
                loss.backward()
            # These gradients have passed through every layer (lm_head is tied to the embeddings).
            first = model.model.layers[0].self_attn
            gradients = [x.weight.grad for x in (model.lm_head, first.q_proj, first.k_proj, first.v_proj)]
        finally:
            self.optimizer.zero_grad()
        if contender.name == STOCK:
            self.stock_gradients = gradients
            return steps.Checked(None, loss.item())
        if has_logits and steps.expects_kernels(self.device):
            raise RuntimeError("the head was not fused with the loss")
        attended = calls(softfuse.attention) + calls(softfuse.varlen_attention)
        fell_back = contender.may_switch_attention and attended < len(model.model.layers)
        if fell_back and steps.expects_attention(self.device) and auto.is_long(self.case.batch, self.case.tokens):
            raise RuntimeError("softfuse's attention did not run")
        remark = "its attention is stock's" if fell_back else None
        pairs = zip(gradients, self.stock_gradients, strict=True)
        return steps.Checked(max(accuracy.norm_error(x, y.float()) for x, y in pairs), loss.item(), remark)
