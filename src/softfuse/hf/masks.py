"""Eager attention's mask, stored as a description until something reads its values."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from softfuse.hf.lazy import Lazy
from softfuse.hf.sequences import Sequences


class Pattern(NamedTuple):
    """Query i attends to key j if `keep[..., i, j]` and `i + diagonal - window < j <= i + diagonal`.

    A field that is None sets no condition. `keep` is boolean with four dims, and broadcasts against the scores.
    """

    keep: Tensor | None = None
    diagonal: int | None = None
    window: int | None = None
    packed: Sequences | None = None
    """If set, a query attends only within its sequence, and each sequence's diagonal runs through its last token."""
    unpadded: Sequences | None = None
    """If `keep` only pads a causal batch, sequences that give every query the same keys as `keep` does."""

    def dense(self, queries: int, keys: int, device: torch.device) -> Tensor:
        """All the conditions as one boolean mask."""
        if self.packed is not None:
            keep = self.packed.dense(queries, keys, self.diagonal is not None, self.window)
        else:
            keep = torch.ones((1, 1, queries, keys), dtype=torch.bool, device=device)
            keep = keep if self.diagonal is None else keep.tril(self.diagonal)
            if self.diagonal is not None and self.window is not None:
                keep = keep.triu(self.diagonal - self.window + 1)
        return keep if self.keep is None else keep & self.keep

    def to(self, device: torch.device) -> "Pattern":
        keep = None if self.keep is None else self.keep.to(device)
        packed, unpadded = (None if x is None else x.to(device) for x in (self.packed, self.unpadded))
        return Pattern(keep, self.diagonal, self.window, packed, unpadded)


class LazyMask(Lazy):
    """The additive (batch, 1, queries, keys) mask of eager attention: 0 where `pattern` keeps a key, else `finfo.min`.

    A model can use it like that tensor. Reading its shape, slicing its queries or keys, and moving it to another device
    or dtype all keep it lazy. Any other operation materialises the values and runs on them. So a model that edits its
    mask, or implements attention itself, computes the same as under eager attention.

    With a boolean dtype it is sdpa's mask instead, which is True where `pattern` keeps a key.
    """

    pattern: Pattern
    origin: "tuple[LazyMask, Callable[[Tensor], Tensor]] | None"
    """The mask that this one was derived from, and the operation that derives it."""
    built: Tensor | None
    """The materialised values, once something has needed them."""
    separated: tuple[object, object, Pattern] | None
    """The last boundaries that a layer gave with this mask, and the pattern that they made. See `boundaries.py`."""
    stock: Callable[[], Tensor | None] | None
    """Builds the mask that this one replaces, for a layer that `auto.py` leaves to the stock attention."""

    @staticmethod
    def of(pattern: Pattern, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> "LazyMask":
        mask = LazyMask.blank(shape, dtype, device)
        mask.pattern, mask.origin, mask.built, mask.separated, mask.stock = pattern, None, None, None, None
        return mask

    def is_described(self) -> bool:
        """Whether `pattern` still describes the mask. The model may have edited materialised values in place."""
        if self.built is None:
            return self.origin is None or self.origin[0].is_described()
        # Activation checkpointing needs a layer to save the same tensors when it is recomputed, even if a later layer
        # has materialised the mask since. So with gradients on, it is worth synchronising to check for edits.
        if not torch.is_grad_enabled() or self.built.requires_grad or not _can_synchronize(self.built):
            return False
        return torch.equal(self.built, _unedited_copy(self).materialized())

    def kept(self) -> Tensor:
        """The pattern as a boolean mask, which broadcasts to this one's shape."""
        return self.pattern.dense(self.shape[2], self.shape[3], self.device)

    def materialized(self) -> Tensor:
        if self.built is None and self.origin is not None:
            self.built = self.origin[1](self.origin[0].materialized())
        elif self.built is None:
            keep = self.kept().expand(self.shape)
            if self.dtype == torch.bool:
                self.built = keep.clone()
            else:
                zeros = torch.zeros((), dtype=self.dtype, device=self.device)
                self.built = torch.where(keep, zeros, torch.finfo(self.dtype).min)
        return self.built

    def shortcut(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
        if func not in _DERIVATIONS or not self.is_described():
            return None
        derived = _DERIVATIONS[func](self, *args, **kwargs)
        if derived is not None and derived is not self:
            # A slice is a view, which shares later edits with its mask. A move is a copy, which does not.
            source = self if func is Tensor.__getitem__ else _unedited_copy(self)
            derived.origin = (source, lambda values: func(values, *args, **kwargs))
        return derived


def _can_synchronize(values: Tensor) -> bool:
    if torch.compiler.is_compiling() or values.is_meta:
        return False
    return not (values.is_cuda and torch.cuda.is_current_stream_capturing())


def _sliced(mask: LazyMask, index: Any) -> LazyMask | None:
    """Handles `mask[:, :, a:b, c:d]` and equivalent indices lazily. Returns None for any other index."""
    spans = list(index) if isinstance(index, tuple) else [index]
    whole = [slice(None)] * 4
    spans = [*whole[: 5 - len(spans)], *spans[1:]] if spans and spans[0] is ... else spans + whole[len(spans) :]
    if len(spans) != 4 or not all(isinstance(span, slice) and span.step is None for span in spans):
        return None
    bounds = [span.indices(size)[:2] for span, size in zip(spans, mask.shape, strict=True)]
    shape = tuple(max(stop - start, 0) for start, stop in bounds)
    if shape[:2] != mask.shape[:2] or 0 in shape:
        return None
    if shape == mask.shape:
        return LazyMask.of(mask.pattern, shape, mask.dtype, mask.device)
    keep, diagonal, window, packed, _ = mask.pattern
    if packed is not None:
        keep, diagonal, window = mask.kept(), None, None
    for dim in (2, 3):
        if keep is not None and keep.shape[dim] != 1:
            keep = keep.narrow(dim, bounds[dim][0], shape[dim])
    if diagonal is not None:
        diagonal = diagonal + bounds[2][0] - bounds[3][0]
    return LazyMask.of(Pattern(keep, diagonal, window), shape, mask.dtype, mask.device)


def _moved(mask: LazyMask, *args: Any, **kwargs: Any) -> LazyMask | None:
    """Handles `mask.to(...)` lazily for floating dtypes. Models that span several devices or precisions call it."""
    before = torch.empty((0, 0, 0, 0), dtype=mask.dtype, device=mask.device)
    after = before.to(*args, **kwargs)
    if after is before:
        return mask
    keeps_meaning = after.dtype == before.dtype or (after.is_floating_point() and before.is_floating_point())
    if not keeps_meaning or kwargs.get("copy"):
        return None
    return LazyMask.of(mask.pattern.to(after.device), mask.shape, after.dtype, after.device)


def _unedited_copy(mask: LazyMask) -> LazyMask:
    """A copy that shares no materialised values with `mask` or its origins, and so sees none of their edits."""
    copy = LazyMask.of(mask.pattern, mask.shape, mask.dtype, mask.device)
    copy.origin = None if mask.origin is None else (_unedited_copy(mask.origin[0]), mask.origin[1])
    return copy


def _contiguous(mask: LazyMask, **options: Any) -> LazyMask | None:
    """An original mask is contiguous already. A derived one may need a copy, so it returns None to be materialised."""
    return mask if mask.origin is None and not options else None


_DERIVATIONS: dict[Any, Callable[..., LazyMask | None]] = {
    Tensor.__getitem__: _sliced,
    Tensor.to: _moved,
    Tensor.contiguous: _contiguous,
    Tensor.detach: lambda mask: mask,
}
"""The operations that can keep a mask lazy. A handler returns None if its arguments need the values after all."""
