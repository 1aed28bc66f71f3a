"""The Triton backend of attention and of its merge: from a call to a compiled program."""

import importlib
from collections.abc import Hashable
from functools import partial

import torch

from softfuse.core.attention import (
    FLOAT8,
    Attention,
    Keys,
    Merge,
    has_additive_mask,
    laid_out_as,
    on_four_dims,
    write_sinks_gradient,
)
from softfuse.core.backend import Launch, Layouts, Prepared, Settings
from softfuse.core.call import Tensors
from softfuse.core.errors import Unavailable, Unsupported
from softfuse.core.memo import Memo
from softfuse.core.tensors import described
from softfuse.triton import tuning
from softfuse.triton.growth import Growth
from softfuse.triton.plan import MAX_LENGTH, key_count, length_class, plan, plan_merge, query_counts
from softfuse.triton.program import Program
from softfuse.triton.tuning import Card

NAME = "triton"
DTYPES = (torch.float16, torch.bfloat16, torch.float32)
MAX_MERGED_DIM = 4096
MEANS = 2
"""Which line of "terms" holds each query's mean gradient. See kernels/backward.py."""
INTERPRETED = Card(multiprocessors=8, is_hopper=True)

_cards: Memo[Card] = Memo()
_failures: dict[Hashable, str] = {}
"""Why Triton could not compile a kind of kernel. Calls of other lengths would fail too, and take seconds to."""


def serves(device_type: str, forced: bool) -> bool:
    """Triton's interpreter, which takes CPU tensors, is too slow to be chosen unless it is forced."""
    return device_type == "cuda" or (forced and device_type == "cpu")


def unsupported_reason(call: Attention | Merge, tensors: Tensors) -> str | None:
    if "mask" in call.wanted or ("mask" in tensors and tensors["mask"].requires_grad and torch.is_grad_enabled()):
        return "no kernel gives the gradient of a mask"
    if isinstance(call, Attention) and call.dropout:
        return "no kernel has dropout"
    is_paged = isinstance(call, Attention) and call.keys is Keys.PAGED
    for role, tensor in tensors.items():
        is_float8_cache = is_paged and role in ("key", "value") and tensor.dtype in FLOAT8
        if tensor.is_floating_point() and tensor.dtype not in DTYPES and not is_float8_cache:
            return f"there are no kernels for {tensor.dtype}"
    return None


def prepare(call: Attention | Merge, operands: Tensors, settings: Settings) -> Prepared[Attention | Merge]:
    first, cache = next(iter(operands.values())), operands["key"].dtype if "key" in operands else None
    kind = (call.name, bool(call.wanted), first.device, first.dtype, first.shape[-1], cache, "cu_seq_q" in operands)
    if kind in _failures:
        raise Unavailable(_failures[kind])
    try:
        if isinstance(call, Merge):
            return _prepare_merge(operands)
        return _prepare_attention(call, on_four_dims(operands), settings.invariant)  # type: ignore[return-value]
    except Unavailable as error:
        _failures[kind] = str(error)
        raise


def forget() -> None:
    _failures.clear()


def _prepare_merge(operands: Tensors) -> Prepared[Attention | Merge]:
    outputs = operands["output0"]
    _check_limits(outputs.shape[-1], MAX_MERGED_DIM, outputs.shape[2] * outputs.shape[3])
    chosen = plan_merge(operands, _open(outputs.device))
    from softfuse.triton.launches import merge_launch

    program = Program(operands, [merge_launch(operands, chosen)], 0, None)
    return Prepared(chosen, program.roles, lambda call, layouts: program.bind({}, 0, None))


def _prepare_attention(call: Attention, operands: Tensors, invariant: bool) -> Prepared[Attention]:
    (batch, queries), keys, dim = query_counts(operands), key_count(call, operands), operands["query"].shape[3]
    _check_limits(
        max(dim, operands["value"].shape[3]), tuning.MAX_DIM, max(queries, keys, batch if "cu_seq_q" in operands else 0)
    )
    length = length_class(batch, queries, keys, call.window)
    chosen = plan(call, operands, length, _open(operands["query"].device), invariant)
    from softfuse.triton.launches import Builder

    # The backward kernels write all three gradients, wanted or not.
    unwanted = [role for role in ("query", "key", "value") if call.wanted and role not in call.wanted]
    scratch = {f"{role}_grad": laid_out_as(described(operands[role]), operands[role].shape[3]) for role in unwanted}
    built = Builder(call, operands | scratch, chosen, length)
    scratch |= built.scratch
    growth, adds_mask = Growth(call, operands, chosen), has_additive_mask(operands)
    program = Program(operands | scratch, built.launches, growth.length, call.scaling(dim, adds_mask))

    def bind(call: Attention, layouts: Layouts) -> Launch | None:
        resized = growth.resized(layouts)
        return resized and program.bind(*resized, call.scaling(dim, adds_mask), float(call.v_scale))

    epilogue = partial(write_sinks_gradient, MEANS) if "sinks" in call.wanted else None
    return Prepared(chosen, program.roles, bind, scratch, growth.dims, epilogue)


def _check_limits(dim: int, max_dim: int, length: int) -> None:
    if dim > max_dim:
        raise Unsupported(f"the kernels take head dims up to {max_dim}, not {dim}")
    if length > MAX_LENGTH:
        raise Unsupported(f"the kernels take up to {MAX_LENGTH:,} tokens, not {length:,}")


def _open(device: torch.device) -> Card:
    return _cards.get(device, lambda: _describe(device))


def _describe(device: torch.device) -> Card:
    if device.type == "cuda":
        properties = torch.cuda.get_device_properties(device)
        if torch.version.hip:
            raise Unsupported("there are no kernels for AMD GPUs")
        if properties.major < 8:
            found = (properties.major, properties.minor)
            raise Unsupported(f"the kernels need compute capability 8.0, and {properties.name} has {found}")
    try:
        triton = importlib.import_module("triton")
        if device.type == "cuda":
            triton.runtime.driver.active.get_current_target()  # Builds Triton's launcher, with a C compiler.
    except Exception as error:  # Import and build errors differ from version to version.
        cause = str(error).partition("\n")[0]
        raise Unavailable(
            f"Triton cannot be loaded ({cause}); it needs `pip install triton` (on Windows, `triton-windows`)"
            " and a C compiler"
        ) from error
    if device.type == "cuda":
        return Card(properties.multi_processor_count, properties.major == 9, 10 * properties.major + properties.minor)
    if not triton.knobs.runtime.interpret:
        raise Unsupported("cpu tensors need TRITON_INTERPRET=1")
    return INTERPRETED
