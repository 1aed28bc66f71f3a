"""The schemas of torch.ops.softfuse.*: tensors by role, dim, dtype, the operation's own options, and the settings.

Exported graphs pass arguments by position, so an option that a released schema lacks comes last, with a default.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from softfuse.core.backend import Settings
from softfuse.core.call import Call, Options, Tensors
from softfuse.core.operations import OPERATIONS
from softfuse.ops.rows import multi_token


class _Extras(NamedTuple):
    """The optional tensors and the options that an operator takes, beyond the operation's required inputs."""

    roles: tuple[str, ...] = ()
    options: tuple[str, ...] = ()
    """Each option as the schema declares it: a type and a name."""
    appended: tuple[str, ...] = ()
    """The options that follow the settings. Each defaults to None."""


_MASKED = _Extras(
    ("mask", "lengths", "temperatures"), ("float scale", "float? softcap", "float temperature", "str? causal")
)
_SHARDED = ("str? group", "int? vocab_start")
_LOGPROBS = _Extras(("temperatures",), ("float? softcap", "float temperature", *_SHARDED), ("int? ignore_index",))
FORWARD = {
    "softmax": _MASKED,
    "log_softmax": _MASKED,
    "logsumexp": _Extras(),
    "rms_softmax": _Extras(options=("float eps",)),
    "cross_entropy": _Extras(
        ("weight", "token_weight"),
        ("float? softcap", "int? ignore_index", "float label_smoothing", "float z_loss", *_SHARDED),
    ),
    "token_logprobs": _LOGPROBS,
    multi_token.NAME: _LOGPROBS,
}
_EXTRAS = FORWARD | {
    f"{name}_backward": extras._replace(roles=("logits", *extras.roles)) if extras is _MASKED else extras
    for name, extras in FORWARD.items()
}
_ROLES = {name: OPERATIONS[multi_token.one_token_name(name)].inputs + extras.roles for name, extras in _EXTRAS.items()}
_OPTIONS = {name: tuple(option.split()[1] for option in extras.options) for name, extras in _EXTRAS.items()}
_APPENDED = {name: tuple(option.split()[1] for option in extras.appended) for name, extras in _EXTRAS.items()}
NAMES = tuple(_EXTRAS)


def schema(name: str) -> str:
    tensors = [f"Tensor{'?' if role in _EXTRAS[name].roles else ''} {role}" for role in _ROLES[name]]
    arguments = [*tensors, "int dim", "ScalarType dtype", *_EXTRAS[name].options, "str? backend", "bool invariant"]
    arguments += [f"{option}=None" for option in _EXTRAS[name].appended]
    return f"({', '.join(arguments)}) -> Tensor"


def pack(call: Call, tensors: Tensors, settings: Settings) -> tuple[Any, ...]:
    options = [getattr(call.options, option) for option in _OPTIONS[call.name]]
    appended = [getattr(call.options, option) for option in _APPENDED[call.name]]
    inputs = [tensors.get(role) for role in _ROLES[call.name]]
    return (*inputs, call.dim, call.dtype, *options, settings.backend, settings.invariant, *appended)


def unpack(name: str, arguments: Sequence[Any]) -> tuple[Call, Tensors, Settings]:
    roles = _ROLES[name]
    tensors = {role: tensor for role, tensor in zip(roles, arguments, strict=False) if tensor is not None}
    dim, dtype, *rest = arguments[len(roles) :]
    # Torch leaves out the last arguments if they have their default values.
    options = dict(zip((*_OPTIONS[name], "backend", "invariant", *_APPENDED[name]), rest, strict=False))
    settings = Settings(options.pop("backend"), options.pop("invariant"))
    return Call(name, dim, dtype, Options(**options)), tensors, settings
