"""The CPU backend of the row operations, the losses and sampling: from a call to a program for torch's threads."""

import torch

from softfuse.core.backend import Launch, Layouts, Prepared, Settings
from softfuse.core.call import Call, Options, Tensors
from softfuse.core.errors import Unsupported
from softfuse.core.layout import Layout, lay_out_call
from softfuse.core.operations import Operation
from softfuse.cpu import memory, routines
from softfuse.cpu.plan import plan
from softfuse.cpu.program import Program

NAME = "cpu"
DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def serves(device_type: str, forced: bool) -> bool:
    return device_type == "cpu"


def unsupported_reason(call: Call, tensors: Tensors) -> str | None:
    input, mask = tensors["input"], tensors.get("mask")
    if call.name in ("sampling_probs", "top_logprobs") or "teacher" in tensors:
        return f"there is no CPU kernel for {call.name}"
    if call.name == "sample" and call.request.adjusts(tensors):
        return "the CPU kernel takes no softcap, bias, penalty or allowed"
    if input.dtype not in DTYPES or (input.dtype == torch.float64 and call.name == "sample"):
        return f"there are no kernels for {input.dtype}"
    if mask is not None and mask.dtype == torch.float64 != input.dtype:
        return f"there are no kernels for a mask of {mask.dtype} on {input.dtype}"
    return call.options.float64_reason


def prepare(call: Call, operands: Tensors, settings: Settings) -> Prepared[Call]:
    operation, layout = lay_out_call(call, operands)
    # The sampler cuts every row in the same places, so that no draw depends on a row's address.
    program = program_for(operation, layout, call.options, settings.invariant or operation.samples)
    size = operands["output"].nbytes
    wants_huge_pages = operands["output"].is_meta and size >= memory.HUGE_RESULT

    def bind(call: Call, layouts: Layouts) -> Launch:
        run = program.bind(call.options, call.request)

        def on_huge_pages(*addresses: int) -> None:
            memory.ask_for_huge_pages(addresses[-1], size)
            run(*addresses)

        return on_huge_pages if wants_huge_pages else run if size else lambda *addresses: None

    return Prepared(program.plan, program.roles, bind)


def program_for(operation: Operation, layout: Layout, options: Options, invariant: bool) -> Program:
    """Raises `Unsupported` if no kernel can serve."""
    dtypes = {operand.dtype for operand in layout.operands}
    if torch.float64 in dtypes and layout.operands[-1].dtype != torch.float64:
        raise Unsupported("there are no kernels that narrow float64")
    if torch.float16 in dtypes and not routines.converts_float16():
        raise Unsupported("this processor has no instructions for float16")
    return Program(plan(operation, layout, invariant), options)
