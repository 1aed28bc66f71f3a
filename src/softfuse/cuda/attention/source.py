"""The translation unit of a call's attention kernels: its plan as C++ constants, followed by the headers."""

import functools

import torch

from softfuse.cuda import hopper
from softfuse.cuda.attention import tuning
from softfuse.cuda.attention.arguments import struct_of
from softfuse.cuda.attention.plan import Kernels, Pass
from softfuse.cuda.runtime.source import Source, declarations

OPTIONS = ("--fmad=false",)
"""Without contraction, the fast and the safe pass round alike, so a row that needed no repair keeps its bits."""
RESET, PLAN, MERGE = (f"softfuse_attention_{name}" for name in ("reset", "plan", "merge"))

_FLOAT8_TYPES = {torch.float8_e4m3fn: "Float8E4M3", torch.float8_e5m2: "Float8E5M2"}
_TUNED = ("MERGE_THREADS", "ITEMS_PER_BLOCK", "MIN_SPLIT_STEPS", "NARROW_ROWS", "NARROW_PERCENT", "MAX_BOX_ROWS")


def entry_point(each: Pass) -> str:
    return f"softfuse_attention_{each.name}"


@functools.cache
def source(kernels: Kernels) -> Source:
    compute = "Forward" if kernels.passes[0].name == "forward" else "Backward"
    widths = (kernels.dim, kernels.value_dim, *(each.tiling.block_n for each in kernels.passes))
    constants = {
        "DIM": kernels.dim,
        "VALUE_DIM": kernels.value_dim,
        "PASSES": len(kernels.passes),
        "SHARED_BYTES": hopper.SHARED_BYTES,
        "PRESCALED": kernels.prescaled,
        "SOFTCAP": kernels.softcap,
        "WINDOW": kernels.window,
        "GRAD_LSE": kernels.grad_lse,
        "SINKS": kernels.sinks is not None,
        "RAGGED": kernels.is_ragged,
        "PAGED": kernels.is_paged,
        "PACKS_HEADS": kernels.packs_heads,
        "KEY_SCALES": kernels.key_scales,
        **{name: getattr(tuning, name) for name in _TUNED},
    }
    headers = [compute.lower(), *["planner"] * kernels.is_ragged, *["merge"] * kernels.is_paged]
    lines = [
        *hopper.wgmma_definitions(kernels.dtype, widths),
        f"using Element = {hopper.C_TYPES[kernels.dtype]};",
        f"using Stored = {_FLOAT8_TYPES[kernels.float8] if kernels.float8 else 'Element'};",
        f"using Sink = {hopper.C_TYPES.get(kernels.sinks, 'float') if kernels.sinks else 'float'};",
        *declarations(constants),
        *(f'#include "attention/{header}.cuh"' for header in headers),
    ]
    for index, each in enumerate(kernels.passes):
        members = {name.upper(): value for name, value in each.tiling._asdict().items()}
        members |= {"BLOCK_M": each.tiling.block_m, "INDEX": index, "OWNS_KEYS": each.owns_keys}
        members |= {"GIVES_QK": bool(each.roles.result_qk), "GIVES_VO": bool(each.roles.result_vo)}
        lines += [f"struct Pass{index} {{", *declarations(members, prefix="  static "), "};"]
        lines.append(f"DEFINE_PASS({entry_point(each)}, Pass{index}, {compute})")
    return Source("\n".join(lines) + "\n" + struct_of(len(kernels.passes)).checks(), OPTIONS, hopper.TARGET)
