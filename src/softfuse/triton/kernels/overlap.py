"""Hides the start of a short kernel behind the end of the one before it, with programmatic dependent launch."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from softfuse.triton import tuning

DEPENDENT_LAUNCH = tl.constexpr(tuning.DEPENDENT_LAUNCH)


@triton.jit
def await_predecessor(C: tl.tuple) -> None:
    """Waits until the stream's previous kernel has finished. No load or store may come before this.

    The next kernel may start only after the wait. Any earlier, its programs would crowd onto whichever SMs the previous
    kernel left first.
    """
    if C.capability >= DEPENDENT_LAUNCH:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def prefetch(addresses: tl.tensor, live: tl.tensor) -> None:
    """Starts to fetch lines into the L2 cache. That may precede the wait, because every store goes through L2."""
    tl.inline_asm_elementwise(
        "{ .reg .pred live; setp.ne.b32 live, $2, 0; @live prefetch.global.L2 [$1]; mov.b32 $0, 0; }",
        "=r,l,r",
        [addresses.to(tl.int64), live.to(tl.int32)],
        tl.int32,
        is_pure=False,
        pack=1,
    )
