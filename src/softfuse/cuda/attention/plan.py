"""Which kernels serve an attention call, and on how many blocks. A pure function of shapes and of the device."""

from typing import NamedTuple

import torch

from softfuse.core.attention import Attention
from softfuse.core.call import Tensors
from softfuse.cuda import hopper
from softfuse.cuda.attention import tuning
from softfuse.cuda.attention.tuning import Tiling
from softfuse.cuda.runtime.device import Device


class Roles(NamedTuple):
    """The operand behind each of a pass's tensor maps. kernels/attention/arguments.cuh explains the names."""

    own_qk: str
    own_vo: str | None
    streamed_qk: str
    streamed_vo: str
    result_qk: str | None
    result_vo: str | None
    extra: str | None


ROLES = {
    "forward": Roles("query", None, "key", "value", None, "output", None),
    "dq": Roles("query", "grad", "key", "value", "query_grad", None, "output"),
    "dkv": Roles("key", "value", "query", "grad", "key_grad", "value_grad", "terms"),
    "dk": Roles("key", "value", "query", "grad", "key_grad", None, "terms"),
    "dv": Roles("key", None, "query", "grad", None, "value_grad", "terms"),
}


class Pass(NamedTuple):
    name: str
    tiling: Tiling

    @property
    def roles(self) -> Roles:
        return ROLES[self.name]

    @property
    def owns_keys(self) -> bool:
        return self.roles.own_qk == "key"


class Kernels(NamedTuple):
    """All that is compiled in. No length, stride or head count is, nor whether the call is causal."""

    passes: tuple[Pass, ...]
    dtype: torch.dtype
    dim: int
    value_dim: int
    """Both dims are rounded up to a whole number of wgmma slices."""
    prescaled: bool = False
    softcap: bool = False
    window: bool = False
    grad_lse: bool = False
    sinks: torch.dtype | None = None


class Plan(NamedTuple):
    kernels: Kernels
    items: tuple[int, ...]
    """For each pass, its tiles of own rows in all the heads."""
    multiprocessors: int
    splits: int = 1
    """How many items share the query heads of one KV head in the keys pass. Each writes partial sums to scratch."""
    is_invariant: bool = False

    def roles(self, each: Pass) -> Roles:
        if self.splits == 1 or not each.owns_keys:
            return each.roles
        roles = each.roles
        return roles._replace(result_qk=roles.result_qk and "key_parts", result_vo=roles.result_vo and "value_parts")

    @property
    def kind(self) -> str:
        return "prefill" if self.kernels.passes[0].name == "forward" else "backward"

    @property
    def mapped(self) -> tuple[str | None, ...]:
        """The role behind each tensor map of the argument struct."""
        return tuple(role for each in self.kernels.passes for role in self.roles(each))

    @property
    def claims_items(self) -> bool:
        """Whether some block takes more than one item, for which it needs a counter."""
        return max(self.items) > self.multiprocessors

    def __str__(self) -> str:
        tiling, items = self.kernels.passes[0].tiling, self.items[0]
        tiles = f"{items:,} tiles of {tiling.block_m} queries on {min(items, self.multiprocessors)} persistent blocks"
        return f"{self.kind}: {tiles}, {tiling.block_n} keys at a time"


def plan(call: Attention, tensors: Tensors, device: Device, invariant: bool) -> Plan:
    query, is_backward = tensors["query"], bool(call.wanted)
    dim, value_dim = (-(-tensors[role].shape[3] // hopper.SLICE) * hopper.SLICE for role in ("key", "value"))
    first, *others = (Pass(*each) for each in tuning.tilings(is_backward, dim, value_dim).items())
    # The first pass of a backward pass always runs, because the others need its terms.
    wanted = {f"{role}_grad" for role in call.wanted}
    passes = (first, *(each for each in others if wanted & {each.roles.result_qk, each.roles.result_vo}))
    kernels = Kernels(
        passes,
        query.dtype,
        dim,
        value_dim,
        prescaled=not call.defers_scale(adds_mask=False),
        softcap=call.softcap is not None,
        window=call.window is not None and not is_backward,
        grad_lse="grad_lse" in tensors,
        sinks=tensors["sinks"].dtype if "sinks" in tensors and not is_backward else None,
    )
    shapes = [(tensors[each.roles.own_qk].shape, each.tiling.block_m) for each in passes]
    items = [batch * heads * -(-rows // block_m) for (batch, heads, rows, _), block_m in shapes]
    splits = 1 if invariant or len(passes) == 1 else _splits(tensors, items[1], device)
    return Plan(
        kernels, (items[0], *(count * splits for count in items[1:])), device.multiprocessors, splits, invariant
    )


def _splits(tensors: Tensors, items: int, device: Device) -> int:
    """The fewest equal splits of a group that keep the SMs busy. They depend on the batch, and change the last bit."""
    _, heads, queries, _ = tensors["query"].shape
    group = heads // tensors["key"].shape[1]
    if group * queries < tuning.MIN_SPLIT_ROWS:
        return 1
    enough = tuning.MIN_ITEMS_PER_BLOCK * device.multiprocessors
    return next((n for n in range(1, group) if group % n == 0 and items * n >= enough), group)
