"""What the benchmark measures."""

import math
from dataclasses import dataclass

import torch

from softfuse.cuda import operations, traffic

OPERATIONS = ("softmax", "log_softmax", "rms_softmax", "logsumexp")
DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16, "float32": torch.float32}
WIDTHS = (128, 1024, 4096, 16384, 32768, 50257, 128256, 131072, 151936, 262144, 262208)
"""The odd-looking ones are the vocabularies of GPT-2, Llama 3, Qwen 3 and Gemma 3."""
GPU_VALUES = 2**27
"""Far more than any L2 cache holds."""
CPU_VALUES = 2**22


@dataclass(frozen=True)
class Case:
    operation: str
    shape: tuple[int, ...]
    dtype: str
    dim: int = -1
    backward: bool = False
    """Whether the backward pass is timed together with the forward one."""

    def __post_init__(self) -> None:
        if self.operation not in OPERATIONS:
            raise ValueError(f"operation must be one of {', '.join(OPERATIONS)}, not {self.operation!r}")
        if self.dtype not in DTYPES:
            raise ValueError(f"dtype must be one of {', '.join(DTYPES)}, not {self.dtype!r}")
        if not self.shape or min(self.shape) < 1:
            raise ValueError(f"shape must be one or more positive sizes, not {self.shape}")
        if not -len(self.shape) <= self.dim < len(self.shape):
            raise ValueError(f"dim {self.dim} is out of range for shape {self.shape}")

    @property
    def title(self) -> str:
        return f"{self.operation}, forward + backward" if self.backward else self.operation

    @property
    def on_last_dim(self) -> bool:
        return self.dim in (-1, len(self.shape) - 1)

    @property
    def tensor_bytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize

    @property
    def least_bytes(self) -> int:
        """What must cross the memory bus: each operand once, in each direction that is timed."""
        names = [self.operation, f"{self.operation}_backward"][: 1 + self.backward]
        dim, dtype = self.dim % len(self.shape), DTYPES[self.dtype]
        return sum(traffic.count(operations.OPERATIONS[name], self.shape, dim, dtype).total for name in names)

    def __str__(self) -> str:
        along = "" if self.on_last_dim else f", dim {self.dim}"
        return f"{' × '.join(map(str, self.shape))} {self.dtype}{along}"


def values_that_fit(values: int, room: int) -> int:
    """Halved until a float32 tensor of them takes no more than `room` bytes."""
    while values > CPU_VALUES and values * 4 > room:
        values //= 2
    return values


def _over_widths(operations: tuple[str, ...], values: int, backward: bool = False) -> list[Case]:
    return [
        Case(operation, (max(values // width, 1), width), dtype, backward=backward)
        for operation in operations
        for dtype in ("bfloat16", "float32")
        for width in WIDTHS
    ]


def suites(values: int) -> dict[str, list[Case]]:
    """By name. The large cases hold about `values` values."""
    side = 1 << (values.bit_length() - 1) // 2
    images = max(1, 16 * values // GPU_VALUES)
    named = {
        "quick": [
            Case("softmax", (values // 4096, 4096), "bfloat16"),
            Case("softmax", (values // 50257, 50257), "bfloat16"),
            Case("softmax", (values // 131072, 131072), "float32"),
            Case("softmax", (1, 131072), "float32"),
            Case("log_softmax", (values // 128256, 128256), "bfloat16", backward=True),
        ],
        "forward": _over_widths(OPERATIONS, values),
        "backward": _over_widths(OPERATIONS, values, backward=True),
        "few-rows": [
            Case(operation, (rows, 131072), "float32")
            for operation in ("softmax", "rms_softmax")
            for rows in (1, 16, 32, 64)
        ],
        "columns": [
            Case("softmax", shape, dtype, dim)
            for shape, dim in (((side, side), 0), ((images, 21, 512, 512), 1))
            for dtype in ("bfloat16", "float32")
        ],
    }
    return named | {"all": [case for name, cases in named.items() if name != "quick" for case in cases]}
