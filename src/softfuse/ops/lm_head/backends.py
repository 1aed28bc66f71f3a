"""The LM head's backends, and what each does around a `Pass`: the exchange between ranks."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor

from softfuse.core import private
from softfuse.core.backend import Backend, Prepared, Settings
from softfuse.core.call import Call, Results, Tensors
from softfuse.core.errors import Unavailable, Unsupported
from softfuse.core.lm_head import Head, Pass, Sizes, empty_outputs
from softfuse.core.tensors import without_autocast
from softfuse.cpu import backend as cpu_rows
from softfuse.cuda.lm_head import backend as fused
from softfuse.cuda.rows import backend as cuda_rows
from softfuse.dispatch import modes
from softfuse.dispatch.backends import fall_back
from softfuse.ops.lm_head import chunked
from softfuse.ops.rows import shards
from softfuse.reference import lm_head as reference

Start = Callable[[Head, Tensors], Pass]


class Kernels:
    """A `Backend`. It has the fused kernels where they serve, and otherwise torch's products with a backend's rows."""

    def __init__(self, rows: Backend[Call]) -> None:
        self.NAME, self._rows = rows.NAME, rows

    def serves(self, device_type: str, forced: bool) -> bool:
        return self._rows.serves(device_type, forced)

    def unsupported_reason(self, call: Head, tensors: Tensors) -> str | None:
        return self._rows.unsupported_reason(call.on_logits, {"input": tensors["input"]})

    def prepare(self, call: Head, operands: Tensors, settings: Settings) -> Prepared[Head]:
        plan: Any
        start: Start
        why_not_fused, ranks = None, _ranks(call)
        if self._rows is cuda_rows:
            try:
                plan, start = fused.prepare(call, operands, settings, ranks)
            except Unsupported as error:
                why_not_fused = str(error)
                if isinstance(error, Unavailable):
                    fall_back(call.name, why_not_fused, settings, is_broken=True)
        if self._rows is not cuda_rows or why_not_fused:
            plan = chunked.plan(call, operands, settings, ranks, has_kernels=True)._replace(why_not_fused=why_not_fused)
            chunked.load_row_kernels(self._rows, plan, call, operands, settings)
            start = partial(chunked.Chunked, plan, settings)
        return Prepared(plan, tuple(operands), lambda call, layouts: partial(_run, start, call), takes_tensors=True)


BACKENDS = (Kernels(cuda_rows), Kernels(cpu_rows))


def by_reference(call: Head, tensors: Tensors, settings: Settings) -> Results:
    """Torch's products with the rows' reference, under the same bound on memory."""
    outputs = empty_outputs(call, tensors)
    if not tensors["input"].is_meta:
        plan = reference_plan(call, tensors, settings)
        _run(partial(chunked.Chunked, plan, settings), call, tensors | outputs)
    return tuple(outputs.values())


def reference_plan(call: Head, tensors: Tensors, settings: Settings) -> chunked.Plan:
    return chunked.plan(call, tensors, settings, _ranks(call), has_kernels=False)


def keeps_slopes(call: Head, tensors: Tensors, settings: Settings) -> bool:
    """Whether a forward pass that has a gradient should save its slopes. Dynamo must be able to trace this."""
    may_be_fused = settings.backend in (None, cuda_rows.NAME) and not settings.invariant
    if modes.is_direct(tensors["linear_weight"]):  # A compiler does not know the address.
        may_be_fused &= fused.is_aligned(tensors["linear_weight"])
    return may_be_fused and fused.keeps_slopes(call, tensors, _ranks(call))


def stand_in(tensors: Tensors) -> Tensors:
    """The tensors of the call on logits. Its "input" has the logits' shape and device, and no values."""
    sizes = Sizes.of(tensors)
    return {**tensors, "input": tensors["token"].new_empty(()).expand(sizes.rows, sizes.classes)}


def _ranks(call: Head) -> int:
    return _size_of_group(call.on_logits.options.group) if call.on_logits.options.group else 1


@private.constant_to_dynamo
def _size_of_group(name: str) -> int:
    return int(private.process_group_named(name).size())


def _run(start: Start, call: Head, tensors: Tensors) -> None:
    """Writes the outputs, which are among the tensors."""
    with without_autocast(tensors["input"].device):
        (_backward if call.is_backward else _forward)(start, call, tensors)


def _forward(start: Start, call: Head, tensors: Tensors) -> None:
    if call.on_logits.options.group:
        started = _write_sharded_results(start, call, tensors)
    else:
        (started := start(call, tensors)).write_results()
    if call.keeps_slopes:
        started.write_slopes()


def _write_sharded_results(start: Start, call: Head, tensors: Tensors) -> Pass:
    """Torch's operations make the results, so that ranks on different schedules still get the same bits."""
    started = list[Pass]()

    def states(first: int) -> Tensor:
        started.clear()  # The ranks may have to start again, and two passes must not hold scratch at once.
        tensors["start"].fill_(first)
        started.append(start(call, _with_own_weights(call, tensors)))
        return started[0].states()

    merged, classes, _ = shards.whole_state(call.on_logits, stand_in(tensors), states)
    reference.write_results(call, tensors, merged, classes)
    return started[0]


def _backward(start: Start, call: Head, tensors: Tensors) -> None:
    start(call, _with_own_weights(call, tensors)).write_gradients()
    if (group := call.on_logits.options.group) and "input" in call.wanted:
        dist.all_reduce(tensors["input_grad"], group=private.process_group_named(group))


def _with_own_weights(call: Head, tensors: Tensors) -> Tensors:
    if "start" not in tensors:
        return tensors
    return tensors | shards.local_weights(call.on_logits, stand_in(tensors), tensors["start"])
