"""Losses over a sharded vocabulary, of which each rank of a process group holds one slice.

Each rank reduces its slice to a state, one all-gather shares the states, and every rank merges them. A rank needs its
slice's start offset before that all-gather, so it uses the start cached by an earlier call, or else guesses it. The
all-gather also carries a header with each rank's width and assumed start. The headers give a rank its true start on the
first call, and reveal a stale one later.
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
from softfuse.core.call import IGNORED, IN_EARLIER_SLICE, Call, Results, Tensors
from softfuse.ops import checks
from softfuse.reference import logits, transform

START_FIELDS, START_BASE = 2, 2**16
"""A sharded record ends with the slice's start, as two digits in base START_BASE, so that float32 holds it exactly."""
MAX_START = 2**24 * START_BASE

_Compute = Callable[[Call, Tensors], Results]
_State = Callable[[int], Tensor]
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
    """Returns the record of the whole rows, followed by the slice's start."""
    whole, classes, start = whole_state(call, tensors, lambda start: compute(*for_state(call, tensors, start))[0])
    record = logits.record(call, tensors, whole, classes)
    digits = [torch.full_like(record.narrow(call.dim, 0, 1), digit) for digit in divmod(start, START_BASE)]
    return torch.cat([record, *digits], call.dim).contiguous()


def whole_state(call: Call, tensors: Tensors, compute: _State) -> tuple[Tensor, Tensor, int]:
    """The state of the whole rows, the number of classes, and this slice's start.

    `compute` gives the state of this rank's slice from its start. Only the shape and device of "input" are used.
    """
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
    all_ranks_read = _can_read_headers(input, group)
    if all_ranks_read or source == _Source.GUESSED:
        widths, assumed, sources = headers.t().tolist()
        *starts, classes = itertools.accumulate(widths, initial=0)
        start = known[width] = starts[group.rank()]
        checks.check_classes(call, tensors, classes)
        if starts != assumed:
            _check_can_retry(call.name, starts, assumed, sources, all_ranks_read)
            headers, states = _exchange(call, tensors, compute, group, start, source)

    widths, assumed, _ = headers.unbind(1)
    ends = widths.cumsum(0)
    consistent = (ends - widths == assumed).all()
    if "weight" in tensors:
        consistent &= ends[-1] == tensors["weight"].numel()
    return logits.merged(call, tensors, states.where(consistent, math.nan)), ends[-1], start


def for_backward(call: Call, tensors: Tensors) -> tuple[Call, Tensors]:
    """The backward pass as a call on this rank's slice alone. The record holds all that it needs from other ranks."""
    sizes = [tensors["record"].shape[call.dim] - START_FIELDS, 1, 1]
    (record, *digits), grad = tensors["record"].split(sizes, call.dim), tensors["grad"].narrow(call.dim, 0, sizes[0])
    high, low = (digit.flatten()[:1].long().sum() for digit in digits)
    return local(call, {**tensors, "record": record, "grad": grad}, high * START_BASE + low)


def local(call: Call, tensors: Tensors, start: int | Tensor) -> tuple[Call, Tensors]:
    """Returns the call and its tensors, with tokens and class weights indexed from the start of this rank's slice."""
    options = call.options._replace(ignore_index=None if call.options.ignore_index is None else IGNORED)
    own = {"token": local_tokens(call, tensors, start)} | local_weights(call, tensors, start)
    return call._replace(options=options), tensors | own


def local_tokens(call: Call, tensors: Tensors, start: int | Tensor) -> Tensor:
    given, ignore_index = tensors["token"].long(), call.options.ignore_index
    token = (given - start).clamp(min=IN_EARLIER_SLICE)
    return token if ignore_index is None else token.masked_fill(given == ignore_index, IGNORED)


def local_weights(call: Call, tensors: Tensors, start: int | Tensor) -> Tensors:
    if "weight" not in tensors:
        return {}
    classes = transform.positions(tensors["input"], call.dim) + start
    return {"weight": tensors["weight"].gather(call.dim, classes.clamp(max=tensors["weight"].numel() - 1))}


def for_state(call: Call, tensors: Tensors, start: int) -> tuple[Call, Tensors]:
    """The call that reduces this rank's slice to a state."""
    needed = {role: tensor for role, tensor in tensors.items() if role != "token_weight"}
    return local(call._replace(name=f"{call.name}_shard"), needed, start)


def _exchange(
    call: Call, tensors: Tensors, compute: _State, group: Any, start: int, source: _Source
) -> tuple[Tensor, Tensor]:
    """Computes this rank's state, and all-gathers every rank's header (width, start, source) and state."""
    state = compute(start)
    if call.is_loss and not call.options.label_smoothing:
        state = state.narrow(call.dim, 0, 3)
    # The header is filled on the device. A copy from the host would synchronise, and could not be captured in a graph.
    numbers = (tensors["input"].shape[call.dim], start, int(source))
    header = torch.cat([state.new_full((1,), number, dtype=torch.int64) for number in numbers]).view(state.dtype)
    message = torch.cat([header, state.flatten()])
    gathered = message.new_empty(group.size() * len(message))
    getattr(dist, "all_gather_single", dist.all_gather_into_tensor)(gathered, message, group=group)
    headers, states = gathered.view(group.size(), -1).split([len(header), state.numel()], 1)
    return headers.flatten().view(torch.int64).view(group.size(), -1), states.view(group.size(), *state.shape)


def _can_read_headers(input: Tensor, group: Any) -> bool:
    """Whether the host can read the gathered headers with no extra synchronisation. Gloo has synchronised already."""
    return input.device.type == "cpu" or dist.get_backend(group) == "gloo"


def _check_can_retry(
    name: str, starts: list[int], assumed: list[int], sources: list[int], all_ranks_read: bool
) -> None:
    """Raises unless the all-gather can be repeated, after some rank has assumed a wrong start.

    It can be repeated only if every rank has read the headers, and so knows of the mistake.
    """
    for rank, (true, theirs, source) in enumerate(zip(starts, assumed, sources, strict=True)):
        if source == _Source.GIVEN and theirs != true:
            raise ValueError(
                f"{name}: vocab_start is {theirs} on rank {rank}, but the ranks before it hold {true} logits"
            )
    if not all_ranks_read and set(sources) != {_Source.GUESSED}:
        raise RuntimeError(
            f"{name}: this group was used with a different split of the vocabulary, in which some ranks had the same"
            " width as now; pass vocab_start on every rank"
        )
