"""The schemas of torch.ops.softfuse.*: tensors by role, dim, dtype, the operation's own options, and the settings."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from softfuse.core.backend import Settings
from softfuse.core.call import Call, Options, Tensors
from softfuse.core.operations import OPERATIONS


class _Extras(NamedTuple):
    """The optional tensors and the options that an operator takes, beyond the operation's required inputs."""

    roles: tuple[str, ...] = ()
    options: tuple[str, ...] = ()
    """Each option as the schema declares it: a type and a name."""


_MASKED = _Extras(
    ("mask", "lengths", "temperatures"), ("float scale", "float? softcap", "float temperature", "str? causal")
)
_SHARDED = ("str? group", "int? vocab_start")
FORWARD = {
    "softmax": _MASKED,
    "log_softmax": _MASKED,
    "logsumexp": _Extras(),
    "rms_softmax": _Extras(options=("float eps",)),
    "cross_entropy": _Extras(
        ("weight", "token_weight"),
        ("float? softcap", "int? ignore_index", "float label_smoothing", "float z_loss", *_SHARDED),
    ),
    "token_logprobs": _Extras(("temperatures",), ("float? softcap", "float temperature", *_SHARDED)),
}
_EXTRAS = FORWARD | {
    f"{name}_backward": extras._replace(roles=("logits", *extras.roles)) if extras is _MASKED else extras
    for name, extras in FORWARD.items()
}
_ROLES = {name: OPERATIONS[name].inputs + extras.roles for name, extras in _EXTRAS.items()}
_OPTIONS = {name: tuple(option.split()[1] for option in extras.options) for name, extras in _EXTRAS.items()}
NAMES = tuple(_EXTRAS)


def schema(name: str) -> str:
    tensors = [f"Tensor{'?' if role in _EXTRAS[name].roles else ''} {role}" for role in _ROLES[name]]
    arguments = [*tensors, "int dim", "ScalarType dtype", *_EXTRAS[name].options, "str? backend", "bool invariant"]
    return f"({', '.join(arguments)}) -> Tensor"


def pack(call: Call, tensors: Tensors, settings: Settings) -> tuple[Any, ...]:
    options = [getattr(call.options, option) for option in _OPTIONS[call.name]]
    inputs = [tensors.get(role) for role in _ROLES[call.name]]
    return (*inputs, call.dim, call.dtype, *options, settings.backend, settings.invariant)


def unpack(name: str, arguments: Sequence[Any]) -> tuple[Call, Tensors, Settings]:
    roles = _ROLES[name]
    tensors = {role: tensor for role, tensor in zip(roles, arguments, strict=False) if tensor is not None}
    dim, dtype, *options, backend, invariant = arguments[len(roles) :]
    call = Call(name, dim, dtype, Options(**dict(zip(_OPTIONS[name], options, strict=True))))
    return call, tensors, Settings(backend, invariant)
