"""Which other lengths and strides of the keys a compiled forward pass can take, so that a KV cache may grow."""

import math

from softfuse.core.attention import Attention, Keys
from softfuse.core.backend import Layouts
from softfuse.core.call import Tensors
from softfuse.triton.plan import Plan, length_class, query_counts
from softfuse.triton.program import strides_of, view_strides

Strides = dict[str, tuple[int, ...]]


class Growth:
    """Dense keys grow together with their values and their mask. Paged keys grow through a wider block table."""

    def __init__(self, call: Attention, operands: Tensors, plan: Plan) -> None:
        is_paged = call.keys is Keys.PAGED
        self.length: int = operands["table"].shape[1] if is_paged else operands["key"].shape[2]
        self.dims = {"table": -1} if is_paged else {"key": -2, "value": -2}
        if "mask" in operands and operands["mask"].shape[-1] == self.length:
            self.dims["mask"] = -1
        if call.wanted or call.keys is Keys.PACKED or self.length < 2:  # A dim of size 1 has no stride to follow.
            self.dims = {}
        (self._batch, self._queries), self._window = query_counts(operands), call.window
        self._page = operands["key"].shape[2] if is_paged else 1
        self._may_scan_mask = plan.kind == "prefill" and "mask" in operands
        self._resizable = [(role, dim, operands[role].dim()) for role, dim in self.dims.items()]
        self._signature = self._signature_of({role: strides_of(operands[role]) for role in self.dims}, self.length)

    def resized(self, layouts: Layouts) -> tuple[Strides, int] | None:
        """The strides by role, and the length. None if the operands disagree on it, or need another kernel."""
        if not layouts:
            return {}, self.length
        strides, lengths = {}, set()
        for (role, dim, rank), (shape, given) in zip(self._resizable, layouts, strict=True):
            strides[role] = view_strides(shape, given, rank)
            lengths.add(shape[dim])
        length = lengths.pop()
        holds = not lengths and length > 1 and self._signature_of(strides, length) == self._signature
        return (strides, length) if holds else None

    def _signature_of(self, strides: Strides, length: int) -> object:
        """A value that is equal for two layouts only if the same compiled kernels serve both.

        Triton specialises on whether an integer is 1, a multiple of 16, or past 32 bits. TMA needs aligned strides, and
        the plan depends on which strides are 0.
        """
        kind = length_class(self._batch, self._queries, length * self._page, self._window)
        classes = [n if n < 2 else (math.gcd(n, 16), n < 2**31) for each in strides.values() for n in each]
        return kind, classes, self._may_scan_mask and kind.scans_mask and length % 16 == 0
