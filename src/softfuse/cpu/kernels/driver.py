"""The loop that each thread runs: it claims tasks until none is left, and runs the operation on each task's groups."""

import platform
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from softfuse.cpu import structs
from softfuse.cpu.kernels.compiler import inline
from softfuse.cpu.kernels.simd import I32, I64, address_of, call_llvm, greater, lesser, pointer_cast
from softfuse.cpu.kernels.tiles import Row, buffer, call_routine, group_address, integers_at, operand_of, read_integer
from softfuse.cpu.structs import ALL_PHASES, LANES, LENGTHS, PLAN_BYTES, QUERY, TOKEN

LAUNCH, LAUNCH_BYTES = numba.from_dtype(structs.LAUNCH), structs.LAUNCH.itemsize
_ROW = numba.from_dtype(structs.row_struct(np.float32))
_MACHINE, _X86 = platform.machine().lower(), ("x86_64", "amd64")
_IEEE_MODE = 0x1F80 if _MACHINE in _X86 else 0


@intrinsic
def _row_at(typing: Any, address: Any) -> Any:
    return pointer_cast(_ROW, types.int64)


@intrinsic
def _claim_task(typing: Any, launch: Any) -> Any:
    """Atomically increments `launch.taken`, which must be the struct's first field, and returns its old value."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.atomic_rmw("add", builder.bitcast(values[0], I64.as_pointer()), I64(1), "monotonic")

    return types.int64(launch), lower


@intrinsic
def _swap_fp_mode(typing: Any, mode: Any) -> Any:
    """Sets this thread's floating-point control register (MXCSR or FPCR), and returns the old value.

    `torch.set_flush_denormal` changes that register in some threads only, so a result would otherwise depend on which
    thread ran a task.
    """

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if _MACHINE in ("aarch64", "arm64"):
            old = call_llvm(builder, "aarch64.get.fpcr", I64)
            call_llvm(builder, "aarch64.set.fpcr", ir.VoidType(), values[0])
            return old
        if _MACHINE not in _X86:
            return values[0]
        old, new = (cgutils.alloca_once_value(builder, builder.trunc(values[0], I32)) for _ in range(2))
        for verb, word in (("st", old), ("ld", new)):
            call_llvm(builder, f"x86.sse.{verb}mxcsr", ir.VoidType(), builder.bitcast(word, cgutils.voidptr_t))
        return builder.zext(builder.load(old), I64)

    return types.int64(types.int64), lower


@inline
def _start_run(row: Row, launch: Any, number: int) -> None:
    """Points the operands at the start of a run of rows along the innermost batch dim."""
    given = integers_at(address_of(launch) + LAUNCH_BYTES)
    for slot in range(QUERY + 1):
        operand_of(row, slot).address = given[slot] if slot < QUERY else 0
    for dim in range(1, row.rank):
        strides = integers_at(row.batch + dim * (QUERY + 2) * 8)
        number, index = number // strides[QUERY + 1], number % strides[QUERY + 1]
        for slot in range(QUERY + 1):
            operand_of(row, slot).address += index * strides[slot]


def row_lengths(row: Row, slot: int, fill: float) -> None:
    """Computes the length of each row of the group, which `lengths`, causality or an ignored token may shorten.

    The lengths go into the buffer of LENGTHS, and the longest into `row.max_length`.
    """
    lengths, row.max_length = integers_at(address_of(buffer(row, LENGTHS))), 0
    for lane in range(row.count):
        length = row.width
        if operand_of(row, LENGTHS).size:
            length = lesser(length, read_integer(row, LENGTHS, lane))
        if row.causal:
            length = lesser(length, group_address(row, QUERY) + lane * operand_of(row, QUERY).stride + row.diagonal)
        if row.ignores and read_integer(row, TOKEN, lane) == row.ignore_index:
            length = 0
        lengths[lane], row.max_length = greater(length, 0), greater(length, row.max_length)


@inline
def _part_start(count: int, part: int, parts: int) -> int:
    """The first item of part `part`, when `count` items are divided evenly into `parts`."""
    return part * (count // parts) + lesser(part, count % parts)


def drive(worker: int, end: int, launch: Any) -> None:
    """The callback of `torch_parallel_for`. Of the index range that it passes, only the start, `worker`, is used."""
    row = _row_at(launch.workers + worker * _row_at(launch.plan).worker_bytes)
    for i in range(PLAN_BYTES // 8):
        integers_at(address_of(row))[i] = integers_at(launch.plan)[i]
    row.seed, row.position, row.top_k, row.phase = launch.seed, launch.position, launch.top_k, launch.phase
    row.temperature, row.top_p, row.min_p, row.draw = launch.temperature, launch.top_p, launch.min_p, launch.draw
    mode, lanes = _swap_fp_mode(_IEEE_MODE), LANES if row.columns else 1
    groups_in_run = (row.run + lanes - 1) // lanes
    while True:
        task = _claim_task(launch)
        if task >= launch.tasks:
            _swap_fp_mode(mode)
            return
        if row.phase == ALL_PHASES:
            first, last = _part_start(row.groups, task, launch.tasks), _part_start(row.groups, task + 1, launch.tasks)
            row.first, row.last, row.states = 0, row.tiles, launch.states + worker * row.state_bytes
        else:
            first, last, part = task // launch.parts, task // launch.parts + 1, task % launch.parts
            row.first, row.last = (
                _part_start(row.tiles, part, launch.parts),
                _part_start(row.tiles, part + 1, launch.parts),
            )
            row.states = launch.states + first * row.state_bytes
        for group in range(first, last):
            row.group, row.index = group, row.index + lanes
            if group == first or row.index >= row.run:
                row.index = group % groups_in_run * lanes
                _start_run(row, launch, group // groups_in_run)
            row.count, row.max_length = lesser(row.run - row.index, lanes), row.width
            if row.row_lengths:
                call_routine(row.row_lengths, row, 0, 0.0)
            if row.row_scales:
                call_routine(row.row_scales, row, 0, 0.0)
            call_routine(row.formula, row, 0, 0.0)
