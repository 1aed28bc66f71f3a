"""From the arguments of `sample`, `sampling_probs` and `top_logprobs` to a call and its tensors."""

import numbers
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from softfuse.core.call import NO_REQUEST, PENALTIES, PER_TOKEN_ROLES, TINY, Call, Options, Request, Tensors
from softfuse.dispatch import modes
from softfuse.dispatch.sites import ValueCheck
from softfuse.ops import checks
from softfuse.ops.checks import transforms
from softfuse.ops.sampling.family import call_of

MAX_WIDTH = 2**30
"""A row's weights are summed in 62-bit fixed point. At this width, each weight still has 31 bits."""

_Range = tuple[str, Callable[[Any], Any]]
_FRACTION: _Range = ("from 0 to 1", lambda x: (x >= 0) & (x <= 1))
_FINITE: _Range = ("finite in float32", lambda x: (x >= -checks.MAX_NUMBER) & (x <= checks.MAX_NUMBER))
_POSITIVE: _Range = ("positive, and finite in float32", lambda x: (x > 0) & (x <= checks.MAX_NUMBER))
_RANGES: dict[str, _Range] = {
    "temperature": ("zero or positive, and finite in float32", lambda x: (x >= 0) & (x <= checks.MAX_NUMBER)),
    "top_p": _FRACTION,
    "min_p": _FRACTION,
    "softcap": ("positive", lambda x: x > 0),
    "repetition_penalty": _POSITIVE,
    "frequency_penalty": _FINITE,
    "presence_penalty": _FINITE,
}
"""The ranges of the settings that are real numbers. The other settings are integers."""
_COUNTS: _Range = ("zero or positive", lambda x: x >= 0)
_MAY_BE_NONE = ("seed", "position", "top_k", "top_p", "min_p", "softcap")


def check_sampling(name: str, arguments: Mapping[str, Any]) -> tuple[Call, Tensors]:
    """Takes the public function's arguments, by name."""
    logits = arguments["logits"]
    checks.check_logits(name, "logits", logits)
    if logits.shape[-1] > MAX_WIDTH:
        raise ValueError(f"{name}: logits may have up to {MAX_WIDTH:,} tokens in a row, not {logits.shape[-1]:,}")
    if arguments.get("generator") is not None and arguments["seed"] is not None:
        raise ValueError(f"{name}: pass a seed or a generator, not both")
    check_generator(arguments.get("generator"), logits.device)
    call, tensors = Call(name, logits.dim() - 1, torch.float32), {"input": logits}
    for role in PER_TOKEN_ROLES:
        if arguments.get(role) is not None:
            tensors[role] = _check_per_token(name, role, arguments[role], logits)

    values: dict[str, Any] = {}
    for role in Request._fields:
        if role not in arguments or (arguments[role] is None and role in _MAY_BE_NONE):
            continue
        value = transforms.beside(arguments[role], logits)
        if role in PENALTIES and not _can_penalise(role, tensors):
            _check_off(name, role, value)
            continue
        if role in _RANGES and _varies(value):
            value = logits.new_ones((), dtype=torch.float32) * value
        if isinstance(value, Tensor):
            checks.check_beside(name, role, value, "logits", logits)
            tensors[role] = transforms.per_row(call, role, _check_per_row(name, role, value), logits)
        else:
            values[role] = _check_number(name, role, value)

    if name == "top_logprobs":
        values["top_k"] = _check_n(arguments["n"], logits.shape[-1])
        if arguments["tokens"] is not None:
            tensors["token"] = _check_tokens(call, arguments["tokens"], logits)
    return call_of(name, Request(**values), tensors), tensors


def with_request(roles: Collection[str], first: Mapping[str, Any], call: Call, *given: Any) -> Call:
    """The call with other numbers, for a replay. `first` has those that it was checked with, whose types are alike."""
    changed = {}
    for (role, old), value in zip(first.items(), given, strict=True):
        if value != old:
            if role in PENALTIES and not _can_penalise(role, roles):
                _check_off(call.name, role, value)
            changed[role] = _check_number(call.name, role, value)
    return Call(call.name, call.dim, call.dtype, call.options, call.request._replace(**changed))


def value_checks(roles: Sequence[str | None], tensors: Tensors) -> tuple[ValueCheck, ...]:
    """What a replay has to check again, if its tensors have these roles."""
    checked = [role for role in (*_RANGES, "counts", "token") if role in roles and role in tensors]
    return tuple(partial(_check_given, r, roles.index(r)) for r in checked if modes.can_read_values(tensors[r]))


def _check_given(role: str, place: int, call: Call, given: Sequence[Tensor]) -> None:
    if role == "token":
        _check_within(call, given[place], given[0])
    else:
        _check_range(call.name, role, given[place])


def _varies(value: Any) -> bool:
    """Whether a compiler has made a float symbolic. As an operator's argument, each value would need its own graph."""
    if not torch.compiler.is_compiling() or not isinstance(value, float | torch.SymFloat):
        return False
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return not has_static_value(value)


def check_generator(generator: Any, device: torch.device) -> None:
    if generator is not None and not isinstance(generator, torch.Generator):
        raise TypeError(f"sample: generator must be a torch.Generator, not {type(generator).__name__}")
    if generator is not None and generator.device.type != device.type:
        raise RuntimeError(f"sample: generator is on {generator.device}, but the logits are on {device}")


def _can_penalise(penalty: str, roles: Collection[str]) -> bool:
    return "counts" in roles or (penalty == "repetition_penalty" and "in_prompt" in roles)


def _check_off(name: str, penalty: str, value: Any) -> None:
    """A penalty without the tokens to penalise would silently do nothing."""
    if isinstance(value, Tensor) or _check_number(name, penalty, value) != getattr(NO_REQUEST, penalty):
        needed = "counts or in_prompt" if penalty == "repetition_penalty" else "counts"
        raise ValueError(f"{name}: {penalty} needs {needed}, to know which tokens to penalise")


def _check_per_token(name: str, role: str, value: Tensor, logits: Tensor) -> Tensor:
    """Returns the tensor with the rank of the logits."""
    checks.check_beside(name, role, value, "logits", logits)
    *rows, width = logits.shape
    meaning = "a value for each token"
    if role == "bias":
        if value.dtype not in checks.FLOATS:
            raise TypeError(f"{name}: bias must be floating, not {value.dtype}")
        value = value.float() if value.dtype == torch.float64 != logits.dtype else value
    elif role == "counts":
        checks.check_integers(name, role, value)
    elif value.dtype == torch.int32:
        width, meaning = (width + 31) // 32, "a bit for each token, since it is int32"
    elif value.dtype != torch.bool:
        raise TypeError(f"{name}: {role} must be boolean, or int32 with a bit for each token, not {value.dtype}")
    is_whole = role == "bias" or (value.dim() > 0 and value.shape[-1] == width)
    if not (is_whole and transforms.broadcasts(value.shape, (*rows, width))):
        raise RuntimeError(
            f"{name}: {role} must have {meaning}, in shape {(*rows, width)} or one that broadcasts over the rows,"
            f" not {tuple(value.shape)}"
        )
    if role == "counts" and modes.can_read_values(value):
        _check_range(name, role, value)
    return transforms.with_rank(value, logits.dim())


def _check_n(n: int, width: int) -> int:
    n = checks.check_varying_integer("top_logprobs", "n", n)
    if not 0 <= n <= width:
        raise ValueError(f"top_logprobs: n must be from 0 to the {width} tokens of a row, not {n}")
    return n


def _check_tokens(call: Call, tokens: Tensor, logits: Tensor) -> Tensor:
    checks.check_beside(call.name, "tokens", tokens, "logits", logits)
    checks.check_integers(call.name, "tokens", tokens)
    if tokens.shape != logits.shape[:-1]:
        rows = tuple(logits.shape[:-1])
        raise ValueError(f"{call.name}: tokens must have shape {rows}, one for each row, not {tuple(tokens.shape)}")
    if modes.can_read_values(tokens):
        _check_within(call, tokens, logits)
    return checks.as_indices(tokens).unsqueeze(-1)


def _check_within(call: Call, tokens: Tensor, logits: Tensor) -> None:
    """A token of -1 is allowed, because `sample` gives it for a row that has no distribution."""
    checks.check_within(call._replace(options=Options(ignore_index=-1)), tokens, logits.shape[-1])


def _check_per_row(name: str, role: str, value: Tensor) -> Tensor:
    if role not in _RANGES:
        if value.dtype in (torch.uint16, torch.uint32, torch.uint64):
            return value.long()
        checks.check_integers(name, role, value)
        return checks.as_indices(value)
    if value.dtype not in checks.FLOATS + checks.INTEGERS:
        raise TypeError(f"{name}: {role} must hold real numbers, not {value.dtype}")
    if modes.can_read_values(value):
        _check_range(name, role, value)
    return transforms.narrowed(value)


def _range(name: str, role: str) -> _Range:
    """`top_logprobs` has no greedy limit, in which all but one log-probability would be -inf."""
    if role == "counts":
        return _COUNTS
    return _POSITIVE if (name, role) == ("top_logprobs", "temperature") else _RANGES[role]


def _check_range(name: str, role: str, value: Tensor) -> None:
    allowed, is_allowed = _range(name, role)
    for extreme in checks.extremes(value) if value.numel() else ():
        if not is_allowed(extreme):
            raise ValueError(f"{name}: {role} must be {allowed}, but holds {extreme}")


def _check_number(name: str, role: str, value: Any) -> Any:
    if role not in _RANGES:
        if role == "seed" and isinstance(value, numbers.Integral) and 2**63 <= value < 2**64:  # type: ignore[operator]
            return int(value) - 2**64  # `torch.initial_seed()` is unsigned.
        return checks.check_varying_integer(name, role, value)
    allowed, is_allowed = _range(name, role)
    value = checks.check_number(name, role, value)
    if not is_allowed(value):
        raise ValueError(f"{name}: {role} must be {allowed}, not {value}")
    return TINY if 0 < value < TINY else value
