"""The two things that cross from Python to CUDA C++: a kernel's constants, and its arguments."""

import functools
import struct
from importlib import resources

import torch

from softfuse.core.call import Options
from softfuse.core.operations import NAMED_ROLES, SAMPLING_ROLES, SWITCHES
from softfuse.cuda.rows.plan import Kernel, Plan
from softfuse.cuda.rows.tuning import MAX_SHARED_TILES, PARTS_CHECKED

C_TYPES = {torch.float16: "Half", torch.bfloat16: "BFloat16", torch.float32: "float"}
OTHER_TYPES = {torch.bool: "Bool", torch.int32: "int", torch.int64: "i64"}
"""For masks, lengths and tokens."""


@functools.cache
def headers(package: str = "softfuse.cuda") -> dict[str, str]:
    root = resources.files(package) / "kernels"
    folders = {"lab": root} if package == "softfuse.lab" else {folder.name: folder for folder in root.iterdir()}
    return {f"{name}/{f.name}": f.read_text(encoding="utf-8") for name in folders for f in folders[name].iterdir()}


def entry_points(kernel: Kernel) -> list[str]:
    """The names that a profiler shows, in launch order."""
    stem = f"softfuse_{kernel.operation.name}_{kernel.schedule.kind}"
    return [f"{stem}_{launch}" if kernel.schedule.split else stem for launch in kernel.launches]


def source(kernel: Kernel) -> str:
    operation, schedule = kernel.operation, kernel.schedule
    roles, switches = (SAMPLING_ROLES, (*SWITCHES, "filters")) if operation.samples else ((), SWITCHES)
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
    header = "sampling/sample" if operation.samples else "rows/trailing" if kernel.trail else "rows/kernel"
    define = "DEFINE_TRAILING_KERNEL" if kernel.trail else "DEFINE_KERNEL"
    lines = [
        f"#define SOFTFUSE_CLUSTER {schedule.cluster}",
        '#include "base/ptx.cuh"',
        '#include "rows/config.cuh"',
        f"constexpr Hold HOLD = Hold::{schedule.hold};",
        *(f"[[maybe_unused]] constexpr int {name} = {value};" for name, value in numbers.items()),
        *(f"[[maybe_unused]] constexpr bool {name} = {str(value).lower()};" for name, value in flags.items()),
        *(
            f"template <> struct Operand<{i}> : OperandOf<{(C_TYPES | OTHER_TYPES)[dtype]}, Access::{access}> {{}};"
            for i, (dtype, access) in enumerate(kernel.operands)
        ),
        f"using RowInputs = Indices<{', '.join(map(str, range(operation.row_inputs)))}>;",
        f"using ReadAhead = Indices<{', '.join(map(str, kernel.read_ahead.inputs))}>;",
        f'#include "{header}.cuh"',
        *(
            f"{define}({name}, {launch}, {formula})"
            for name, launch in zip(entry_points(kernel), kernel.launches, strict=True)
        ),
    ]
    return "\n".join(lines) + "\n"


def arguments(plan: Plan, options: Options) -> tuple[struct.Struct, bytes]:
    """`Arguments` of kernels/place.cuh: a format for (*operand addresses, scratch address, rest), and that rest.

    For sampling, the fields of a `Request` come first.
    """
    layout = plan.layout
    numbers = [
        layout.rows,
        layout.width,
        plan.share,
        *layout.batch,
        *(stride for operand in layout.operands for stride in operand.strides),
        *(operand.step for operand in layout.operands),
    ]
    drops = (*layout.query_strides, options.diagonal(layout.queries, layout.width), options.ignore_index or 0)
    floats = (
        options.eps,
        options.inner,
        options.softcap or 0.0,
        options.factor,
        options.label_smoothing,
        options.z_loss,
    )
    rest = struct.pack(f"={len(numbers)}qI6f4x{len(drops)}q", *numbers, plan.parts, *floats, *drops)
    request = "3q3f4x" if plan.kernel.operation.samples else ""
    return struct.Struct(f"={request}{len(layout.operands) + 1}Q{len(rest)}s"), rest
