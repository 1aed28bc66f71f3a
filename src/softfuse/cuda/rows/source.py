"""The translation unit of a row kernel: its plan as C++ constants, followed by the headers that use them."""

import functools

import torch

from softfuse.core.operations import NAMED_ROLES, SWITCHES, Operation
from softfuse.cuda.rows import sampler
from softfuse.cuda.rows.arguments import struct_of
from softfuse.cuda.rows.plan import Kernel
from softfuse.cuda.rows.tuning import MAX_SHARED_TILES, PARTS_CHECKED
from softfuse.cuda.runtime.source import Source, declarations

OPTIONS = ("--fmad=false",)
"""Without contraction, a product is fused only where the source says fmaf. That keeps `(x - max) * scale` exact, and
keeps the kernels for different alignments in agreement to the last bit."""
C_TYPES = {torch.float16: "Half", torch.bfloat16: "BFloat16", torch.float32: "float"}
OTHER_TYPES = {torch.bool: "Bool", torch.int32: "int", torch.int64: "i64"}
"""The types of masks, lengths and tokens."""
_SAMPLER_OUTPUTS = ("drawn", "ids", "token_logprob", "rank")


def entry_points(kernel: Kernel) -> list[str]:
    """The names that a profiler shows, in launch order."""
    stem = f"softfuse_{kernel.operation.name}_{kernel.schedule.kind}"
    return [f"{stem}_{launch}" if kernel.schedule.split else stem for launch in kernel.launches]


@functools.cache
def source(kernel: Kernel) -> Source:
    operation, schedule = kernel.operation, kernel.schedule
    roles, switches = (_SAMPLER_OUTPUTS, (*SWITCHES, "filters", "adjusts")) if operation.samples else ((), SWITCHES)
    numbers = {
        "THREADS": schedule.threads,
        "LANES": schedule.lanes,
        "COLUMNS": schedule.columns,
        "CLUSTER": schedule.cluster,
        "CHUNK": kernel.chunk,
        "CHUNKS": schedule.chunks,
        "SURE_CHUNKS": kernel.sure_chunks,
        "READ_AHEAD": kernel.read_ahead.reach,
        "CACHED_VALUES": kernel.read_ahead.cached,
        "TRAIL": kernel.trail,
        "PARTS_CHECKED": PARTS_CHECKED,
        "RESIDENT": kernel.resident,
        "ROUNDS": operation.rounds,
        "STATE_BYTES": operation.state_bytes,
        "OPERANDS": operation.operands,
        "BATCH_DIMS": kernel.batch_dims,
        "MAX_SHARED_TILES": MAX_SHARED_TILES,
    }
    for role in (*NAMED_ROLES, *roles):
        numbers[role.upper()] = operation.roles.index(role) if role in operation.roles else -1
    flags = {"HEAD": kernel.head, "TAIL": kernel.tail, "SPLIT": schedule.split}
    flags |= {"KEEPS_LOGITS": kernel.keeps_logits, "TREE_SUMS": kernel.tree_sums, "COMPACT": kernel.compact}
    flags |= {name.upper(): name in operation.switches for name in switches}
    formula = f"{operation.name}(row)"
    if "transformed" in operation.switches:
        formula = f"with_transform(row, [](auto& row, auto transform) {{ {operation.name}(row, transform); }})"
    define = "DEFINE_TRAILING_KERNEL" if kernel.trail else "DEFINE_KERNEL"
    lines = [
        f"#define SOFTFUSE_CLUSTER {schedule.cluster}",
        '#include "base/ptx.cuh"',
        '#include "rows/config.cuh"',
        f"constexpr Hold HOLD = Hold::{schedule.hold};",
        *declarations(numbers | flags),
        *(
            f"template <> struct Operand<{i}> : OperandOf<{(C_TYPES | OTHER_TYPES)[dtype]}, Access::{access}> {{}};"
            for i, (dtype, access) in enumerate(kernel.operands)
        ),
        f"using RowInputs = Indices<{', '.join(map(str, range(operation.row_inputs)))}>;",
        f"using ReadAhead = Indices<{', '.join(map(str, kernel.read_ahead.inputs))}>;",
        *(sampler.DECLARATIONS if operation.samples else ()),
        f'#include "{"rows/trailing" if kernel.trail else _header(operation)}.cuh"',
        *(
            f"{define}({name}, {launch}, {formula})"
            for name, launch in zip(entry_points(kernel), kernel.launches, strict=True)
        ),
    ]
    return Source("\n".join(lines) + "\n" + struct_of(kernel).checks(), OPTIONS)


def _header(operation: Operation) -> str:
    if operation.samples:
        return "sampling/top_logprobs" if operation.name == "top_logprobs" else "sampling/sample"
    return "rows/divergence" if operation.compares else "rows/kernel"
