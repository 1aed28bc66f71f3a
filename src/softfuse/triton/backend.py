"""The front door of the attention kernels: whether they can serve, and running them."""

import importlib

import torch
from torch import Tensor

from softfuse.core.attention import RESULTS, Attending, empty_results
from softfuse.core.call import Tensors
from softfuse.core.errors import Unavailable, Unsupported
from softfuse.core.memo import Memo
from softfuse.triton import tuning
from softfuse.triton.arguments import Operand
from softfuse.triton.plan import Plan, cdiv, plan
from softfuse.triton.program import Program
from softfuse.triton.tuning import Card

DTYPES = (torch.float16, torch.bfloat16, torch.float32)
MAX_LENGTH = 2**29
"""Sums of positions stay within 32 bits."""
MAX_MERGED_DIM = 4096
INTERPRETED = Card(multiprocessors=8, is_hopper=True)

_cards: Memo[Card] = Memo()
_programs: Memo[Program] = Memo()
_failures: dict[tuple[object, ...], str] = {}
"""Why Triton could not compile, by `_family`."""


def objection(call: Attending, tensors: Tensors, forced: bool) -> str | None:
    """Why no kernel serves, as far as that is known without opening the device. Triton's interpreter must be forced."""
    first = next(iter(tensors.values()))
    if call.dropout:
        return "no kernel has dropout"
    if first.device.type != "cuda" and not (forced and first.device.type == "cpu"):
        return f"there are no kernels for {first.device.type} tensors"
    for tensor in tensors.values():
        if tensor.is_floating_point() and tensor.dtype not in DTYPES:
            return f"there are no kernels for {tensor.dtype}"
    return None


def prepare(call: Attending, tensors: Tensors, invariant: bool) -> Plan:
    """Raises `Unsupported` if no kernel can serve."""
    first = next(iter(tensors.values()))
    if call.name == "merge_attention":
        dim, limit, length = first.shape[-1], MAX_MERGED_DIM, first.shape[2] * first.shape[3]
    else:
        key, pages = tensors["key"], tensors["table"].shape[1] if "table" in tensors else 1
        dim, limit = max(key.shape[3], tensors["value"].shape[3]), tuning.MAX_DIM
        length = max(first.shape[2], key.shape[2] * pages)
    if dim > limit:
        raise Unsupported(f"the kernels take head dims up to {limit}, not {dim}")
    if length > MAX_LENGTH:
        raise Unsupported(f"the kernels take up to {MAX_LENGTH:,} tokens, not {length:,}")
    if _failures and (failure := _failures.get(_family(call, tensors))):
        raise Unavailable(failure)
    return plan(call, tensors, _open(first.device), invariant)


def run(call: Attending, tensors: Tensors, chosen: Plan, out: Tensor | None = None) -> list[Tensor]:
    """Raises `Unavailable` if Triton cannot compile. From then on, `prepare` refuses such calls."""
    try:
        return _gradients(call, tensors, chosen) if chosen.kind == "backward" else _results(call, tensors, chosen, out)
    except Unavailable as error:
        _failures[_family(call, tensors)] = str(error)
        raise


def program(call: Attending, operands: Tensors, chosen: Plan) -> Program:
    """The operands are the inputs and the results."""
    device = operands["output"].device
    key = (call, chosen, device, *((r, t.dtype, t.shape, t.stride(), t.data_ptr() % 16) for r, t in operands.items()))

    def make() -> Program:
        from softfuse.triton.launches import Builder

        built = Builder(call, {role: Operand.of(tensor) for role, tensor in operands.items()}, chosen)
        return Program(built.operands, built.scratch, built.launches, device)

    return _programs.get(key, make)


def forget() -> None:
    _programs.clear()
    _failures.clear()


def _family(call: Attending, tensors: Tensors) -> tuple[object, ...]:
    """The same for a forward pass and its backward pass, whose kernel cannot follow the reference's forward pass."""
    first = next(iter(tensors.values()))
    return call.name, first.device, first.dtype, first.shape[-1]


def _results(call: Attending, tensors: Tensors, chosen: Plan, out: Tensor | None) -> list[Tensor]:
    results = empty_results(call, tensors)
    results[0] = results[0] if out is None else out
    operands = tensors | dict(zip(RESULTS, results, strict=False))
    launches = program(call, operands, chosen)
    if out is None or launches.is_compiled or out.data_ptr() != tensors["query"].data_ptr():
        launches(operands)
        return results
    query = out.clone()  # One launch may overwrite the query, and the next one then fail to compile.
    try:
        launches(operands)
    except Unavailable:
        out.copy_(query)
        raise
    return results


def _gradients(call: Attending, tensors: Tensors, chosen: Plan) -> list[Tensor]:
    roles, lse, grad = ("query", "key", "value"), tensors["lse"], tensors["grad"]
    found = dict(zip(roles, empty_results(call._replace(wanted=" ".join(roles)), tensors), strict=True))
    queries = lse.shape[2]
    terms = lse.new_empty((*lse.shape[:2], 3, cdiv(queries, tuning.TERMS_PADDING) * tuning.TERMS_PADDING))
    operands = tensors | {f"{role}_grad": result for role, result in found.items()} | {"terms": terms}
    if grad.stride(-1) != 1:  # As from `output.sum()`. Every tile of keys would read it a value at a time.
        operands["grad"] = grad.contiguous()
    program(call, operands, chosen)(operands)
    if "sinks" in call.wanted:
        sinks = tensors["sinks"]
        shares = torch.exp(sinks[:, None] - lse).masked_fill(lse.isneginf(), 0.0)
        found["sinks"] = -(shares * terms[:, :, 2, :queries]).sum((0, 2)).to(sinks.dtype)
    return [found[role] for role in call.wanted.split()]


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
        return Card(properties.multi_processor_count, properties.major == 9)
    if not triton.knobs.runtime.interpret:
        raise Unsupported("cpu tensors need TRITON_INTERPRET=1")
    return INTERPRETED
