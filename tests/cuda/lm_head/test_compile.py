"""The LM head's kernels through the real compiler, which needs no GPU."""

import itertools
import re

import pytest
from support import compiled_afresh, short, thorough
from torch import bfloat16, float16

from softfuse.cuda.lm_head import source, tuning
from softfuse.cuda.lm_head.plan import Variant

pytest.importorskip("cuda.bindings", reason="NVRTC is not offered on this platform")

MAX_SPILLED_BYTES = 256
"""With a bias or a softcap, an epilogue may spill some registers. It has time to spare."""


def cases():
    yield "gather", Variant(bfloat16, entropy=True), 8
    yield from ((name, Variant(bfloat16, entropy=name == "states"), 8) for name in ("states", "slopes", "logits_grad"))
    yield "slopes", Variant(float16, softcap=True, bias=True, entropy=True), 8
    yield from (("input_grad", Variant(bfloat16), 256), ("weight_grad", Variant(bfloat16), 224))
    for name, softcap, bias, kind in itertools.product(
        ("gather", "states", "slopes", "logits_grad"), *[(False, True)] * 2, range(3)
    ):
        if not (name == "slopes" and softcap and kind == 2):
            yield thorough(name, Variant(float16 if bias else bfloat16, softcap, bias, kind == 1, kind == 2), 8)
    for name, width in itertools.product(("input_grad", "weight_grad", "weight_sums"), tuning.GRADIENT_WIDTHS):
        yield thorough(name, Variant(float16), width)


@pytest.mark.parametrize(("name", "variant", "features"), list(cases()), ids=short)
def test_little_spills_and_no_wgmma_is_serialised(name, variant, features):
    _, log = compiled_afresh(source.source_of(name, variant, features), "sm_90")
    assert not re.search(r"warning|serialized|injected|ignored", log), log
    spilled = max(map(int, re.findall(r"(\d+) bytes stack frame", log)))
    assert spilled <= MAX_SPILLED_BYTES * (variant.bias or variant.softcap or variant.smooths), log
    # A block that starts with fewer registers would wait for ever in setmaxnreg.
    assert name not in source.PRODUCTS or "Used 168 registers" in log
