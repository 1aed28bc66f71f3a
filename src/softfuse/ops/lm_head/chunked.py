"""The LM head from torch's matrix products, one block of logits at a time, with a row kernel on each block."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from softfuse.core import blocking
from softfuse.core.backend import Backend, Settings
from softfuse.core.blocking import Block, Blocking, Limits
from softfuse.core.call import IGNORED, IN_EARLIER_SLICE, Call, Tensors
from softfuse.core.lm_head import Head, Sizes
from softfuse.core.tensors import described
from softfuse.dispatch import modes, routes
from softfuse.ops.rows import shards
from softfuse.ops.rows.family import ROWS
from softfuse.reference import lm_head as reference
from softfuse.reference import logits, transform

ROW_STEP, COLUMN_STEP = 16, 128
MAX_CPU_LOGITS, MAX_GPU_LOGITS = 2**22, 2**26
"""The most logits in a block. By then a block's products should far outweigh its fixed costs."""
SHARE_OF_LOGITS, SHARE_OF_HEAD, FEW_VALUES = 8, 16, 2**18
"""A block holds at most 1 / SHARE_OF_LOGITS of the logits. A slice of the head that must be copied, or whose gradient
is summed, holds at most 1 / SHARE_OF_HEAD of the head. Neither limit cuts below FEW_VALUES values."""
REFERENCE_TEMPORARIES = 10
"""The most tensors of a block's size that the rows' reference holds at once."""
INVARIANT_COLUMNS = 2048
SLOPES_GAIN = 2.0**4
"""Saved slopes are multiplied by this much, and by the temperature, so that fewer of them underflow in float16."""


class Plan(NamedTuple):
    blocking: Blocking
    scratch_bytes: int
    products: int
    """In the forward pass and its backward pass together."""
    why_not_fused: str | None = None
    kind: str = "chunked"

    def __str__(self) -> str:
        block = f"{self.blocking.rows:,} × {self.blocking.columns:,}"
        return f"chunked: {self.products} of torch's products, in blocks of {block} logits"


def plan(call: Head, tensors: Tensors, settings: Settings, ranks: int, has_kernels: bool) -> Plan:
    """A forward pass takes the blocks that its backward pass will."""
    sizes, input, wide = Sizes.of(tensors), tensors["input"], call.on_logits.dtype.itemsize
    operand = _operand_dtype(input).itemsize
    per_logit = wide * (1 if has_kernels else REFERENCE_TEMPORARIES) + (operand if call.wanted else 0)
    if call.wanted and sizes.tokens > 1:
        per_logit += wide
    per_row = sizes.features * (2 * input.itemsize + operand + ("input" in call.wanted) * wide)
    weight = tensors["linear_weight"]
    per_copied = sizes.features * operand * (operand != weight.itemsize or not _is_matrix(weight))
    per_summed = (("linear_weight" in call.wanted) * sizes.features + ("linear_bias" in call.wanted) * 2) * wide

    def scratch(each: Blocking) -> int:
        held = each.held_classes(sizes.classes)
        return each.rows * (each.columns * per_logit + per_row) + each.columns * per_copied + held * per_summed

    if settings.invariant:  # The order in which torch sums a product depends on the product's shape.
        limits = Limits(scratch, [1], [INVARIANT_COLUMNS])
    else:
        most = max(sizes.rows * sizes.classes // SHARE_OF_LOGITS, FEW_VALUES)
        most = min(most, MAX_CPU_LOGITS if input.is_cpu else MAX_GPU_LOGITS)
        widest = max(sizes.classes // SHARE_OF_HEAD, FEW_VALUES // max(sizes.features, 1))
        widths = blocking.multiples(
            min(sizes.classes, widest) if per_copied or per_summed else sizes.classes, COLUMN_STEP
        )
        limits = Limits(scratch, blocking.halvings(sizes.rows, ROW_STEP), widths, most)
    reserved = blocking.reserved_bytes(call, tensors, ranks)
    chosen = blocking.choose(limits, sizes, call.wanted, blocking.budget_of(call, reserved, limits.least(sizes)))
    backward = len(chosen.sweeps(sizes.rows, call.wanted)) + call.gradient_products
    return Plan(chosen, reserved + scratch(chosen), 1 + (backward if call.wanted else 0))


def load_row_kernels(rows: Backend[Call], chosen: Plan, call: Head, tensors: Tensors, settings: Settings) -> None:
    """Raises `Unsupported` if the backend cannot run row kernels, as when its compiler is missing."""
    state = _state_call(call)
    block = tensors["input"].new_empty(1, chosen.blocking.columns, dtype=state.dtype)
    given = {"input": block, "token": block.new_empty(1, 1, dtype=torch.int64)}
    rows.prepare(state, given | ROWS.outputs(state, {role: described(x) for role, x in given.items()}), settings)


def _operand_dtype(input: Tensor) -> torch.dtype:
    return input.dtype if _can_widen(input.device, input.dtype) else torch.promote_types(input.dtype, torch.float32)


def _can_widen(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether torch can multiply operands of this 16-bit dtype to a float32 result."""
    if device.type != "cuda" or torch.version.hip:
        return False
    if dtype == torch.float16:
        return not torch.backends.cuda.matmul.allow_fp16_accumulation
    return torch.cuda.get_device_capability(device) >= (8, 0)


def _is_matrix(weight: Tensor) -> bool:
    """Whether torch can multiply its slices without copying them."""
    (classes, features), (step, stride) = weight.shape, weight.stride()
    return (stride == 1 and step >= features) or (step == 1 and stride >= classes)


def _row_call(call: Head, suffix: str) -> Call:
    rows = call.on_logits
    options = rows.options._replace(ignore_index=IGNORED if rows.is_loss else None, group=None, vocab_start=None)
    return rows._replace(name=f"{rows.name.removeprefix('linear_')}_{suffix}", options=options)


def _state_call(call: Head) -> Call:
    rows = _row_call(call, "shard")
    return rows._replace(options=rows.options._replace(softcap=None))


class Rows(NamedTuple):
    """Which rows take part. All three tensors stay on the device."""

    is_counted: Tensor
    """For each row, whether any of its tokens is not ignored."""
    order: Tensor
    """The indices of the counted rows, ascending, followed by those of the others."""
    counted: Tensor
    """How many rows are counted."""

    @classmethod
    def of(cls, local_tokens: Tensor) -> "Rows":
        is_counted = (local_tokens != IGNORED).any(1)
        return cls(is_counted, is_counted.to(torch.uint8).argsort(descending=True, stable=True), is_counted.sum())


def _nan_if_invalid(record: Tensor, is_counted: Tensor) -> Tensor:
    """For each row of log-probabilities, NaN if one of them is NaN and `is_counted`, and otherwise 0."""
    is_invalid = (record[:, : is_counted.shape[1]].isnan() & is_counted).any(1)
    return torch.zeros_like(record[:, 0]).masked_fill_(is_invalid, math.nan)


class Chunked:
    """A `Pass`, and the `Steps` of its backward pass. Ignored rows are left out on a CPU, and zeroed elsewhere."""

    def __init__(self, chosen: Plan, settings: Settings, call: Head, tensors: Tensors) -> None:
        self.blocking, self.settings, self.call, self.given = chosen.blocking, settings, call, tensors
        self.tensors = tensors = tensors | {
            "token": shards.local_tokens(call.on_logits, tensors, tensors.get("start", 0))
        }
        self.sizes, self.rows = Sizes.of(tensors), Rows.of(tensors["token"])
        self.wide, self.operand = call.on_logits.dtype, _operand_dtype(tensors["input"])
        self.skips = modes.can_read_values(tensors["token"])
        self.height = int(self.rows.counted) if self.skips else self.sizes.rows
        self._logits = self._new(self.blocking.rows * self.blocking.columns)
        self.per_row: Tensors = {role: tensors[role] for role in ("token", "temperatures") if role in tensors}
        if "temperatures" in tensors:
            self.per_row["temperatures"] = tensors["temperatures"].where(self.rows.is_counted[:, None], 1.0)

    def states(self) -> Tensor:
        rows, state_call = self.call.on_logits, _state_call(self.call)
        states = self._new(self.sizes.rows, self.call.state_fields(self.sizes.tokens)).zero_()
        states[:, 0] = -math.inf
        for chunk in self.blocking.chunks(self.height if self.sizes.tokens else 0):
            self.load_rows(chunk)
            state = states[self.indices]
            for columns in self.blocking.slices(self.sizes.classes):
                given = self._row_operands(Block(chunk, columns))
                if softcap := rows.options.softcap:  # The tokens' logits must round as the maximum does.
                    given["input"].div_(softcap).tanh_().mul_(softcap)
                (part,) = routes.compute(ROWS, state_call, given | {"token": given["token"][:, :1]}, self.settings)
                part = torch.cat([part[:, :2], logits.picked(given["input"], 1, given["token"]), part[:, 3:]], 1)
                state = logits.merged(rows, self.chunk, torch.stack([state, part[:, : state.shape[1]]]))
            states[self.indices] = state
        return states

    def write_results(self) -> None:
        reference.write_results(self.call, self.given, self.states(), self.sizes.classes)

    def write_slopes(self) -> None:
        """Runs only if the fused kernels refused a call that had already promised slopes, as a compiled one may.

        Its backward pass may still reach those kernels, so the slopes must be right.
        """
        slopes, units, record = self.tensors["slopes"].zero_(), self.tensors["units"], self.tensors["record"]
        factor = transform.factor(self.call.on_logits, self.tensors, record).expand(len(record), 1)
        self._take_gradients(record, SLOPES_GAIN / factor, None)
        torch.mul(factor[:, 0], self.call.logit_scale / SLOPES_GAIN, out=units)
        for chunk in self.blocking.chunks(self.height):
            self.load_rows(chunk)
            for columns in self.blocking.slices(self.sizes.classes):
                self.differentiate(Block(chunk, columns))
                slopes[chunk, columns] = self.gradient

    def write_gradients(self) -> None:
        tensors, (rows, features, classes, tokens) = self.tensors, self.sizes
        height = self.height if classes and tokens else 0
        self.outputs = {role: tensors[f"{role}_grad"] for role in self.call.wanted}
        for role, grad in self.outputs.items():
            if not height or (role == "input" and height < rows):
                grad.zero_()
        held = self.blocking.held_classes(classes)
        shapes = {"input": (self.blocking.rows, features), "linear_weight": (held, features), "linear_bias": (held,)}
        self.sums = {role: self._new(*shapes[role]) for role in self.call.wanted}
        if height:
            self._take_gradients(tensors["record"], tensors["grad"], tensors.get("grad_entropy"))
            self.blocking.run(self, height, classes, self.call.wanted)

    def load_rows(self, rows: slice) -> None:
        input, self.indices = self.tensors["input"], self.rows.order[rows]
        self.x = input.new_empty(0)  # Frees the previous chunk first: the plan has room for only one.
        self.x = input[self.indices // input.shape[1], self.indices % input.shape[1]].to(self.operand)
        if not self.skips:
            self.x.masked_fill_(~self.rows.is_counted[self.indices, None], 0.0)
        self.chunk = {role: tensor[self.indices] for role, tensor in self.per_row.items()}

    def differentiate(self, block: Block) -> None:
        self.gradient = self.x.new_empty(0)  # Frees the previous block's gradient first.
        given, row_call = self._row_operands(block), _row_call(self.call, "backward")
        given |= {"record": self.chunk["record"], "grad": self.chunk["grad"]}
        if self.sizes.tokens == 1:
            (self.gradient,) = routes.compute(ROWS, row_call._replace(dtype=self.operand), given, self.settings)
            return
        # The kernel gives the softmax's part. The tokens' parts follow one at a time, since two may share a logit.
        tokens, width = given["token"], given["input"].shape[1]
        given["token"] = torch.full_like(tokens[:, :1], IN_EARLIER_SLICE)
        (gradient,) = routes.compute(ROWS, row_call, given, self.settings)
        parts = transform.backward(
            row_call, given, logits.picked(given["input"], 1, tokens), self.chunk["token_grads"], None
        )
        parts = parts.where((tokens >= 0) & (tokens < width), 0.0)
        for token, part in zip(tokens.clamp(0, width - 1).split(1, 1), parts.split(1, 1), strict=True):
            gradient.scatter_add_(1, token, part)
        self.gradient = gradient.to(self.operand)

    def add_to_input(self, block: Block) -> None:
        self._multiply(self.sums["input"][: len(self.x)], self.gradient, self.w, adds=block.columns.start > 0)

    def finish_input(self, rows: slice) -> None:
        grad, sums = self.outputs["input"].flatten(0, 1), self.sums["input"][: len(self.x)]
        if not self.skips:  # Zero times a NaN in the head would not be zero.
            sums.masked_fill_(~self.rows.is_counted[self.indices, None], 0.0)
        grad[self.indices] = sums.to(grad.dtype)

    def add_to_head(self, block: Block) -> None:
        place, adds = self.blocking.head_sums(block.columns), block.rows.start > 0
        if "linear_weight" in self.sums:
            self._multiply(self.sums["linear_weight"][place], self.gradient.T, self.x, adds)
        if "linear_bias" in self.sums:
            sums = self.sums["linear_bias"][place]
            (sums if adds else sums.zero_()).add_(self.gradient.sum(0, dtype=self.wide), alpha=self.call.logit_scale)

    def finish_head(self, columns: slice) -> None:
        for role in self.sums.keys() - {"input"}:
            self.outputs[role][columns] = self.sums[role][self.blocking.head_sums(columns)]

    def _take_gradients(self, record: Tensor, grad: Tensor, grad_entropy: Tensor | None) -> None:
        """Adds "record" and "grad" to the per-row tensors, as the backward kernel for one token takes them."""
        is_counted, tokens = self.tensors["token"] != IGNORED, self.sizes.tokens
        grad = grad.where(is_counted, 0.0)
        if self.call.on_logits.is_loss:
            self.per_row |= {"record": record, "grad": grad.expand(record.shape)}
            return
        record = torch.cat([_nan_if_invalid(record, is_counted)[:, None], record[:, tokens:]], 1)
        fields = record.new_zeros(record.shape)
        fields[:, 0] = grad.sum(1)
        if grad_entropy is not None:
            fields[:, 1] = grad_entropy
        # With a huge denominator, an ignored row's probabilities are all zero.
        record = record.masked_fill(~self.rows.is_counted[:, None], 0.0)
        record[:, 3].masked_fill_(~self.rows.is_counted, math.inf)
        self.per_row |= {
            "record": record,
            "grad": fields.where(self.rows.is_counted[:, None], 0.0),
            "token_grads": grad,
        }

    def _row_operands(self, block: Block) -> Tensors:
        """Computes a block's logits, and returns them with the other operands of a row kernel."""
        columns, tokens = block.columns, self.chunk["token"]
        self.w = self.x.new_empty(0)  # Frees the previous slice first.
        self.w = self.tensors["linear_weight"][columns].to(self.operand)
        found = self._logits[: len(self.x) * len(self.w)].view(len(self.x), len(self.w))
        self._multiply(found, self.x, self.w.T, adds=False)
        if "linear_bias" in self.tensors:
            found.add_(self.tensors["linear_bias"][columns].to(self.wide), alpha=self.call.logit_scale)
        local = (tokens - columns.start).clamp_(min=IN_EARLIER_SLICE).masked_fill_(tokens == IGNORED, IGNORED)
        operands = {"input": found, "token": local}
        if "temperatures" in self.chunk:
            operands["temperatures"] = self.chunk["temperatures"]
        if "weight" in self.tensors and self.call.on_logits.options.label_smoothing:
            operands["weight"] = self.tensors["weight"][:, columns]
        return operands

    def _multiply(self, out: Tensor, a: Tensor, b: Tensor, adds: bool) -> None:
        """Sets `out` to `logit_scale * a @ b`, or adds that to it."""
        widening = {} if a.dtype == out.dtype else {"out_dtype": out.dtype}
        torch.addmm(out, a, b, **widening, beta=int(adds), alpha=self.call.logit_scale, out=out)  # type: ignore[call-overload]

    def _new(self, *shape: int) -> Tensor:
        return self.tensors["input"].new_empty(shape, dtype=self.wide)
