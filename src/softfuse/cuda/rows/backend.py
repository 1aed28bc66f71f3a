"""The CUDA backend of the row operations, losses, divergences and sampling: from a call to a runtime's program."""

import contextlib

import torch

from softfuse.core.backend import Prepared, Settings
from softfuse.core.call import Call, Tensors
from softfuse.core.errors import Unsupported
from softfuse.core.layout import lay_out_call
from softfuse.core.tensors import described
from softfuse.cuda.rows import arguments, sampler, source
from softfuse.cuda.rows.plan import Plan, plan
from softfuse.cuda.runtime import RUNTIMES, Runtime, runtime_of
from softfuse.cuda.runtime.program import ClusterTooLarge, KernelLaunch, Operand, Program

NAME = "cuda"


def serves(device_type: str, forced: bool) -> bool:
    return device_type in RUNTIMES


def unsupported_reason(call: Call, tensors: Tensors) -> str | None:
    rows = [tensors[role].dtype for role in ("input", "mask", "teacher") if role in tensors]
    for dtype in (*rows, call.dtype):
        if dtype not in source.C_TYPES and dtype != torch.bool:
            return f"there are no kernels for {dtype}"
    return call.options.float64_reason


def prepare(call: Call, operands: Tensors, settings: Settings) -> Prepared[Call]:
    if any(tensor.data_ptr() % tensor.itemsize for tensor in operands.values()):
        raise Unsupported("the tensor's address is not a multiple of its element size")
    operation, layout = lay_out_call(call, operands)
    runtime = runtime_of(operands["input"].device)
    while True:
        # The sampler cuts every row in the same places, so that no draw depends on a row's address.
        chosen = plan(operation, layout, runtime.device, settings.invariant or operation.samples, settings.schedule)
        if not any(operands[role].numel() for role in operation.outputs):
            return Prepared(chosen, operation.roles, lambda call, layouts: lambda *addresses: None)
        with contextlib.suppress(ClusterTooLarge):  # The device now has a lower limit to plan with.
            return _load(runtime, chosen, call, operands)


def _load(runtime: Runtime, chosen: Plan, call: Call, operands: Tensors) -> Prepared[Call]:
    operation, size = chosen.kernel.operation, chosen.scratch_bytes
    # Each call takes its own scratch from torch's allocator, which knows about streams and graphs.
    scratch = {"partials": torch.empty(size, dtype=torch.uint8, device="meta")} if size else {}
    roles = (*dict(chosen.optional), *operation.roles)
    memory = [Operand("output" if role in operation.outputs else "input", described(operands[role])) for role in roles]
    memory += [Operand("scratch", layout) for layout in scratch.values()]
    struct = arguments.struct_of(chosen.kernel)
    roles = (*roles, *scratch)
    fields = (*(sampler.ROLES if operation.samples else ()), *operation.roles, *scratch)
    pointed = tuple(roles.index(role) if role in roles else None for role in fields)
    launcher = runtime.load(Program(source.source(chosen.kernel), launches_of(chosen), struct, tuple(memory), pointed))
    pack = arguments.packer(chosen, struct, call.options)
    return Prepared(chosen, roles, lambda call, layouts: launcher(pack(call)), scratch, epilogue=sampler.epilogue(call))


def launches_of(chosen: Plan) -> tuple[KernelLaunch, ...]:
    kernel, operation, schedule = chosen.kernel, chosen.kernel.operation, chosen.kernel.schedule
    # Programmatic dependent launch saves 0.8 µs in a stream and costs 0.2 µs in a CUDA graph, so it is for the default
    # stream, which is never captured. It gains in a graph too if the previous kernel triggers it early, as a loss and
    # each launch of a split row do.
    return tuple(
        KernelLaunch(
            entry,
            blocks,
            schedule.threads,
            chosen.shared_bytes,
            schedule.cluster,
            dependent="always" if step > 0 or operation.of_losses else "default_stream",
        )
        for step, (entry, blocks) in enumerate(zip(source.entry_points(kernel), chosen.grids, strict=True))
    )
