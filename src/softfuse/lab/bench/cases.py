"""What the benchmark measures."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch

from softfuse.core import traffic
from softfuse.lab.jobs import Job

ROW_OPERATIONS = ("softmax", "log_softmax", "rms_softmax", "logsumexp")
MASKED = {
    "causal_softmax": "softmax+causal",
    "bool_masked_softmax": "softmax+bool",
    "additive_masked_softmax": "softmax+additive",
}
LOSSES = {"cross_entropy": "cross_entropy", "inplace_cross_entropy": "cross_entropy"}
FUSED = MASKED | LOSSES | {"token_logprobs": "token_logprobs"}
"""The operations with a mask or tokens, mapped to the name of their `Job`. They run along the last dim."""
PREFILL = ("attention", "causal_attention", "grouped_attention", "padded_attention", "windowed_attention")
DECODE = ("paged_attention", "uneven_paged_attention")
ATTENTION = PREFILL + DECODE
"""The attention operations. The shape of such a case is (batch, query heads, tokens, dim)."""
GROUP = 4
"""Query heads per KV head, in grouped and paged attention."""
WINDOW = 1024
"""The keys that a query of windowed attention sees, counting its own."""
PAGE = 16
SAMPLING: dict[str, dict[str, float]] = {
    "sample": {},
    "unseeded_sample": {},
    **{f"{kind}top_k_top_p": {"top_k": 50, "top_p": 0.9} for kind in ("", "flat_")},
    **{f"{kind}top_p": {"top_p": 0.9} for kind in ("", "flat_")},
}
"""The sampling operations, mapped to their filters."""
BOUNDED, IGNORING, FROZEN = (f"{kind}_linear_cross_entropy" for kind in ("bounded", "ignoring", "frozen"))
HEAD_LOSSES = ("linear_cross_entropy", BOUNDED, IGNORING, FROZEN)
WITH_ENTROPY = "linear_token_logprobs_entropy"
HEAD = (*HEAD_LOSSES, "linear_token_logprobs", WITH_ENTROPY)
"""The LM head's operations. The shape of such a case is (tokens, hidden size, vocabulary)."""
HEAD_SIZES = ((896, 151936), (2048, 128256), (4096, 128256))
"""The heads of Qwen 2.5 0.5B, Llama 3.2 1B and Llama 3 8B."""
OPERATIONS = (*ROW_OPERATIONS, *FUSED, *ATTENTION, *SAMPLING, *HEAD)
DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16, "float32": torch.float32}
WIDTHS = (128, 1024, 4096, 16384, 32768, 50257, 128256, 131072, 151936, 262144, 262208)
"""The widths that are not powers of two are the vocabulary sizes of GPT-2, Llama 3, Qwen 3 and Gemma 3."""
SWEPT_WIDTHS = sorted(
    (
        *(2**power for power in range(3, 23)),
        *(9, 31, 33, 127, 129, 1023, 1025, 8191, 8193, 65535, 65537, 2**20 + 1),
        *(197, 3001),
        *(32000, 50257, 128256, 151936, 201088, 262208),
    )
)
"""Powers of two, their neighbours, two more primes, and vocabulary sizes."""
SWEPT_ROWS = (1, 32, 1024, 32768, 10**6)
GPU_VALUES = 2**27
"""The number of values in a large case on a GPU. It is far more than any L2 cache holds."""
CPU_VALUES = 2**22
MAX_VALUES = 2**56
TINY = (4, 16)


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
        if self.operation in ATTENTION and not (self.on_last_dim and len(self.shape) == 4):
            raise ValueError(f"shape must be BATCHxHEADSxTOKENSxDIM for {self.operation}, and dim must be the last")
        if self.operation in HEAD and not (self.on_last_dim and len(self.shape) == 3):
            raise ValueError(f"shape must be TOKENSxHIDDENxVOCABULARY for {self.operation}, and dim must be the last")
        if self.is_grouped and self.shape[1] % GROUP:
            raise ValueError(f"shape must have a multiple of {GROUP} heads for {self.operation}, not {self.shape[1]}")
        if self.operation in SAMPLING and not self.is_matrix:
            raise ValueError(f"shape must be ROWSxWIDTH for {self.operation}, and dim must be the last")
        if self.backward and not self.has_backward:
            raise ValueError(f"backward does not apply to {self.operation}")

    @property
    def title(self) -> str:
        return f"{self.operation}, forward + backward" if self.backward else self.operation

    @property
    def on_last_dim(self) -> bool:
        return self.dim in (-1, len(self.shape) - 1)

    @property
    def is_matrix(self) -> bool:
        """Whether its shape is rows by width."""
        return self.on_last_dim and len(self.shape) == 2

    @property
    def tensor_bytes(self) -> int:
        """The size of the input. That is the keys and values in decoding, and the larger operand of an LM head."""
        if self.operation in HEAD:
            return max(self.shape[0], self.shape[2]) * self.shape[1] * DTYPES[self.dtype].itemsize
        size = math.prod(self.shape) * DTYPES[self.dtype].itemsize
        return 2 * size // GROUP if self.operation in DECODE else size

    @property
    def is_large(self) -> bool:
        """Whether the input is far larger than any L2 cache: over three quarters of `GPU_VALUES`."""
        return 4 * math.prod(self.shape) > 3 * GPU_VALUES

    @property
    def has_backward(self) -> bool:
        return self.operation not in (*DECODE, *SAMPLING)

    @property
    def is_grouped(self) -> bool:
        return self.operation in ("grouped_attention", *DECODE)

    @property
    def key_heads(self) -> int:
        return self.shape[1] // GROUP if self.is_grouped else self.shape[1]

    @property
    def lengths(self) -> list[int]:
        """The length of each paged sequence. In an uneven batch, all but the first are an eighth of the mean length."""
        batch, _, tokens, _ = self.shape
        others = [tokens if self.operation == "paged_attention" else max(tokens // 8, 1)] * (batch - 1)
        return [batch * tokens - sum(others), *others]

    @property
    def padding(self) -> list[int]:
        """The left padding of each sequence in padded attention, from none to nearly half of the tokens."""
        batch, _, tokens, _ = self.shape
        return [row * tokens // (2 * batch) for row in range(batch)]

    @property
    def flops(self) -> float:
        """The FLOPs of prefill: two matmuls over the scores that are not masked, and five more in a backward pass."""
        batch, heads, tokens, dim = self.shape
        scores = batch * tokens**2 / (1 if self.operation == "attention" else 2)
        if self.operation == "padded_attention":
            scores = sum((tokens - padding) ** 2 / 2 for padding in self.padding)
        if self.operation == "windowed_attention":
            scores -= batch * max(tokens - WINDOW, 0) ** 2 / 2
        return 2 * heads * scores * dim * (7 if self.backward else 2)

    @property
    def jobs(self) -> list[Job]:
        """The row kernels that are timed."""
        if self.operation in (*ATTENTION, *HEAD):
            return []
        if self.operation in SAMPLING:
            return [Job("sample+filters" if SAMPLING[self.operation] else "sample", DTYPES[self.dtype], self.shape, 1)]
        name, plus, variant = FUSED.get(self.operation, self.operation).partition("+")
        names = [name, f"{name}_backward"][: 1 + self.backward]
        return [
            Job(name + plus + variant, DTYPES[self.dtype], self.shape, self.dim % len(self.shape)) for name in names
        ]

    @property
    def least_bytes(self) -> int:
        """The minimum memory traffic: each operand is read or written once in each pass that is timed."""
        if self.operation in DECODE:
            return self.tensor_bytes
        return sum(traffic.of_call(*job.operands("meta")).total for job in self.jobs)

    def __str__(self) -> str:
        along = "" if self.on_last_dim else f", dim {self.dim}"
        return f"{' × '.join(map(str, self.shape))} {self.dtype}{along}"


def values_that_fit(values: int, room: int) -> int:
    """Halves `values` until a float32 tensor of that size fits in `room` bytes, or it reaches `CPU_VALUES`."""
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


def _sweep(values: int) -> list[Case]:
    """The full grid for softmax, which every peer offers, and a coarser one for operations that share its schedules."""

    def grid(operation: str, dtype: str, widths: Iterable[int], rows: Iterable[int], backward: bool) -> list[Case]:
        return [
            Case(operation, (count, width), dtype, backward=backward)
            for width in widths
            for count in (*(count for count in rows if 2 * count * width <= values), max(values // width, 1))
        ]

    others = [
        *((operation, False) for operation in ("log_softmax", "logsumexp", "rms_softmax", "token_logprobs")),
        *((operation, True) for operation in ("softmax", "cross_entropy")),
    ]
    coarse = (33, 128, 1025, 4096, 50257, 131072, 2**20)
    return [
        *(case for dtype in DTYPES for case in grid("softmax", dtype, SWEPT_WIDTHS, SWEPT_ROWS, False)),
        *(case for operation, backward in others for case in grid(operation, "bfloat16", coarse, [32], backward)),
    ]


def _token_divisor(values: int) -> int:
    """The divisor of attention's token counts. A CPU trails a GPU by more in attention than in bandwidth."""
    return 1 if values > CPU_VALUES else 16


def _prefill(values: int) -> list[Case]:
    short, long = 4096 // _token_divisor(values), 16384 // _token_divisor(values)
    shapes = {
        "causal_attention": [(4, 16, short, 128), (1, 16, long, 128), (4, 32, short, 64), (1, 32, long, 64)],
        "attention": [(4, 16, short, 128)],
        "grouped_attention": [(2, 32, short, 128)],
        "padded_attention": [(4, 16, short, 128)],
    }
    shapes["causal_attention"] += [(32, 16, short // 8, 128), (4, 16, short, 96), (4, 8, short, 256)]
    return [
        Case(operation, shape, "bfloat16", backward=backward)
        for operation in shapes
        for backward in (False, True)
        for shape in shapes[operation]
    ]


def _hopper(values: int) -> list[Case]:
    """Prefill with 16,384 tokens in a batch and a hidden size of about 2,048. Cases that share kernels are adjacent."""

    def case(operation: str, tokens: int, dim: int, dtype: str = "bfloat16") -> Case:
        return Case(operation, (16384 // tokens, 2048 // dim, tokens // _token_divisor(values), dim), dtype)

    forward = [
        *(case("causal_attention", tokens, dim) for dim in (64, 128) for tokens in (512, 1024, 4096, 16384)),
        *(case("attention", tokens, dim) for dim in (64, 128) for tokens in (1024, 4096, 16384)),
        case("causal_attention", 4096, 128, "float16"),
        case("causal_attention", 4096, 96),
        case("causal_attention", 4096, 256),
        case("grouped_attention", 4096, 128),
        case("windowed_attention", 8192, 128),
    ]
    return [*forward, *(replace(each, backward=True) for each in forward)]


def _decode(values: int, room: float) -> list[Case]:
    sizes = [
        *(("paged_attention", *size) for size in ((64, 4096), (16, 4096), (1, 32768), (256, 512))),
        (DECODE[1], 64, 4096),
    ]
    cases = [
        Case(name, (batch, 32, tokens // _token_divisor(values), 128), "bfloat16") for name, batch, tokens in sizes
    ]
    while cases[0].tensor_bytes > room and cases[0].shape[2] > 1:
        cases = [replace(case, shape=(*case.shape[:2], case.shape[2] // 2, 128)) for case in cases]
    return cases


def _head(values: int, room: float) -> list[Case]:
    """Cases that share kernels are adjacent. The vocabularies shrink until the largest head fits in `room` bytes."""
    fewer, narrower, smaller = (1, 1, 1) if values > CPU_VALUES else (64, 16, 256)
    most = max(hidden * vocabulary for hidden, vocabulary in HEAD_SIZES) * torch.bfloat16.itemsize // narrower
    while most // smaller > room and smaller < 256:
        smaller *= 2

    def case(operation: str, head: tuple[int, int], tokens: int = 8192, dtype: str = "bfloat16") -> Case:
        return Case(operation, (tokens // fewer, head[0] // narrower, head[1] // smaller), dtype, backward=True)

    cases = []
    for head in HEAD_SIZES:
        cases += [case(operation, head) for operation in ("linear_cross_entropy", BOUNDED, IGNORING)]
        cases += [case("linear_cross_entropy", head, 65536)]
        cases += [case("linear_cross_entropy", head, 512)] * (head == HEAD_SIZES[0])
        cases += [case(FROZEN, head)] * (head == HEAD_SIZES[1])
        cases += [case("linear_token_logprobs", head), case(WITH_ENTROPY, head)]
        cases += [replace(case(WITH_ENTROPY, head), backward=False)]
    return [*cases, case("linear_cross_entropy", HEAD_SIZES[1], dtype="float16")]


def _for_a_cpu() -> list[Case]:
    shapes = (TINY, (1, 131072), (16, 131072), (512, 4096), (4096, 4096))
    operations = ("softmax", "rms_softmax", "bool_masked_softmax", "additive_masked_softmax", "token_logprobs")
    return [
        *(Case(operation, shape, "float32") for operation in (*operations, "top_k_top_p") for shape in shapes),
        *(Case("softmax", shape, "float32") for shape in ((65536, 8), (16384, 50), (4096, 128))),
        Case("softmax", (4096, 4096), "float32", 0),
        *(Case("softmax", (16, 131072), dtype) for dtype in ("bfloat16", "float16")),
        *(Case(operation, (16, 131072), "float32") for operation in ("log_softmax", "logsumexp", "flat_top_p")),
        *(Case(operation, (16, 131072), "float32", backward=True) for operation in ("softmax", "cross_entropy")),
    ]


def suites(values: int, room: float = math.inf) -> dict[str, list[Case]]:
    """The suites by name. A large case has about `values` values. The losses have more, within `room` bytes."""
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
        "attention": _prefill(values),
        "decode": _decode(values, room),
        "sampling": [
            Case(operation, (rows, 151936), "float32")
            for operation in SAMPLING
            for rows in (1, 8, 16, 32, 64, 256)
            if rows * 151936 <= values
        ],
    }
    everything = [case for name, cases in named.items() if name != "quick" for case in cases]
    apart = {"hopper": _hopper(values), "head": _head(values, room), "sweep": _sweep(values), "cpu": _for_a_cpu()}
    return named | {"all": everything} | apart
