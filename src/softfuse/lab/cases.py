"""What the benchmark measures."""

import math
from dataclasses import dataclass

import torch

from softfuse.cuda import traffic
from softfuse.lab.jobs import Job

ROW_OPERATIONS = ("softmax", "log_softmax", "rms_softmax", "logsumexp")
MASKED = {
    "causal_softmax": "softmax+causal",
    "bool_masked_softmax": "softmax+bool",
    "additive_masked_softmax": "softmax+additive",
}
LOSSES = {"cross_entropy": "cross_entropy", "inplace_cross_entropy": "cross_entropy"}
FUSED = MASKED | LOSSES | {"token_logprobs": "token_logprobs"}
"""With the name of each one's `Job`. They run along the last dim."""
OPERATIONS = (*ROW_OPERATIONS, *FUSED)
DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16, "float32": torch.float32}
WIDTHS = (128, 1024, 4096, 16384, 32768, 50257, 128256, 131072, 151936, 262144, 262208)
"""The odd-looking ones are the vocabularies of GPT-2, Llama 3, Qwen 3 and Gemma 3."""
GPU_VALUES = 2**27
"""Far more than any L2 cache holds."""
CPU_VALUES = 2**22
MAX_VALUES = 2**56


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
        if math.prod(self.shape) > MAX_VALUES:
            raise ValueError(f"shape {self.shape} has more values than any memory holds")
        if self.operation in FUSED and not (self.on_last_dim and len(self.shape) > 1):
            raise ValueError(f"shape must have two or more sizes for {self.operation}, and dim must be the last")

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
    def jobs(self) -> list[Job]:
        """The kernels that are timed."""
        name, plus, variant = FUSED.get(self.operation, self.operation).partition("+")
        names = [name, f"{name}_backward"][: 1 + self.backward]
        return [
            Job(name + plus + variant, DTYPES[self.dtype], self.shape, self.dim % len(self.shape)) for name in names
        ]

    @property
    def least_bytes(self) -> int:
        """What must cross the memory bus: each operand once, in each direction that is timed."""
        return sum(traffic.of_call(*job.operands("meta")).total for job in self.jobs)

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


def suites(values: int, room: float = math.inf) -> dict[str, list[Case]]:
    """By name. The large cases hold about `values` values. The losses hold more, in no more than `room` bytes."""
    side = 1 << (values.bit_length() - 1) // 2
    images = max(1, 16 * values // GPU_VALUES)
    tokens, keys = 8192 * values // GPU_VALUES, min(side // 4, 2048)
    heads = values // keys**2
    while tokens > 1 and tokens * 151936 * torch.bfloat16.itemsize > room:
        tokens //= 2
    named = {
        "quick": [
            Case("softmax", (values // 4096, 4096), "bfloat16"),
            Case("softmax", (values // 50257, 50257), "bfloat16"),
            Case("softmax", (values // 131072, 131072), "float32"),
            Case("softmax", (1, 131072), "float32"),
            Case("log_softmax", (values // 128256, 128256), "bfloat16", backward=True),
        ],
        "forward": _over_widths(ROW_OPERATIONS, values),
        "backward": _over_widths(ROW_OPERATIONS, values, backward=True),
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
        "masks": [Case(operation, (2, heads, keys, keys), "bfloat16") for operation in MASKED],
        "losses": [
            *(Case(loss, (tokens, width), "bfloat16", backward=True) for loss in LOSSES for width in (50257, 128256)),
            Case("token_logprobs", (tokens, 151936), "bfloat16"),
        ],
    }
    return named | {"all": [case for name, cases in named.items() if name != "quick" for case in cases]}
