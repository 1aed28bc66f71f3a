"""How the fused kernels take a call: in what blocks, with how much scratch, and in how many products."""

from typing import NamedTuple

import torch

from softfuse.core import blocking
from softfuse.core.blocking import Blocking, Limits
from softfuse.core.call import Tensors
from softfuse.core.lm_head import SLOPES_ALIGNMENT, Head, Sizes
from softfuse.cuda.lm_head import tuning
from softfuse.cuda.runtime.device import Device

ELEMENT_BYTES, SUM_BYTES = 2, 4


class Variant(NamedTuple):
    """The constants of kernels/lm_head/arguments.cuh."""

    dtype: torch.dtype
    softcap: bool = False
    bias: bool = False
    entropy: bool = False
    smooths: bool = False

    @property
    def tile_state_bytes(self) -> int:
        return 16 if self.entropy or self.smooths else 8


class Plan(NamedTuple):
    variant: Variant
    blocking: Blocking
    scratch_bytes: int
    """It includes any saved slopes."""
    products: int
    """In the forward pass and its backward pass together, if that has no gradient of the entropy."""
    clusters: int
    uses_slopes: bool
    """Whether this pass writes the slopes, if it is a forward pass, or reads them, if it is a backward pass."""
    is_invariant: bool
    sums_rows: int = 0
    """The rows of the sums for the input's gradient. Those beyond a chunk's are for splits."""
    kind: str = "fused"

    def __str__(self) -> str:
        how = "with saved slopes" if self.uses_slopes else f"in chunks of {self.blocking.rows:,} rows"
        return f"fused: {self.products} product{'s' * (self.products > 1)}, {how}"


def slopes_fit(call: Head, tensors: Tensors, ranks: int) -> bool:
    """Whether `max_memory` holds the slopes, and beside them either pass with all the rows as one chunk."""
    sizes = Sizes.of(tensors)
    tile_states = -(-sizes.classes // tuning.LOGITS.block_n) * 16
    per_row = sizes.features * (ELEMENT_BYTES + SUM_BYTES) + tile_states + tuning.COLUMN_STEP * ELEMENT_BYTES + 16
    bias_sums = sizes.classes * tuning.BIAS_FEATURES * SUM_BYTES if "linear_bias" in tensors else 0
    budget = blocking.budget_of(call, blocking.reserved_bytes(call._replace(keeps_slopes=True), tensors, ranks))
    return bool(sizes.rows * per_row + bias_sums <= budget)


def plan(call: Head, tensors: Tensors, device: Device, is_invariant: bool, ranks: int, uses_slopes: bool) -> Plan:
    sizes, options, clusters = Sizes.of(tensors), call.on_logits.options, device.multiprocessors // tuning.PAIR
    entropy = "grad_entropy" in tensors if call.is_backward else not call.on_logits.is_loss
    flags = (options.softcap is not None, "linear_bias" in tensors, entropy, options.label_smoothing != 0)
    variant = Variant(tensors["input"].dtype, *flags)
    forward, backward = (
        _forward_limits(sizes, variant),
        _backward_limits(call, sizes, clusters, is_invariant, uses_slopes),
    )
    reserved = blocking.reserved_bytes(call, tensors, ranks)
    least = max(0 if call.is_backward else forward.least(sizes), backward.least(sizes) if call.wanted else 0)
    budget = blocking.budget_of(call, reserved, least)

    chosen, products = Blocking(sizes.rows, sizes.classes), 1
    if call.wanted:
        chosen = blocking.choose(backward, sizes, call.wanted, budget)
        products += call.gradient_products + (0 if uses_slopes else len(chosen.sweeps(sizes.rows, call.wanted)))
    if not call.is_backward:
        later = backward.scratch(chosen) if call.wanted else 0
        if not uses_slopes:
            chosen = _forward_blocking(forward, sizes, min(budget, max(tuning.FORWARD_BYTES, forward.least(sizes))))
        scratch = reserved + max(forward.scratch(chosen), later)
        return Plan(variant, chosen, scratch, products, clusters, uses_slopes, is_invariant)

    scratch, row_bytes = backward.scratch(chosen), sizes.features * SUM_BYTES
    spare = min(min(budget - scratch, tuning.SPLIT_BYTES) // row_bytes, (tuning.MAX_SPLITS - 1) * chosen.rows)
    spare *= "input" in call.wanted and not is_invariant
    scratch += reserved + spare * row_bytes
    return Plan(variant, chosen, scratch, products, clusters, uses_slopes, is_invariant, chosen.rows + spare)


def has_chunk(wanted: tuple[str, ...], uses_slopes: bool) -> bool:
    """Whether a backward pass needs the input's rows: to compute the logits again, or for the head's gradient."""
    return not uses_slopes or "linear_weight" in wanted


def borrows_chunk(wanted: tuple[str, ...], chosen: Blocking, sizes: Sizes) -> bool:
    """Whether a backward pass keeps its chunk in the input's gradient, which nothing writes until the last kernel."""
    return "input" in wanted and chosen.rows >= sizes.rows


def _forward_limits(sizes: Sizes, variant: Variant) -> Limits:
    """A forward pass takes the whole vocabulary at once, since it stores only a state for each tile."""
    per_row = sizes.features * ELEMENT_BYTES + -(-sizes.classes // tuning.LOGITS.block_n) * variant.tile_state_bytes
    return Limits(lambda each: each.rows * per_row, [min(sizes.rows, tuning.PAIR_ROWS)], [sizes.classes])


def _forward_blocking(limits: Limits, sizes: Sizes, budget: int) -> Blocking:
    """The fewest chunks that fit, of about equal height."""
    most = budget // limits.scratch(Blocking(1, sizes.classes))
    if most >= sizes.rows:
        return Blocking(sizes.rows, sizes.classes)
    chunks = -(-sizes.rows // (most - most % tuning.PAIR_ROWS))
    return Blocking(blocking.round_up(-(-sizes.rows // chunks), tuning.PAIR_ROWS), sizes.classes)


def _backward_limits(call: Head, sizes: Sizes, clusters: int, is_invariant: bool, uses_slopes: bool) -> Limits:
    wanted, features = call.wanted, sizes.features
    per_row = ("input" in wanted) * features * SUM_BYTES
    per_row += ("linear_bias" in wanted) * tuning.BIAS_FEATURES * ELEMENT_BYTES

    def scratch(each: Blocking) -> int:
        gradient = 0 if uses_slopes else blocking.round_up(each.columns, SLOPES_ALIGNMENT) * ELEMENT_BYTES
        summed = ("linear_weight" in wanted and each.rows < sizes.rows) * features
        summed += ("linear_bias" in wanted) * tuning.BIAS_FEATURES
        chunk = (has_chunk(wanted, uses_slopes) and not borrows_chunk(wanted, each, sizes)) * features * ELEMENT_BYTES
        return each.rows * (per_row + chunk + gradient) + each.held_classes(sizes.classes) * summed * SUM_BYTES

    def slowdown(each: Blocking) -> float:
        """The head's product, which is one of three, idles in a slice's last wave."""
        tiles = -(-each.columns // tuning.PAIR_ROWS) * tuning.gradient_tiles(features)
        return 1 + ("linear_weight" in wanted) * (-tiles % clusters) / tiles / 3

    if uses_slopes:
        return Limits(scratch, [sizes.rows], [sizes.classes])
    # The input's gradient rounds between slices, so under `batch_invariant` their width must not depend on the rows.
    widths = [tuning.INVARIANT_COLUMNS] if is_invariant else blocking.multiples(sizes.classes, tuning.COLUMN_STEP)
    return Limits(scratch, blocking.halvings(sizes.rows, tuning.PAIR_ROWS), widths, tuning.MAX_BLOCK_LOGITS, slowdown)
