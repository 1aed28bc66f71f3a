"""The benchmark's suites: named lists of cases, sized for the device."""

import math
from collections.abc import Iterable
from dataclasses import replace

import torch

from softfuse.lab.bench.cases import (
    BOUNDED,
    CPU_VALUES,
    DECODE,
    DIVERGENCES,
    DRAFT,
    DTYPES,
    FP8_DECODE,
    FROZEN,
    GPU_VALUES,
    IGNORING,
    LOSSES,
    MASKED,
    MIXED,
    PACKED,
    PAGED_PREFILL,
    ROW_OPERATIONS,
    SAMPLING,
    WITH_ENTROPY,
    Case,
)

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
HEAD_SIZES = ((896, 151936), (2048, 128256), (4096, 128256))
"""The heads of Qwen 2.5 0.5B, Llama 3.2 1B and Llama 3 8B."""
TINY = (4, 16)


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


def _serving(values: int, room: float) -> list[Case]:
    """Cases that share kernels are adjacent. The token counts shrink until the largest cache fits in `room` bytes."""

    def shrunk(divisor: int) -> list[Case]:
        packed, chunk, keys = 16384 // divisor, 2048 // divisor, 4096 // divisor
        return [
            *(
                Case(PACKED, (sequences, 32, packed, 128), "bfloat16", backward=backward)
                for backward in (False, True)
                for sequences in (12, 128)
            ),
            *(Case(operation, (1, 32, chunk, chunk + 2 * keys, 128), "bfloat16") for operation in PAGED_PREFILL),
            Case(MIXED, (64, 32, chunk, keys, 128), "bfloat16"),
            Case(DRAFT, (16, 32, 4, keys, 128), "bfloat16"),
            Case(FP8_DECODE, (64, 32, keys, 128), "bfloat16"),
        ]

    divisor = _token_divisor(values)
    while divisor < 128 and any(case.tensor_bytes > room for case in shrunk(divisor)):
        divisor *= 2
    return shrunk(divisor)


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
        *(Case(operation, (16, 131072), "float32") for operation in ("logsumexp", "flat_top_p")),
        Case("cross_entropy", (16, 131072), "float32", backward=True),
        *(
            Case(operation, shape, dtype, backward=backward)
            for operation in ("softmax", "log_softmax")
            for backward in (False, True)
            for dtype in ("bfloat16", "float32")
            for shape in ((32, 128256), (1024, 4096), (32, 4096), (1024, 128))
        ),
    ]


def by_name(values: int, room: float = math.inf) -> dict[str, list[Case]]:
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
        "divergence": [Case(name, (max(tokens // 2, 1), 151936), "bfloat16", backward=True) for name in DIVERGENCES],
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
    apart = {
        "hopper": _hopper(values),
        "serving": _serving(values, room),
        "head": _head(values, room),
        "sweep": _sweep(values),
        "cpu": _for_a_cpu(),
    }
    return named | {"all": everything} | apart
