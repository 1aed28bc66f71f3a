"""A vocabulary in slices, one for each rank of a process group.

Each rank reduces its slice to a state, one all-gather shares the states, and every rank merges them. A rank needs the
start of its slice before that exchange, so it caches the start from an earlier call, or else guesses it. The all-gather
also carries each rank's width and assumed start. That is how a start is first learnt, and how a stale one is caught.
"""

import enum
import itertools
import math
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from softfuse.core import private
from softfuse.core.call import Call, Results, Tensors
from softfuse.core.operations import OPERATIONS
from softfuse.ops import checks
from softfuse.reference import logits, transform

START_FIELDS, START_BASE = 2, 2**16
"""A sharded record ends with the slice's start, as two digits that a float32 holds exactly."""
MAX_START = 2**24 * START_BASE
ELSEWHERE, IGNORED = -1, -2
"""Within a slice, the token of a row whose token lies in an earlier slice, and of a row that is ignored."""

_Compute = Callable[[Call, Tensors], Results]
_starts: weakref.WeakKeyDictionary[Any, dict[int, int]] = weakref.WeakKeyDictionary()
"""The cached start of this rank's slice, by process group and by the slice's width."""


class _Source(enum.IntEnum):
    GUESSED = 0
    CACHED = 1
    GIVEN = 2


def group_name(name: str, group: object) -> str:
    if not dist.is_available() or not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"{name}: group must be a ProcessGroup that this rank is in, not {type(group).__name__}")
    return str(group.group_name)


def forward(call: Call, tensors: Tensors, compute: _Compute) -> Tensor:
    """`compute` runs a call on this rank alone."""
    group = private.process_group_named(call.options.group)
    input = tensors["input"]
    width, known = input.shape[call.dim], _starts.setdefault(group, {})
    if call.options.vocab_start is not None:
        start, source = call.options.vocab_start, _Source.GIVEN
    elif width in known:
        start, source = known[width], _Source.CACHED
    elif input.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(f"{call.name}: before capturing a call with group=, run it once, or pass vocab_start")
    else:
        start, source = group.rank() * width, _Source.GUESSED

    headers, states = _exchange(call, tensors, compute, group, start, source)
    all_read = _reads_freely(input, group)
    if all_read or source == _Source.GUESSED:
        widths, assumed, sources = headers.t().tolist()
        *starts, classes = itertools.accumulate(widths, initial=0)
        start = known[width] = starts[group.rank()]
        checks.check_classes(call, tensors, classes)
        if starts != assumed:
            _check_all_repeat(call.name, starts, assumed, sources, all_read)
            headers, states = _exchange(call, tensors, compute, group, start, source)

    widths, assumed, _ = headers.unbind(1)
    ends = widths.cumsum(0)
    consistent = (ends - widths == assumed).all()
    if "weight" in tensors:
        consistent &= ends[-1] == tensors["weight"].numel()
    whole = logits.merged(call, tensors, states.where(consistent, math.nan))
    record = logits.record(call, tensors, whole, ends[-1])
    digits = [torch.full_like(record.narrow(call.dim, 0, 1), digit) for digit in divmod(start, START_BASE)]
    return torch.cat([record, *digits], call.dim).contiguous()


def for_backward(call: Call, tensors: Tensors) -> tuple[Call, Tensors]:
    """The backward pass as a call on this rank's slice alone. The record holds all that it needs from other ranks."""
    sizes = [OPERATIONS[call.name].fields, 1, 1]
    (record, *digits), grad = tensors["record"].split(sizes, call.dim), tensors["grad"].narrow(call.dim, 0, sizes[0])
    high, low = (digit.flatten()[:1].long().sum() for digit in digits)
    return local(call, {**tensors, "record": record, "grad": grad}, high * START_BASE + low)


def local(call: Call, tensors: Tensors, start: int | Tensor) -> tuple[Call, Tensors]:
    """The call, with its tokens and class weights counted from the start of this rank's slice."""
    options, given = call.options, tensors["token"].long()
    token = (given - start).clamp(min=ELSEWHERE)
    if options.ignore_index is not None:
        token, options = (
            token.masked_fill(given == options.ignore_index, IGNORED),
            options._replace(ignore_index=IGNORED),
        )
    tensors = {**tensors, "token": token}
    if "weight" in tensors:
        classes = transform.positions(tensors["input"], call.dim) + start
        tensors["weight"] = tensors["weight"].gather(call.dim, classes.clamp(max=tensors["weight"].numel() - 1))
    return call._replace(options=options), tensors


def for_state(call: Call, tensors: Tensors, start: int) -> tuple[Call, Tensors]:
    needed = {role: tensor for role, tensor in tensors.items() if role != "token_weight"}
    return local(call._replace(name=f"{call.name}_shard"), needed, start)


def _exchange(
    call: Call, tensors: Tensors, compute: _Compute, group: Any, start: int, source: _Source
) -> tuple[Tensor, Tensor]:
    """Every rank's (width, start, source), and its state."""
    (state,) = compute(*for_state(call, tensors, start))
    if call.name == "cross_entropy" and not call.options.label_smoothing:
        state = state.narrow(call.dim, 0, 3)
    # Filled on the device: a copy from the host would wait for it, and could not be captured.
    numbers = (tensors["input"].shape[call.dim], start, int(source))
    header = torch.cat([state.new_full((1,), number, dtype=torch.int64) for number in numbers]).view(state.dtype)
    message = torch.cat([header, state.flatten()])
    everyone = message.new_empty(group.size() * len(message))
    getattr(dist, "all_gather_single", dist.all_gather_into_tensor)(everyone, message, group=group)
    headers, states = everyone.view(group.size(), -1).split([len(header), state.numel()], 1)
    return headers.flatten().view(torch.int64).view(group.size(), -1), states.view(group.size(), *state.shape)


def _reads_freely(input: Tensor, group: Any) -> bool:
    """Whether reading the gathered headers costs no extra wait. Gloo has synchronised with the GPU already."""
    return input.device.type == "cpu" or dist.get_backend(group) == "gloo"


def _check_all_repeat(name: str, starts: list[int], assumed: list[int], sources: list[int], all_read: bool) -> None:
    """Some rank was wrong about its start. The exchange can be repeated only if every rank has seen that."""
    for rank, (true, theirs, source) in enumerate(zip(starts, assumed, sources, strict=True)):
        if source == _Source.GIVEN and theirs != true:
            raise ValueError(
                f"{name}: vocab_start is {theirs} on rank {rank}, but the ranks before it hold {true} logits"
            )
    if not all_read and set(sources) != {_Source.GUESSED}:
        raise RuntimeError(
            f"{name}: group has had another split of the vocabulary, in which some ranks had the same width as now;"
            " pass vocab_start on every rank"
        )
