"""Which other lengths and strides of the keys a compiled forward pass can take, so that a KV cache may grow."""

import math
import operator
from collections.abc import Callable, Sequence

from torch import Tensor

from softfuse.core.attention import Attention, Keys
from softfuse.core.backend import Layouts
from softfuse.core.call import Tensors
from softfuse.triton.plan import Plan, length_class
from softfuse.triton.program import strides_of

Strides = dict[str, tuple[int, ...]]


class Growth:
    """Dense keys grow together with their values and their mask. Paged keys grow through a wider block table."""

    def __init__(self, call: Attention, operands: Tensors, plan: Plan) -> None:
        is_paged = call.keys is Keys.PAGED
        self.length: int = operands["table"].shape[1] if is_paged else operands["key"].shape[2]
        self.dims = {"table": -1} if is_paged else {"key": -2, "value": -2}
        if "mask" in operands and operands["mask"].shape[-1] == self.length:
            self.dims["mask"] = -1
        if call.wanted or self.length < 2:  # A dim of size 1 has no stride to follow.
            self.dims = {}
        (self._batch, _, self._queries, _), self._window = operands["query"].shape, call.window
        self._page = operands["key"].shape[2] if is_paged else 1
        self._may_scan_mask = plan.kind == "prefill" and "mask" in operands
        self._readers = [(role, dim, _stride_reader(operands[role])) for role, dim in self.dims.items()]
        self._signature = self._signature_of({role: strides_of(operands[role]) for role in self.dims}, self.length)

    def resized(self, layouts: Layouts) -> tuple[Strides, int] | None:
        """The strides by role, and the length. None if the operands disagree on it, or need another kernel."""
        if not layouts:
            return {}, self.length
        strides, lengths = {}, set()
        for (role, dim, read), (shape, given) in zip(self._readers, layouts, strict=True):
            strides[role] = read(given)
            lengths.add(shape[dim])
        length = lengths.pop()
        holds = not lengths and length > 1 and self._signature_of(strides, length) == self._signature
        return (strides, length) if holds else None

    def _signature_of(self, strides: Strides, length: int) -> object:
        """Triton specialises on whether an integer is 1, a multiple of 16, or past 32 bits. TMA needs alignment."""
        kind = length_class(self._batch, self._queries, length * self._page, self._window)
        classes = [n if n < 2 else (math.gcd(n, 16), n < 2**31) for each in strides.values() for n in each]
        return kind, classes, self._may_scan_mask and kind.scans_mask and length % 16 == 0


def _stride_reader(tensor: Tensor) -> Callable[[Sequence[int]], tuple[int, ...]]:
    """`strides_of`, for the strides of a resized `tensor`. Dims count from the last, as leading ones may be missing."""
    rank = tensor.dim()
    pick = operator.itemgetter(*[d - rank - 1 if stride else -1 for d, stride in enumerate(strides_of(tensor))])
    return lambda strides: pick((*strides, 0))
