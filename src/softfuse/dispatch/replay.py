"""The cache of prepared calls, and the one guard in front of it.

A small call takes the GPU less time than the host needs to check, plan and launch it. So a call that has taken the
direct route leaves an entry here, and a later call like it only allocates its results and launches. "Like it" means:

- the same key, which holds the arguments that can change a plan, and the same settings;
- tensors of the same type, dtype, device, shape, strides, alignment and `requires_grad`, except that `Resizable`
  operands may have another length;
- the same state of autocast, inference mode and, where a tensor requires a gradient, grad mode.

Numbers, such as a temperature, are not in the key. When they change, the entry checks them and binds them again.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from softfuse.core import memo, private
from softfuse.core.backend import Resizable
from softfuse.core.private import is_watched
from softfuse.core.tensors import PLAIN_TYPES
from softfuse.dispatch.settings import current

Key = tuple[Hashable, Hashable, tuple[type, ...]]
"""A name, the options, and the types of the caller's arguments. With the types, `True` cannot pass for `1`."""
Bind = Callable[..., Any]
"""From a call's numbers to what `find` returns. It raises for a bad one, and gives None if the entry cannot serve."""

MAX_ENTRIES_PER_KEY = 32
"""The most entries that share a key and the shape of their first tensor."""
MAX_OFFSET = 2**40
"""The address of a freed tensor is its offset into its storage, which is below this. A GPU's addresses are above it."""

_VALUE_TYPES = frozenset((type(None), bool, int, float, str, torch.dtype))
_entries: OrderedDict[Hashable, tuple["_Entry", ...]] = OrderedDict()


class _Entry:
    __slots__ = ("applies", "bind", "bound", "guards")

    def __init__(self, guards: Any, applies: Any, bind: Bind, numbers: tuple[Any, ...]) -> None:
        self.guards, self.applies, self.bind = guards, applies, bind
        self.bound = (numbers, bind(*numbers))  # One attribute, so that another thread sees both or neither.


def key_of(name: Hashable, options: tuple[Any, ...], numbers: tuple[Any, ...] = ()) -> Key | None:
    """The key of a public call, whose arguments are still unchecked. `name` must also tell which tensors are given."""
    return None if is_dynamo_compiling() else (name, options, tuple(map(type, options + numbers)))


def find(key: Key | None, tensors: Sequence[Any], numbers: tuple[Any, ...] = (), is_routed: bool = False) -> Any:
    """What an entry for such a call binds to these numbers, or None.

    `is_routed` says that the call has already been sent to a backend, whatever is watching or subclassing tensors.
    """
    if not is_routed and (is_watched() or type(tensors[0]) not in PLAIN_TYPES):
        return None
    try:
        entries = _entries.get((key, tensors[0].shape, current.settings), ())
    except (RuntimeError, TypeError):  # A nested tensor has no shape, and a bad argument may have no hash.
        return None
    for entry in entries:
        for place, matches, misalignment in entry.guards:
            tensor = tensors[place]
            if not matches(tensor):
                break
            address = tensor.data_ptr()
            if address & 15 != misalignment or (address < MAX_OFFSET and _is_freed(tensor, address)):
                break
        else:
            if entry.applies is None or entry.applies(tensors):
                known, bound = entry.bound
                if numbers == known:
                    return bound
                if bound := entry.bind(*numbers):
                    entry.bound = (numbers, bound)
                    return bound
    return None


def keep(
    key: Key,
    roles: Sequence[str],
    tensors: Sequence[Tensor],
    numbers: tuple[Any, ...],
    bind: Bind,
    resizable: Resizable | None = None,
) -> None:
    """Adds an entry, unless an argument in the key could change or compare oddly, as a tensor or a list could."""
    if not _VALUE_TYPES.issuperset(key[2]):
        return
    guards = []
    for place, (role, tensor) in enumerate(zip(roles, tensors, strict=False)):
        sizes: list[int | None] = list(tensor.shape)
        strides: list[int | None] = list(tensor.stride())
        if resizable and role in resizable.dims:
            sizes[resizable.dims[role]], strides = None, [None] * len(strides)
        # Each tensor has a guard of its own, because one guard for several refuses a tensor that is given twice.
        guards.append((place, private.tensor_guard(tensor, sizes, strides), tensor.data_ptr() & 15))
    entry = _Entry(guards, _condition(roles, tensors, resizable), bind, numbers)
    slot = (key, tensors[0].shape, current.settings)
    memo.store(_entries, slot, (entry, *_entries.get(slot, ()))[:MAX_ENTRIES_PER_KEY])


def forget() -> None:
    _entries.clear()


def _condition(
    roles: Sequence[str], tensors: Sequence[Tensor], resizable: Resizable | None
) -> Callable[[Sequence[Tensor]], bool] | None:
    """What has to hold besides the tensors' guards, if anything."""
    if resizable:
        places, signature = [roles.index(role) for role in resizable.dims], resizable.signature
        known = (_modes(), signature([tensors[place] for place in places]))
        return lambda tensors: (_modes(), signature([tensors[place] for place in places])) == known
    if private.any_autocast_is_enabled() or any(tensor.requires_grad for tensor in tensors):
        modes = _modes()
        return lambda tensors: _modes() == modes
    return None


def _modes() -> tuple[object, ...]:
    """A guard tells whether autocast is on, but not its dtype. Only these two kinds of device have kernels."""
    casts = private.any_autocast_is_enabled() and (torch.get_autocast_dtype("cuda"), torch.get_autocast_dtype("cpu"))
    return torch.is_grad_enabled(), casts


def _is_freed(tensor: Tensor, address: int) -> bool:
    return address == tensor.storage_offset() * tensor.itemsize and tensor.numel() > 0
