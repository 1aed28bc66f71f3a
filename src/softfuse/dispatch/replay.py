"""The cache of prepared calls, and the one guard in front of it.

A small call takes the GPU less time than the host needs to check, plan and launch it. So a call that has taken the
direct route leaves an entry here, and a later call like it only allocates its results and launches. "Like it" means:

- the same key, which holds the arguments that can change a plan, and the same settings;
- tensors of the same type, dtype, device, shape, strides, alignment and `requires_grad`;
- the same state of autocast and of inference mode and, if a tensor requires a gradient, of grad mode;
- an `out` that lies apart from each input as before, or overlaps it in exactly the same way.

Numbers, such as a temperature, are not in the key. Nor are the lengths and strides of resizable operands, such as a KV
cache. When either changes, the entry checks the new values and binds them as launch arguments.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from softfuse.core import memo, private
from softfuse.core.backend import Layouts
from softfuse.core.private import is_watched
from softfuse.core.script import Script
from softfuse.core.tensors import PLAIN_TYPES, extent
from softfuse.dispatch.settings import current

Key = tuple[Hashable, Hashable, tuple[type, ...]]
"""A name, the options, and the types of the caller's arguments. With the types, `True` cannot pass for `1`."""
Bind = Callable[[tuple[Any, ...], Layouts], Any]
"""Takes a call's numbers and resizable layouts. It raises for a bad number, and gives None for another plan."""
Entry = Callable[[Sequence[Any], tuple[Any, ...]], Any]
"""Takes a call's given arguments and its numbers. It returns the call's result, or None if its guard fails."""

MAX_ENTRIES_PER_KEY = 32
"""The most entries that share a key and the shape of their first tensor."""
MAX_OFFSET = 2**40
"""The address of a freed tensor is its offset into its storage, which is below this. A GPU's addresses are above it."""

_VALUE_TYPES = frozenset((type(None), bool, int, float, str, torch.dtype))
_entries: OrderedDict[Hashable, tuple[Entry, ...]] = OrderedDict()


def key_of(name: Hashable, options: tuple[Any, ...], numbers: tuple[Any, ...] = ()) -> Key | None:
    """The key of a public call, whose arguments are still unchecked. `name` must also tell which tensors are given."""
    return None if is_dynamo_compiling() else (name, options, tuple(map(type, options + numbers)))


def replay(key: Key | None, given: Sequence[Any], numbers: tuple[Any, ...] = (), is_routed: bool = False) -> Any:
    """The result of the entry for such a call, or None if there is none.

    `is_routed` says that the call has already been sent to a backend, whatever is watching or subclassing tensors.
    """
    if not is_routed and (is_watched() or type(given[0]) not in PLAIN_TYPES):
        return None
    try:
        entries = _entries.get((key, given[0].shape, current.settings), ())
    except (RuntimeError, TypeError):  # A nested tensor has no shape, and a bad argument may have no hash.
        return None
    for entry in entries:
        if (result := entry(given, numbers)) is not None:
            return result
    return None


def guarded(
    roles: Sequence[str | None],
    given: Sequence[Any],
    numbers: tuple[Any, ...],
    bind: Bind,
    resizable: Mapping[str, int] = {},
    out: str | None = None,
) -> Script:
    """The start of an entry, which returns None unless its call is like this one. An argument of role None is free.

    After these lines, `tn` is the n-th argument, `an` its address, and `bound` the result of `bind`.
    """
    script, places = Script("entry", ["given", "numbers"]), {role: n for n, role in enumerate(roles) if role}
    script.add("".join(f"t{n}, " for n in range(len(roles))) + "= given")
    for role, n in places.items():
        _guard_tensor(script, n, given[n], resizable.get(role))
    if out:
        _guard_overlap(script, given, places, places[out], resizable)
    if private.any_autocast_is_enabled():  # A tensor's guard tells that autocast is on, but not its dtype.
        script.add(
            "if autocast_dtypes() != dtypes: return None", autocast_dtypes=_autocast_dtypes, dtypes=_autocast_dtypes()
        )
    if any(given[n].requires_grad for n in places.values()):
        script.add(
            "if is_grad_enabled() != grad_mode: return None",
            is_grad_enabled=torch.is_grad_enabled,
            grad_mode=torch.is_grad_enabled(),
        )
    if out and torch.is_inference_mode_enabled():  # Outside that mode, the same guard would pass an inference tensor.
        script.add("if not is_inference_mode(): return None", is_inference_mode=torch.is_inference_mode_enabled)

    layouts = layouts_of([given[places[role]] for role in resizable])
    if not (numbers or layouts):
        script.add(bound=bind((), ()))
        return script
    script.add(
        "layouts = (" + "".join(f"(t{places[role]}.shape, t{places[role]}.stride()), " for role in resizable) + ")",
        "known_numbers, known_layouts, bound = last[0]",  # One item, so that another thread sees all three or none.
        "if numbers != known_numbers or layouts != known_layouts:",
        "    if (bound := bind(numbers, layouts)) is None: return None",
        "    last[0] = numbers, layouts, bound",
        last=[(None, None, None)],
        bind=bind,
    )
    return script


def layouts_of(tensors: Sequence[Tensor]) -> Layouts:
    return tuple((tensor.shape, tensor.stride()) for tensor in tensors)


def can_keep(key: Key | None) -> bool:
    """False if an argument in the key could change, or compare oddly, as a tensor or a list could."""
    return key is not None and _VALUE_TYPES.issuperset(key[2])


def keep(key: Key | None, first: Tensor, script: Script) -> Entry:
    slot, entry = (key, first.shape, current.settings), script.function()
    memo.store(_entries, slot, (entry, *_entries.get(slot, ()))[:MAX_ENTRIES_PER_KEY])
    return entry


def forget() -> None:
    _entries.clear()


def _guard_tensor(script: Script, n: int, tensor: Tensor, resizable_dim: int | None) -> None:
    """Each tensor has a guard of its own, because torch's guard for several refuses a tensor that is given twice."""
    sizes: list[int | None] = list(tensor.shape)
    strides: list[int | None] = list(tensor.stride())
    if resizable_dim is not None:
        sizes[resizable_dim], strides = None, [None] * len(strides)
    script.add(
        f"if not matches{n}(t{n}): return None",
        f"a{n} = t{n}.data_ptr()",
        f"if a{n} & 15 != misalignment{n} or (a{n} < {MAX_OFFSET} and is_freed(t{n}, a{n})): return None",
        **{f"matches{n}": private.tensor_guard(tensor, sizes, strides), f"misalignment{n}": tensor.data_ptr() & 15},
        is_freed=_is_freed,
    )


def _guard_overlap(
    script: Script, given: Sequence[Any], places: Mapping[str, int], out: int, resizable: Mapping[str, int]
) -> None:
    """The caller's checks have accepted this overlap. Any other one misses, and so goes to those checks."""
    script.add(out_extent=extent(given[out]), extent=extent)
    for role, n in places.items():
        distance, size = given[out].data_ptr() - given[n].data_ptr(), extent(given[n])
        if role in resizable:
            script.add(f"if -out_extent < a{out} - a{n} < extent(t{n}): return None")
        elif not -extent(given[out]) < distance < size:
            script.add(f"if -out_extent < a{out} - a{n} < extent{n}: return None", **{f"extent{n}": size})
        elif n != out:
            script.add(f"if a{out} - a{n} != distance{n}: return None", **{f"distance{n}": distance})


def _autocast_dtypes() -> tuple[torch.dtype, torch.dtype]:
    """Only these two kinds of device have kernels."""
    return torch.get_autocast_dtype("cuda"), torch.get_autocast_dtype("cpu")


def _is_freed(tensor: Tensor, address: int) -> bool:
    return address == tensor.storage_offset() * tensor.itemsize and tensor.numel() > 0
