"""Which kernels serve an attention call, and on how many blocks. A pure function of shapes and of the device."""

from typing import NamedTuple

import torch

from softfuse.core.attention import FLOAT8, Attention, Keys, on_four_dims
from softfuse.core.call import Tensors
from softfuse.cuda import hopper
from softfuse.cuda.attention import tuning
from softfuse.cuda.attention.tuning import Tiling
from softfuse.cuda.runtime.device import WARP, Device


class Roles(NamedTuple):
    """The operand behind each of a pass's tensor maps. kernels/attention/arguments.cuh explains the names."""

    own_qk: str
    own_vo: str | None
    streamed_qk: str | None
    streamed_vo: str | None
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
    keys: Keys = Keys.DENSE
    float8: torch.dtype | None = None
    """The dtype of an 8-bit cache."""
    key_scales: bool = False

    @property
    def is_ragged(self) -> bool:
        """Whether the sequences have lengths of their own, which only the GPU knows."""
        return self.keys is not Keys.DENSE

    @property
    def is_paged(self) -> bool:
        return self.keys is Keys.PAGED

    @property
    def packs_heads(self) -> bool:
        return self.is_ragged and self.passes[0].name == "forward"


class Ragged(NamedTuple):
    """The bounds within which the GPU plans a ragged call. kernels/attention/agenda.cuh explains the terms."""

    sequences: int
    is_decode: bool
    """Whether each sequence has one query, because the call has no boundaries."""
    is_top_left: bool
    pack: int
    """How many query heads of a group share a tile."""
    tile_tokens: tuple[int, ...]
    """For each pass, the tokens in a tile of its own rows."""
    most_tiles: int
    """The most tiles that a pass can have in each head, if the boundaries do not fall."""
    slots: int
    """The room in a pass's agenda, which is that number and what split-KV can add to it."""
    part_rows: int
    """How many partial results split-KV may leave. It is 0 without split-KV."""

    @property
    def planner_warps(self) -> int:
        """A thread for each sequence, and for the tokens before and after them all, if a block can have so many."""
        return min(-(-(self.sequences + 2) // WARP), WARP)


class Plan(NamedTuple):
    kernels: Kernels
    items: tuple[int, ...]
    """For each pass, its tiles of own rows in all the heads. A ragged call may have more."""
    multiprocessors: int
    splits: int = 1
    """How many items share the query heads of one KV head in the keys pass. Each writes partial sums to scratch."""
    is_invariant: bool = False
    ragged: Ragged | None = None

    def roles(self, each: Pass) -> Roles:
        if self.splits == 1 or not each.owns_keys:
            return each.roles
        roles = each.roles
        return roles._replace(result_qk=roles.result_qk and "key_parts", result_vo=roles.result_vo and "value_parts")

    @property
    def kind(self) -> str:
        if self.kernels.passes[0].name != "forward":
            return "backward"
        return "decode" if self.ragged and self.ragged.is_decode else "prefill"

    @property
    def tiled(self) -> set[str | None]:
        """The roles that are moved in tiles, which needs rows that are contiguous and aligned."""
        return {role for each in self.kernels.passes for role in self.roles(each)}

    def mapped(self, each: Pass) -> Roles:
        """The role behind each of a pass's tensor maps that is used."""
        roles = self.roles(each)
        if self.ragged:
            roles = roles._replace(result_qk=None, result_vo=None, extra=None if each.owns_keys else roles.extra)
        return Roles(roles.own_qk, None, None, None, None, None, None) if self.kernels.is_paged else roles

    @property
    def claims_items(self) -> bool:
        """Whether some block takes more than one item, for which it needs a counter."""
        return not self.ragged and max(self.items) > self.multiprocessors

    def __str__(self) -> str:
        tiling, items = self.kernels.passes[0].tiling, self.items[0]
        if self.ragged:
            tiles = f"tiles of {self.ragged.tile_tokens[0]} queries in {self.ragged.pack} heads each"
            splits = ", with split-KV where it pays" if self.ragged.part_rows else ""
            where = f"planned on the GPU for {self.multiprocessors} persistent blocks"
            return f"{self.kind}: {tiles}, {where}, {tiling.block_n} keys at a time{splits}"
        tiles = f"{items:,} tiles of {tiling.block_m} queries on {min(items, self.multiprocessors)} persistent blocks"
        return f"{self.kind}: {tiles}, {tiling.block_n} keys at a time"


def plan(call: Attention, tensors: Tensors, device: Device, invariant: bool) -> Plan:
    """`tensors` must have the form that `by_heads` gives them."""
    query, is_backward = tensors["query"], bool(call.wanted)
    float8 = tensors["key"].dtype if tensors["key"].dtype in FLOAT8 else None
    dim, value_dim = (-(-tensors[role].shape[3] // hopper.SLICE) * hopper.SLICE for role in ("key", "value"))
    table = tuning.FLOAT8_FORWARD if float8 else tuning.PAGED_FORWARD if call.keys is Keys.PAGED else tuning.FORWARD
    first, *others = (Pass(*each) for each in tuning.tilings(is_backward, dim, value_dim, table).items())
    # The first pass of a backward pass always runs, because the others need its terms.
    wanted = {f"{role}_grad" for role in call.wanted}
    passes = (first, *(each for each in others if wanted & {each.roles.result_qk, each.roles.result_vo}))
    kernels = Kernels(
        passes,
        query.dtype,
        dim,
        value_dim,
        prescaled=not call.defers_scale(adds_mask="k_scale" in tensors),
        softcap=call.softcap is not None,
        window=call.window is not None and not is_backward,
        grad_lse="grad_lse" in tensors,
        sinks=tensors["sinks"].dtype if "sinks" in tensors and not is_backward else None,
        keys=call.keys,
        float8=float8,
        key_scales="k_scale" in tensors,
    )
    shapes = [(tensors[each.roles.own_qk].shape, each.tiling.block_m) for each in passes]
    items = [batch * heads * -(-rows // block_m) for (batch, heads, rows, _), block_m in shapes]
    splits = 1 if invariant or len(passes) == 1 else _splits(tensors, items[1], device)
    ragged = _ragged(call, kernels, tensors, device, invariant) if kernels.is_ragged else None
    counts = (items[0], *(count * splits for count in items[1:]))
    return Plan(kernels, counts, device.multiprocessors, splits, invariant, ragged)


def by_heads(call: Attention, tensors: Tensors) -> Tensors:
    """The operands as the kernels see them. The tokens of a ragged batch are one sequence, (1, heads, tokens, dim)."""
    if call.keys is not Keys.PAGED:
        return on_four_dims(tensors)
    return {role: x.transpose(0, 2) if role in ("query", "output", "lse") else x for role, x in tensors.items()}


def _ragged(call: Attention, kernels: Kernels, tensors: Tensors, device: Device, invariant: bool) -> Ragged:
    _, heads, tokens, _ = tensors["query"].shape
    is_decode = "cu_seq_q" not in tensors
    sequences = tokens if is_decode else tensors["cu_seq_q"].shape[0] - 1
    group, block_m = heads // tensors["key"].shape[1], kernels.passes[0].tiling.block_m
    most = block_m if kernels.is_paged else tuning.MAX_PACKED_HEADS if kernels.packs_heads else 1
    pack = max(n for n in range(1, most + 1) if group % n == 0)
    rows = [tensors[each.roles.own_qk].shape[2] for each in kernels.passes]
    tile_tokens = tuple(each.tiling.block_m // pack for each in kernels.passes)
    if kernels.packs_heads:  # TMA need not load more queries than a sequence can have.
        tile_tokens = (min(tile_tokens[0], 1 if is_decode else tokens),)
    # Each sequence may end in a partial tile, and so may the tokens before and after them all.
    most_tiles = max(count // each for count, each in zip(rows, tile_tokens, strict=True)) + sequences + 2
    unsplit = Ragged(sequences, is_decode, call.causal == "top_left", pack, tile_tokens, most_tiles, most_tiles, 0)
    if invariant or not kernels.is_paged:
        return unsplit
    # Split-KV adds at most `items` items, and at most as many again are split. The planner splits less if the parts of
    # all those would not fit. The small constants allow for its rounding.
    items = tuning.ITEMS_PER_BLOCK * device.multiprocessors
    part_rows = min((2 * items + 8) * tile_tokens[0] * pack, tuning.PART_TILES * device.multiprocessors * block_m)
    return unsplit._replace(slots=most_tiles + items * pack // heads + 2, part_rows=part_rows)


def _splits(tensors: Tensors, items: int, device: Device) -> int:
    """The fewest equal splits of a group that keep the SMs busy. They depend on the batch, and change the last bit."""
    _, heads, queries, _ = tensors["query"].shape
    group = heads // tensors["key"].shape[1]
    if group * queries < tuning.MIN_SPLIT_ROWS:
        return 1
    enough = tuning.MIN_ITEMS_PER_BLOCK * device.multiprocessors
    return next((n for n in range(1, group) if group % n == 0 and items * n >= enough), group)
