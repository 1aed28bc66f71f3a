"""Random shapes, strides and options, from one seed."""

import math
import random

import torch
from support import NAN, short

from softfuse.dispatch.settings import current

LAYOUTS = ("permuted", "sliced", "stepped", "offset", "expanded")


class Draw(random.Random):
    """Values are drawn on a CPU, so a seed gives the same case on every device."""

    def __init__(self, seed, device):
        super().__init__(seed)
        torch.default_generator.manual_seed(seed)
        self.device, self.notes = device, {}

    def coin(self, chance=0.5):
        return self.random() < chance

    def note(self, **facts):
        """Records facts about the case, for the message of a failure."""
        self.notes |= {name: _described(fact) for name, fact in facts.items()}

    def some(self, **options):
        chosen = {name: value for name, value in options.items() if self.coin(0.4)}
        self.note(**chosen)
        return chosen

    def shape(self, least=1):
        """Returns a shape and the dim of its rows. The width is equally likely to be short, medium or long."""
        width = max(least, round(2 ** self.uniform(*self.choice([(0, 5), (5, 11), (11, 18)]))))
        width = -(-width // 8) * 8 if self.coin(0.3) else width
        shape = [self.choice([1, 2, 3, 8, 37]) for _ in range(self.choice([0, 1, 1, 2, 2, 3]))]
        most = 64 if current.settings.invariant else 2**19  # The invariant reference runs row by row.
        while math.prod(shape) > min(most, 2**19 // width):
            shape[shape.index(max(shape))] //= 2
        dim = self.choice([len(shape), self.randint(0, len(shape))])
        return (*shape[:dim], width, *shape[dim:]), dim

    def broadcasting_to(self, shape):
        return [self.choice([1, size, size]) for size in shape[self.randint(0, len(shape)) :]]

    def strided(self, values, expandable=None):
        """Copies the values to the device, in a random mix of LAYOUTS. The gaps in a floating tensor hold NaN.

        Expanding one of the `expandable` dims, by default any, repeats its first slice.
        """
        kinds, dims = {kind for kind in LAYOUTS if self.coin(0.3)}, range(values.dim())
        shape, expandable = values.shape, dims if expandable is None else expandable
        if "expanded" in kinds and expandable:
            values = values.narrow(self.choice(expandable), 0, 1)
        strides, span = [0] * len(dims), 1
        for d in self.sample(dims, len(dims)) if "permuted" in kinds else reversed(dims):
            strides[d] = span * (2 if "stepped" in kinds and self.coin() else 1)
            span = strides[d] * (values.shape[d] + ("sliced" in kinds) * self.choice([0, 1, 3, 8]))
        start = ("offset" in kinds) * self.randint(1, 9)
        filler = NAN if values.is_floating_point() else 1
        storage = torch.full((start + span,), filler, dtype=values.dtype, device=self.device)
        return storage.as_strided(values.shape, strides, start).copy_(values).expand(shape)


def _described(fact):
    if torch.is_tensor(fact):
        return f"{short(fact.dtype)} {tuple(fact.shape)} with strides {fact.stride()} from {fact.storage_offset()}"
    return short(fact)
