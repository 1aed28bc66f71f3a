"""The benchmark's operations, and a case: one of them at one shape and dtype."""

import math
from dataclasses import dataclass
from itertools import accumulate, cycle, islice, pairwise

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
DIVERGENCES = {"forward_kl": "divergence", "jensen_shannon": "divergence+mixture", "reverse_kl": "divergence+reverse"}
BETAS = dict(zip(DIVERGENCES, (0.0, 0.5, 1.0), strict=True))
AVERAGED = LOSSES | DIVERGENCES
"""The operations whose result is a mean over the rows."""
FUSED = MASKED | AVERAGED | {"token_logprobs": "token_logprobs"}
"""The operations with a mask, tokens or a teacher, mapped to the name of their `Job`. They run along the last dim."""
PREFILL = ("attention", "causal_attention", "grouped_attention", "padded_attention", "windowed_attention")
DECODE = ("paged_attention", "uneven_paged_attention")
ATTENTION = PREFILL + DECODE
"""The attention operations. The shape of such a case is (batch, query heads, tokens, dim)."""
GROUP = 4
"""Query heads per KV head, in grouped and paged attention."""
WINDOW = 1024
"""The keys that a query of windowed attention sees, counting its own."""
PAGE = 16
PACKED = "packed_attention"
"""The shape of such a case is (sequences, query heads, tokens of all the sequences, dim)."""
PACKED_LENGTHS = (1500, 250, 4000, 850, 64, 2500, 600, 3100, 120, 1900, 400, 1100)
"""The lengths of 12 packed sequences with 16,384 tokens. Other shapes repeat these lengths, and scale them."""
PREFILL_64, FP8_PREFILL, FP8_DECODE = "paged_prefill_64", "fp8_paged_prefill", "fp8_paged_attention"
PAGED_PREFILL = ("paged_prefill", PREFILL_64, FP8_PREFILL)
MIXED, DRAFT = "mixed_paged_attention", "draft_paged_attention"
WITH_QUERIES = (*PAGED_PREFILL, MIXED, DRAFT)
"""The shape of such a case is (sequences, query heads, queries, keys, dim). The queries count among the keys."""
FP8 = (FP8_PREFILL, FP8_DECODE)
SERVING = (PACKED, *WITH_QUERIES, FP8_DECODE)
"""Causal attention with grouped queries, on packed sequences or a paged cache. `FP8_DECODE` has `DECODE`'s shape."""
PENALISED = "penalised_top_k_top_p"
"""Sampling with all three penalties and a grammar mask."""
TOP_LOGPROBS = {f"top_{n}_logprobs": n for n in (5, 20)}
SAMPLING: dict[str, dict[str, float]] = {
    "sample": {},
    "unseeded_sample": {},
    **{f"{kind}top_k_top_p": {"top_k": 50, "top_p": 0.9} for kind in ("", "flat_")},
    **{f"{kind}top_p": {"top_p": 0.9} for kind in ("", "flat_")},
    **{operation: {"top_k": 50, "top_p": 0.9} for operation in (PENALISED, "sampling_probs")},
    **{operation: {} for operation in TOP_LOGPROBS},
}
"""The sampling operations, mapped to their filters."""
BOUNDED, IGNORING, FROZEN = (f"{kind}_linear_cross_entropy" for kind in ("bounded", "ignoring", "frozen"))
HEAD_LOSSES = ("linear_cross_entropy", BOUNDED, IGNORING, FROZEN)
WITH_ENTROPY = "linear_token_logprobs_entropy"
HEAD = (*HEAD_LOSSES, "linear_token_logprobs", WITH_ENTROPY)
"""The LM head's operations. The shape of such a case is (tokens, hidden size, vocabulary)."""
OPERATIONS = (*ROW_OPERATIONS, *FUSED, *ATTENTION, *SERVING, *SAMPLING, *HEAD)
DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16, "float32": torch.float32}
GPU_VALUES = 2**27
"""The number of values in a large case on a GPU. It is far more than any L2 cache holds."""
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
        if self.operation in (*ATTENTION, PACKED, FP8_DECODE) and not (self.on_last_dim and len(self.shape) == 4):
            raise ValueError(f"shape must be BATCHxHEADSxTOKENSxDIM for {self.operation}, and dim must be the last")
        if self.operation in WITH_QUERIES and not (self.on_last_dim and len(self.shape) == 5):
            sizes = "BATCHxHEADSxQUERIESxKEYSxDIM"
            raise ValueError(f"shape must be {sizes} for {self.operation}, and dim must be the last")
        if self.operation in (*PAGED_PREFILL, DRAFT) and self.shape[2] > self.shape[3]:
            raise ValueError(f"shape must have no more queries than keys for {self.operation}, as the keys count them")
        if self.operation == PACKED and self.shape[0] > self.shape[2]:
            raise ValueError(f"shape must have no more sequences than tokens for {self.operation}")
        if self.operation == MIXED and self.shape[0] < 2:
            raise ValueError(f"shape must have two or more sequences for {self.operation}")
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
        """The size of the input. That is the keys and values of a cache, and the larger operand of an LM head."""
        if self.operation in HEAD:
            return max(self.shape[0], self.shape[2]) * self.shape[1] * DTYPES[self.dtype].itemsize
        itemsize = 1 if self.operation in FP8 else DTYPES[self.dtype].itemsize
        if self.operation in (*DECODE, *WITH_QUERIES, FP8_DECODE):
            keys = self.shape[0] * self.shape[-2] + (self.shape[2] + self.shape[3] if self.operation == MIXED else 0)
            return 2 * keys * self.key_heads * self.shape[-1] * itemsize
        return math.prod(self.shape[1:] if self.operation == PACKED else self.shape) * itemsize

    @property
    def is_large(self) -> bool:
        """Whether the input is far larger than any L2 cache: over three quarters of `GPU_VALUES`."""
        return 4 * math.prod(self.shape) > 3 * GPU_VALUES

    @property
    def has_backward(self) -> bool:
        return self.operation not in (*DECODE, *WITH_QUERIES, FP8_DECODE, *SAMPLING)

    @property
    def is_bound_by_cache(self) -> bool:
        """Whether it is attention with so few queries that reading the cache is what takes the time."""
        return self.operation in (*DECODE, DRAFT, FP8_DECODE)

    @property
    def is_prefill(self) -> bool:
        """Whether it is attention with so many queries that the matrix products are what takes the time."""
        return self.operation in (*ATTENTION, *SERVING) and not self.is_bound_by_cache

    @property
    def is_grouped(self) -> bool:
        return self.operation in ("grouped_attention", *DECODE, *SERVING)

    @property
    def key_heads(self) -> int:
        return self.shape[1] // GROUP if self.is_grouped else self.shape[1]

    @property
    def page(self) -> int:
        return 64 if self.operation == PREFILL_64 else PAGE

    @property
    def lengths(self) -> list[int]:
        """The keys of each packed or paged sequence.

        In an uneven batch, all but the first have an eighth of the mean. In a mixed one, the first has its queries
        after twice as many keys as the others have.
        """
        batch, tokens = self.shape[0], self.shape[-2]
        if self.operation == PACKED:
            # Each sequence has one token, and a share of the rest.
            shares = [0, *accumulate(length - 1 for length in islice(cycle(PACKED_LENGTHS), batch))]
            return [1 + end - start for start, end in pairwise((tokens - batch) * x // shares[-1] for x in shares)]
        others = [max(tokens // 8, 1) if self.operation == "uneven_paged_attention" else tokens] * (batch - 1)
        return [self.shape[2] + 2 * tokens if self.operation == MIXED else batch * tokens - sum(others), *others]

    @property
    def query_lengths(self) -> list[int]:
        """The queries of each packed or paged sequence. In a mixed batch, all but the first have one."""
        if self.operation == PACKED:
            return self.lengths
        first = self.shape[2] if self.operation in WITH_QUERIES else 1
        return [first, *[1 if self.operation == MIXED else first] * (self.shape[0] - 1)]

    @property
    def padding(self) -> list[int]:
        """The left padding of each sequence in padded attention, from none to nearly half of the tokens."""
        batch, _, tokens, _ = self.shape
        return [row * tokens // (2 * batch) for row in range(batch)]

    @property
    def flops(self) -> float:
        """The FLOPs of prefill: two matmuls over the scores that are not masked, and five more in a backward pass."""
        batch, heads, *_, tokens, dim = self.shape
        scores = batch * tokens**2 / (1 if self.operation == "attention" else 2)
        if self.operation in SERVING:
            sequences = zip(self.query_lengths, self.lengths, strict=True)
            scores = sum(queries * (keys - (queries - 1) / 2) for queries, keys in sequences)
        if self.operation == "padded_attention":
            scores = sum((tokens - padding) ** 2 / 2 for padding in self.padding)
        if self.operation == "windowed_attention":
            scores -= batch * max(tokens - WINDOW, 0) ** 2 / 2
        return 2 * heads * scores * dim * (7 if self.backward else 2)

    @property
    def sampler(self) -> str:
        """The name of softfuse's function, in a sampling case."""
        if self.operation in TOP_LOGPROBS:
            return "top_logprobs"
        return self.operation if self.operation == "sampling_probs" else "sample"

    @property
    def jobs(self) -> list[Job]:
        """The row kernels that are timed."""
        if self.operation in (*ATTENTION, *SERVING, *HEAD):
            return []
        if self.operation in SAMPLING:
            variant = "+adjusts" if self.operation == PENALISED else "+filters" * bool(SAMPLING[self.operation])
            return [Job(self.sampler + variant, DTYPES[self.dtype], self.shape, 1)]
        name, plus, variant = FUSED.get(self.operation, self.operation).partition("+")
        names = [name, f"{name}_backward"][: 1 + self.backward]
        return [
            Job(name + plus + variant, DTYPES[self.dtype], self.shape, self.dim % len(self.shape)) for name in names
        ]

    @property
    def least_bytes(self) -> int:
        """The minimum memory traffic: each operand is read or written once in each pass that is timed."""
        if self.is_bound_by_cache:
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
