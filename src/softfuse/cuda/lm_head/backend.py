"""Which calls of the LM head the fused kernels serve, and how one is prepared."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from softfuse.core.backend import Settings
from softfuse.core.call import Tensors
from softfuse.core.errors import Unsupported
from softfuse.core.lm_head import Head, Pass, Sizes
from softfuse.cuda import hopper
from softfuse.cuda.lm_head import arguments, source
from softfuse.cuda.lm_head.launches import Launches
from softfuse.cuda.lm_head.passes import Fused
from softfuse.cuda.lm_head.plan import Plan, plan, slopes_fit
from softfuse.cuda.runtime import runtime_of, tensor_maps

FEATURES_MULTIPLE = 8
MAX_SIZE = 2**30
"""Up to this many rows, classes and features, their indices stay within 32 bits."""


def prepare(
    call: Head, operands: Tensors, settings: Settings, ranks: int
) -> tuple[Plan, Callable[[Head, Tensors], Pass]]:
    """The plan, and what starts a pass. Raises `Unsupported` if the kernels cannot serve."""
    runtime, sizes = runtime_of(operands["input"].device), Sizes.of(operands)
    hopper.check_device(runtime.device)
    if reason := _unsupported_reason(operands):
        raise Unsupported(reason)
    if not is_aligned(operands["linear_weight"]):
        raise Unsupported(f"TMA needs linear_weight to start at a multiple of {tensor_maps.ALIGNMENT} bytes")
    uses_slopes = call.keeps_slopes and "grad_entropy" not in operands and _is_addressable(operands["slopes"])
    chosen = plan(call, operands, runtime.device, settings.invariant, ranks, uses_slopes)
    launches = Launches(runtime, chosen, sizes.features)
    launches.compile("gather", *source.products_of(call, chosen, sizes.rows))
    return chosen, partial(Fused, chosen, launches, arguments.packers(chosen, call, operands))


def keeps_slopes(call: Head, tensors: Tensors, ranks: int) -> bool:
    """Whether the fused kernels could save this call's slopes. Dynamo must be able to trace this."""
    options = call.on_logits.options
    # Smoothing adds a term to every slope. Under a softcap that term needs the logits, which are gone by then.
    has_slopes = tensors["token"].shape[1] == 1 and not (options.label_smoothing and options.softcap)
    is_served = hopper.is_hopper(tensors["input"].device) and not _unsupported_reason(tensors)
    return has_slopes and is_served and slopes_fit(call, tensors, ranks)


def is_aligned(tensor: Tensor) -> bool:
    return tensor.data_ptr() % tensor_maps.ALIGNMENT == 0


def _unsupported_reason(tensors: Tensors) -> str | None:
    weight, sizes = tensors["linear_weight"], Sizes.of(tensors)
    if weight.dtype not in hopper.C_TYPES:
        return f"there are no fused kernels for {weight.dtype}"
    if not all(0 < size <= MAX_SIZE for size in sizes):
        return f"the fused kernels take from 1 to {MAX_SIZE:,} rows, features, classes and tokens in a row"
    if sizes.features % FEATURES_MULTIPLE:
        return f"TMA needs a multiple of {FEATURES_MULTIPLE} features"
    if weight.stride(1) != 1 or weight.stride(0) % FEATURES_MULTIPLE:
        return f"TMA needs linear_weight in contiguous rows, a multiple of {tensor_maps.ALIGNMENT} bytes apart"
    return None


def _is_addressable(slopes: Tensor) -> bool:
    """Whether TMA can read the slopes. A hook for saved tensors may have moved them."""
    return slopes.is_contiguous() and is_aligned(slopes)
