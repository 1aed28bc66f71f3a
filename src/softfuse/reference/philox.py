"""Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011), as in cuda/kernels/sampling/philox.cuh."""

import torch
from torch import Tensor

_WORD = 0xFFFFFFFF


def block(key: Tensor, counter: Tensor, upper: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Four random 32-bit words from a 64-bit key and a 128-bit counter, whose `upper` half is 0 by default.

    All tensors are int64, whose products wrap around.
    """
    upper = torch.zeros_like(counter) if upper is None else upper
    k0, k1, c0, c1 = key & _WORD, _high(key), counter & _WORD, _high(counter)
    c2, c3 = upper & _WORD, _high(upper)
    for _ in range(10):
        a, b = c0 * 0xD2511F53, c2 * 0xCD9E8D57
        c0, c1, c2, c3 = (_high(b) ^ c1 ^ k0) & _WORD, b & _WORD, (_high(a) ^ c3 ^ k1) & _WORD, a & _WORD
        k0, k1 = k0 + 0x9E3779B9, k1 + 0xBB67AE85
    return c0, c1, c2, c3


def uniform(key: Tensor, counter: Tensor, upper: Tensor | None = None) -> Tensor:
    """The first 53 bits of `block`, as a float64 in [0, 1)."""
    high, low, _, _ = block(key, counter, upper)
    return (high * 2**21 | low.bitwise_right_shift(11)).double() * 2.0**-53


def _high(bits: Tensor) -> Tensor:
    """The upper 32 bits. It avoids `>>`, because on a DTensor `>>` and `<<` return their input unchanged."""
    return bits.bitwise_right_shift(32) & _WORD
