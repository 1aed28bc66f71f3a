"""The host's side of kernels/sampling/arguments.cuh, where optional tensors are described at run time."""

from collections.abc import Callable, Mapping
from math import inf
from typing import Any

import torch

from softfuse.core.call import PER_TOKEN_ROLES, Call, Tensors
from softfuse.core.layout import Operand
from softfuse.core.operations import SETTING_ROLES
from softfuse.cuda.runtime.structs import Field, Struct

ROLES = (*SETTING_ROLES, *PER_TOKEN_ROLES)
MAX_ORDERED = 256
"""The longest list that the kernel of `top_logprobs` puts in order itself."""

_DTYPES = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_DTYPES_BY_NAME = {str(x).removeprefix("torch."): x for x in (*_DTYPES, torch.float16, torch.bfloat16, torch.float32)}
_FORMATS = {name: 16 * n + x.itemsize for n, (name, x) in enumerate({**_DTYPES_BY_NAME, "packed": torch.int32}.items())}
"""The code of each format, whose last hex digit is the size of an element. "packed" has a bit for each token."""
_REQUEST = tuple(f"request.{name}" for name in SETTING_ROLES)
_REQUEST_TYPES = ("u64", "u64", "i64", *["float"] * 3, "u64", *["float"] * 4, "i64")

DECLARATIONS = (
    f"namespace role {{ enum {{ {', '.join(ROLES)}, COUNT }}; }}",
    f"enum Format {{ ABSENT, {', '.join(f'{name.upper()} = {code}' for name, code in _FORMATS.items())} }};",
    f"[[maybe_unused]] constexpr int MAX_ORDERED = {MAX_ORDERED};",
)


def struct_around(row: list[Field], batch_dims: int) -> Struct:
    """`SampleArguments`, given the fields of the row kernels' `Arguments`."""
    fields = [
        *(Field(name, kind, is_spaced=True) for name, kind in zip(_REQUEST, _REQUEST_TYPES, strict=True)),
        Field("stride", "i64", (len(ROLES), batch_dims)),
        Field("step", "i64", (len(PER_TOKEN_ROLES),)),
        Field("format", "int", (len(ROLES),)),
        Field("optional", "char*", (len(ROLES),)),
        *(field._replace(name=f"row.{field.name}") for field in row),
    ]
    return Struct("SampleArguments", fields)


def packer(struct: Struct, row: Mapping[str, Any], optional: Mapping[str, Operand]) -> Callable[[Call], bytes]:
    """`row` has the values of the row kernels' `Arguments`."""
    absent = Operand(torch.uint8, 0, 0, 0, (0,) * len(row["size"]))
    operands = [optional.get(role, absent) for role in ROLES]
    fixed = {
        "stride": [stride * x.dtype.itemsize for x in operands for stride in x.strides],
        "step": [x.step * x.dtype.itemsize for x in operands[len(SETTING_ROLES) :]],
        "format": [_format(role, optional[role].dtype) if role in optional else 0 for role in ROLES],
    }
    request = struct.leading(_REQUEST[-1])
    others = struct.packer(fixed | {f"row.{name}": value for name, value in row.items()})(dict.fromkeys(_REQUEST, 0))
    pack, others = request.pack, others[request.size :]

    def packed(call: Call) -> bytes:
        """The kernel takes the two's complement of a negative seed, position or draw. A token of -1 is absent."""
        seed, position, top_k, temperature, top_p, min_p, draw, softcap, *penalties = call.request
        numbers = (seed % 2**64, position % 2**64, top_k, temperature, top_p, min_p, draw % 2**64, softcap or inf)
        return pack(*numbers, *penalties, -1) + others

    return packed


def epilogue(call: Call) -> Callable[[Tensors], None] | None:
    return _put_in_order if call.name == "top_logprobs" and call.request.top_k > MAX_ORDERED else None


def _put_in_order(operands: Tensors) -> None:
    """Sorts the n winners, which the kernel has left in token order. Adding zero makes -0 tie with +0."""
    ids, logprobs = operands["ids"], operands["output"]
    if operands["input"].numel():
        order = (operands["input"].gather(-1, ids.clamp(min=0)) + 0.0).argsort(dim=-1, descending=True, stable=True)
        ids.copy_(ids.gather(-1, order))
        logprobs.copy_(logprobs.gather(-1, order))


def _format(role: str, dtype: torch.dtype) -> int:
    is_packed = role in ("in_prompt", "allowed") and dtype == torch.int32
    return _FORMATS["packed" if is_packed else str(dtype).removeprefix("torch.")]
