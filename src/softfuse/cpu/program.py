"""A plan in the form that the kernels read, with the routines that it needs."""

import struct
from functools import partial

import numpy as np
import torch

from softfuse.core.backend import Launch
from softfuse.core.call import NO_REQUEST, Options, Request
from softfuse.cpu import memory, routines, structs, threads
from softfuse.cpu.plan import Plan, Step
from softfuse.cpu.structs import ALL_PHASES, LANES, ROLES, SLOTS

_STEP = struct.Struct("4q")
_SAMPLING_STATE_FIELDS = 3
_ROW = structs.row_struct(np.float64)


class Program:
    """A runnable plan. It accepts any operands of the plan's layout, and any options of the same variant."""

    def __init__(self, plan: Plan, options: Options) -> None:
        self.plan, self._options = plan, options
        self.roles = tuple(role for role in ROLES if role in plan.operation.roles)
        self._tables = _Tables(plan, options)
        self._first_table = _with_numbers(self._tables.memory, options)
        self._launch = threads.launcher(routines.address("drive", "float32"))
        self._pack = struct.Struct("10q3dq" + "".join("Q" if role in self.roles else "8x" for role in ROLES)).pack_into
        self._by_threads: dict[int, tuple[list[Step], int, int]] = {}

    def bind(self, options: Options, request: Request = NO_REQUEST) -> Launch:
        """Returns a launch that takes the operands' addresses, in the order of `roles`."""
        table = self._first_table if options == self._options else _with_numbers(self._tables.memory, options)
        return partial(self.run, table, request)

    def run(self, table: tuple[int, np.ndarray], request: Request, *addresses: int) -> None:
        count = torch.get_num_threads()
        steps, states, size = self._by_threads.get(count) or self._by_threads.setdefault(count, self._arrange(count))
        scratch = memory.borrow(size)
        base, view = scratch.address, scratch.view
        numbers = request[: structs.REQUEST_FIELDS]
        self._pack(view, 0, 0, 0, 0, 0, table[0], base + _WORKERS, base + states, *numbers, *addresses)
        for workers, tasks, parts, phase in steps:
            _STEP.pack_into(view, 0, 0, tasks, parts, phase)
            self._launch(workers, base)
        memory.give_back(scratch)

    def _arrange(self, count: int) -> tuple[list[Step], int, int]:
        """Returns the steps for `count` threads, and the offsets in the scratch at which the states start and end."""
        steps = self.plan.steps(count)
        states = _WORKERS + steps[0].threads * self._tables.worker_bytes
        owners = steps[0].threads if steps[0].phase == ALL_PHASES else self.plan.groups
        return steps, states, states + owners * self._tables.state_bytes


_WORKERS = memory.aligned(structs.LAUNCH.itemsize + 8 * len(ROLES))
"""The offset in the scratch at which the workers' memory starts."""


def _with_numbers(table: np.ndarray, options: Options) -> tuple[int, np.ndarray]:
    """Returns (address, array) for a copy of the table that holds a call's numbers.

    The table is copied because other threads may be reading the original.
    """
    table = table.copy()
    row = table[: structs.ROW_BYTES].view(_ROW)
    row["eps"], row["inner"], row["softcap"] = options.eps, options.inner, options.softcap or 0.0
    row["factor"], row["smoothing"], row["z_loss"] = options.factor, options.label_smoothing, options.z_loss
    row["ignore_index"] = options.ignore_index or 0
    return table.ctypes.data, table


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class _Tables:
    """The Row struct that every worker starts from, the structs of its operands, and the table of batch dims."""

    def __init__(self, plan: Plan, options: Options) -> None:
        operation, layout = plan.operation, plan.layout
        self._plan, self._options = plan, options
        self._given = dict(zip(operation.roles, layout.operands, strict=True))
        self._compute_dtype = _name(plan.compute_dtype)
        self._vector_bytes = LANES * plan.compute_dtype.itemsize
        # These routines work on tiles in buffers, so a direct routine cannot call them. See DirectRowType.
        rewrites = self._helpers() & {"transform", "transform_backward", "mask_gradient"}
        self._is_direct = plan.suits_direct_routine and not rewrites

        self.memory = np.zeros(structs.PLAN_BYTES, np.uint8)
        self._batch = np.zeros((len(layout.batch), structs.QUERY + 2), np.int64)
        operands = self.memory[structs.ROW_BYTES :].view(structs.OPERAND)
        self._describe_operands(operands)
        self.worker_bytes = self._place_buffers(operands)

        vectors = plan.tiles if plan.columns or operation.samples else -(-plan.tiles // LANES)
        self._state_stride = vectors * self._vector_bytes
        self.state_bytes = self._state_stride * (_SAMPLING_STATE_FIELDS if operation.samples else structs.STATE_FIELDS)
        self._terms = self.state_bytes if plan.keeps_terms else 0
        self.state_bytes += plan.keeps_terms * plan.tiles * plan.tile_vectors * self._vector_bytes
        row = self.memory[: structs.ROW_BYTES].view(_ROW)
        for name, value in (self._sizes() | self._routines()).items():
            row[name] = value

    def _describe_operands(self, operands: np.ndarray) -> None:
        columns, layout = self._plan.columns, self._plan.layout
        for role, operand in self._given.items():
            slot, size = SLOTS.index(role), operand.dtype.itemsize
            self._batch[:, slot] = [stride * size for stride in operand.strides]
            step, stride = operand.step * size, operand.strides[0] * size
            vector_stride, lane_stride = (
                (step, stride) if columns else (step, 0) if operand.per_row else (LANES * step, step)
            )
            mover = f"{'write' if role == 'output' else 'read'} {_name(operand.dtype)}"
            moves = operand.dtype.is_floating_point if operand.per_row else not self._is_direct
            move = routines.address(mover, self._compute_dtype) if moves else 0
            direct = self._plan.is_direct(operand)
            transposes = self._plan.transposes and not operand.per_row and step == size
            transpose = routines.address(f"{mover} transposed", self._compute_dtype) if transposes else 0
            strides = (step, stride, vector_stride, lane_stride)
            operands[slot] = (size, operand.fields, *strides, move, direct, transpose, 0, 0, 0)
        self._batch[:, structs.QUERY], self._batch[:, -1] = layout.query_strides, layout.batch
        operands["stride"][structs.QUERY] = layout.query_strides[0]

    def _place_buffers(self, operands: np.ndarray) -> int:
        """Sets each buffer's offset, and returns the offset at which a worker's buffers end.

        Each buffer is padded by a cache line, so that the next one starts in another cache set.
        """
        tile, switches = self._plan.tile_vectors, self._plan.operation.switches
        vectors = {role: operand.fields or tile for role, operand in self._given.items()} | {"lengths": 2, "scales": 5}
        if "smooths" in switches:
            vectors["weight"] = tile
        if "transformed" in switches:
            vectors |= {"transformed": tile, "tanh": tile if "softcap" in switches else 0}
        if self._plan.operation.samples:
            vectors |= {"shortlist": structs.SHORTLIST // LANES, "histogram": 2 * structs.BINS // LANES}
        vectors["output"] = max(tile, self._given["output"].fields)
        end = memory.aligned(structs.PLAN_BYTES)
        for name, count in vectors.items():
            operands["buffer"][SLOTS.index(name)] = end
            end += count * self._vector_bytes + memory.ALIGNMENT
        return end

    def _sizes(self) -> dict[str, float]:
        plan, layout, options = self._plan, self._plan.layout, self._options
        return {
            **{"width": layout.width, "columns": plan.columns, "tile_width": plan.tile_width, "tiles": plan.tiles},
            **{"batch": self._batch.ctypes.data, "rank": len(layout.batch), "run": layout.batch[0]},
            **{"groups": plan.groups, "worker_bytes": self.worker_bytes},
            **{"state_bytes": self.state_bytes, "state_stride": self._state_stride, "terms": self._terms},
            "masks": self._masks,
            "prefetch_slot": structs.MASK if "mask" in self._given else structs.INPUT,
            "causal": options.causal is not None,
            "diagonal": options.diagonal(layout.queries, layout.width),
            "ignores": options.ignore_index is not None,
        }

    @property
    def _masks(self) -> bool:
        return self._plan.operation.shortens or "mask" in self._given

    @property
    def _shortens(self) -> bool:
        return self._plan.operation.shortens or self._options.ignore_index is not None

    def _routines(self) -> dict[str, int]:
        """The address of each routine that the call will run. The others are never compiled."""
        suffix = f" direct {_name(self._given['output'].dtype)}" if self._is_direct else ""
        names = {"formula": self._plan.operation.name + suffix} | {name: name for name in self._helpers()}
        return {field: routines.address(name, self._compute_dtype) for field, name in names.items()}

    def _helpers(self) -> set[str]:
        """The routines that the call needs besides its formula and those that move its operands."""
        operation, mask = self._plan.operation, self._given.get("mask")
        is_backward, from_result = operation.name.endswith("_backward"), "grad" in operation.rows
        changes_values = mask is not None or "softcap" in operation.switches or "signed" in operation.switches
        has_row_scales = "temperatures" in self._given or (mask is not None and mask.dtype != torch.bool)
        has_slope = changes_values or has_row_scales or self._options.is_scaled
        needed = {
            "transform": changes_values and not from_result,
            "transform_backward": is_backward and (has_slope or self._shortens),
            "row_lengths": self._shortens,
            "row_scales": has_row_scales,
            "mask_gradient": from_result and mask is not None,
            "search": "filters" in operation.switches,
        }
        return {name for name, is_needed in needed.items() if is_needed}
