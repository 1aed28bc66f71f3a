"""The two things that cross from Python to CUDA C++: a kernel's constants, and its arguments."""

import functools
import struct
from importlib import resources

import torch

from softfuse.cuda.plan import Kernel, Plan
from softfuse.cuda.tuning import MAX_SHARED_TILES

C_TYPES = {torch.float16: "Half", torch.bfloat16: "BFloat16", torch.float32: "float"}


@functools.cache
def headers(package: str = "softfuse.cuda") -> dict[str, str]:
    files = sorted(resources.files(package).joinpath("kernels").iterdir(), key=lambda file: file.name)
    return {file.name: file.read_text(encoding="utf-8") for file in files if file.name.endswith(".cuh")}


def entry_points(kernel: Kernel) -> list[str]:
    """The names that a profiler shows, in launch order."""
    stem = f"softfuse_{kernel.operation.name}_{kernel.schedule.kind}"
    return [f"{stem}_{launch}" if kernel.schedule.split else stem for launch in kernel.launches]


def source(kernel: Kernel) -> str:
    operation, schedule = kernel.operation, kernel.schedule
    numbers = {
        "THREADS": schedule.threads,
        "LANES": schedule.lanes,
        "COLUMNS": schedule.columns,
        "CLUSTER": schedule.cluster,
        "CHUNK": kernel.chunk,
        "CHUNKS": schedule.chunks,
        "RESIDENT": kernel.resident,
        "ROUNDS": operation.rounds,
        "STATE_BYTES": operation.state_bytes,
        "OPERANDS": operation.operands,
        "BATCH_DIMS": kernel.batch_dims,
        "MAX_SHARED_TILES": MAX_SHARED_TILES,
    }
    flags = {"HEAD": kernel.head, "TAIL": kernel.tail, "SPLIT": schedule.split}
    lines = [
        f"#define SOFTFUSE_CLUSTER {schedule.cluster}",
        '#include "ptx.cuh"',
        '#include "config.cuh"',
        f"constexpr Hold HOLD = Hold::{schedule.hold};",
        *(f"constexpr int {name} = {value};" for name, value in numbers.items()),
        *(f"constexpr bool {name} = {str(value).lower()};" for name, value in flags.items()),
        *(
            f"template <> struct Operand<{i}> : OperandOf<{C_TYPES[dtype]}, Access::{access}> {{}};"
            for i, (dtype, access) in enumerate(kernel.operands)
        ),
        f"using RowInputs = Indices<{', '.join(map(str, range(operation.row_inputs)))}>;",
        '#include "kernel.cuh"',
        *(
            f"DEFINE_KERNEL({name}, {operation.name}, {launch})"
            for name, launch in zip(entry_points(kernel), kernel.launches, strict=True)
        ),
    ]
    return "\n".join(lines) + "\n"


def arguments(plan: Plan, eps: float) -> tuple[struct.Struct, bytes]:
    """`Arguments` of kernels/place.cuh: a format for (*operand addresses, scratch address, rest), and that rest."""
    layout = plan.layout
    numbers = [
        layout.rows,
        layout.width,
        plan.share,
        *layout.batch,
        *(stride for operand in layout.operands for stride in operand.strides),
        *(operand.step for operand in layout.operands),
    ]
    rest = struct.pack(f"={len(numbers)}qIf", *numbers, plan.parts, eps)
    return struct.Struct(f"={len(layout.operands) + 1}Q{len(rest)}s"), rest
