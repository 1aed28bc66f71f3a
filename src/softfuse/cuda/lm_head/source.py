"""The LM head's kernels by name, each with its translation unit: its constants, followed by the headers."""

import functools
from typing import NamedTuple

from softfuse.core.lm_head import Head
from softfuse.cuda import hopper
from softfuse.cuda.lm_head import tuning
from softfuse.cuda.lm_head.arguments import STRUCT
from softfuse.cuda.lm_head.plan import Plan, Variant
from softfuse.cuda.lm_head.tuning import Tiling
from softfuse.cuda.runtime.source import Source, declarations

OPTIONS = ("--fmad=false",)
"""Without contraction, a logit rounds alike in every kernel, so results do not depend on whether slopes are kept."""


class Product(NamedTuple):
    kind: str
    """As in kernels/lm_head/gemm.cuh."""
    header: str
    epilogue: str


PRODUCTS = {
    "states": Product("LOGITS", "softmax", "TileStates<false>"),
    "slopes": Product("LOGITS", "softmax", "TileStates<true>"),
    "logits_grad": Product("LOGITS", "softmax", "LogitGradients"),
    "input_grad": Product("INPUT", "gradients", "PartialSums"),
    "weight_grad": Product("HEAD", "gradients", "Rounded"),
    "weight_sums": Product("HEAD", "gradients", "PartialSums"),
    "bias_sums": Product("HEAD", "gradients", "PartialSums"),
}
"""The other kernels are one translation unit, kernels/lm_head/rows.cuh."""
LONE_KERNELS = ("order", "terms", "scales")
"""These have a single block."""


def entry_point(name: str) -> str:
    return f"softfuse_head_{name}"


def products_of(call: Head, chosen: Plan, rows: int) -> list[str]:
    """The products that a pass launches."""
    if not call.is_backward:
        return ["slopes" if chosen.uses_slopes else "states"]
    weight = "weight_grad" if chosen.blocking.rows >= rows else "weight_sums"
    names = {"input": "input_grad", "linear_weight": weight, "linear_bias": "bias_sums"}
    return ["logits_grad"] * (not chosen.uses_slopes) + [names[role] for role in call.wanted]


def tiling_of(name: str, features: int) -> Tiling:
    if PRODUCTS[name].kind == "LOGITS":
        return tuning.LOGITS
    return tuning.gradient_tiling(tuning.BIAS_FEATURES if name == "bias_sums" else features)


def source_of(name: str, variant: Variant, features: int) -> Source:
    if name not in PRODUCTS:
        return rows_source(variant)
    is_plain = PRODUCTS[name].kind != "LOGITS"  # A gradient product knows nothing of the softmax.
    return _product_source(name, Variant(variant.dtype) if is_plain else variant, tiling_of(name, features))


@functools.cache
def rows_source(variant: Variant) -> Source:
    return _source(['#include "base/bits.cuh"', *_declared(variant), '#include "lm_head/rows.cuh"'])


@functools.cache
def _product_source(name: str, variant: Variant, tiling: Tiling) -> Source:
    product = PRODUCTS[name]
    constants = {name.upper(): value for name, value in tiling._asdict().items()}
    lines = [
        f"#define SOFTFUSE_CLUSTER {tuning.PAIR}",
        f"#define PRODUCT {product.kind}",
        *hopper.wgmma_definitions(variant.dtype, [tiling.block_n]),
        *_declared(variant),
        *declarations(constants | {"STAGES": tiling.stages, "SHARED_BYTES": hopper.SHARED_BYTES}, prefix=""),
        f'#include "lm_head/{product.header}.cuh"',
        f"DEFINE_PRODUCT({entry_point(name)}, {product.epilogue})",
    ]
    return _source(lines)


def _declared(variant: Variant) -> list[str]:
    flags = {name.upper(): value for name, value in variant._asdict().items() if name != "dtype"}
    element = f"using Element = {hopper.C_TYPES[variant.dtype]};"
    return [element, *declarations(flags)]


def _source(lines: list[str]) -> Source:
    return Source("\n".join(lines) + "\n" + STRUCT.checks(), OPTIONS, hopper.TARGET)
