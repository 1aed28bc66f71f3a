"""The attention kernels through the real compiler, which needs no GPU."""

import itertools
import re
import subprocess

import pytest
import torch
from support import TUNED_COMPILER, compiled_afresh, short, thorough
from torch import bfloat16, float16

from softfuse.core.attention import Keys
from softfuse.cuda.attention import tuning
from softfuse.cuda.attention.plan import Kernels, Pass
from softfuse.cuda.attention.source import source
from softfuse.cuda.runtime import nvrtc

pytest.importorskip("cuda.bindings", reason="NVRTC is not offered on this platform")

OPTIONS = {
    "plain": {},
    "window": {"window": True, "sinks": torch.float32, "grad_lse": True},
    "softcap": {"prescaled": True, "softcap": True},
}


def kernels_for(is_backward, dims, dtype=bfloat16, table=tuning.FORWARD, **options):
    passes = tuple(Pass(*each) for each in tuning.tilings(is_backward, *dims, table).items())
    return Kernels(passes, dtype, *dims, **options)


def fast_loops(cubin, folder):
    """The instructions of each kernel's main loops: the innermost loops with a wgmma, other than the safe pass's."""
    disassembler = pytest.importorskip("triton").knobs.nvidia.nvdisasm.path  # Triton's wheel brings one.
    (folder / "kernels.cubin").write_bytes(cubin)
    listing = subprocess.check_output([disassembler, "-c", folder / "kernels.cubin"], text=True)
    found = {}
    for name, text in re.findall(r"^\.text\.(\w+):$(.*?)(?=^\.text\.|\Z)", listing, re.DOTALL | re.MULTILINE):
        # A failed wait on an mbarrier retries at the end of the kernel, and jumps back from there. That is no loop.
        jumps = re.finditer(r"(TRYWAIT.*\n.*BRA.*\n.*)?BRA .*`\((\S+)\)", text)
        spans = [(text.index(f"\n{jump[2]}:"), jump.end()) for jump in jumps if not jump[1]]
        loops = [(start, end) for start, end in spans if "HGMMA" in text[start:end]]
        inner = [text[a:b] for a, b in loops if not any(a <= c and d <= b and (a, b) != (c, d) for c, d in loops)]
        found[name] = [loop for loop in inner if "BAR.ARV" in loop]  # The safe pass takes no turns.
    return found


def without_edge_masks(loop):
    """A loop without the branches that it can skip and that hold no product and no exponential."""
    return re.sub(r"@!?U?P\d +BRA [^\n]*`\((\S+)\)(?:(?!HGMMA|MUFU).)*?\n\1:", "", loop, flags=re.DOTALL)


def faults(kernels, folder):
    cubin, log = compiled_afresh(source(kernels), "sm_90")
    found = [line for line in log.splitlines() if re.search(r"warning|serialized|injected|ignored", line)]
    loops = fast_loops(cubin, folder)
    for each in kernels.passes:
        own = loops[f"softfuse_attention_{each.name}"]
        assert own, f"no main loop was found in {each.name}"
        if nvrtc.version() != TUNED_COMPILER:  # Another version may spill while it masks an edge tile.
            own = map(without_edge_masks, own)
        found += [f"{each.name} spills in a main loop" for loop in own if re.search(r"\b(LDL|STL)\b", loop)]
    return found


def cases():
    """A normal run compiles each tiling plainly, and in float16 with one option. A thorough run compiles all."""
    tuned = [*((False, dims) for dims in tuning.FORWARD), *((True, dims) for dims in tuning.BACKWARD)]
    others = [(is_backward, (dim, dim)) for is_backward in (False, True) for dim in (16, 80, 160)]
    for n, each in enumerate(tuned):
        normal = (("plain", bfloat16), (list(OPTIONS)[1 + n % 2], float16))
        for kind in itertools.product(OPTIONS, (bfloat16, float16)):
            yield (*each, *kind) if kind in normal else thorough(*each, *kind)
    yield from (thorough(*each, "plain", bfloat16) for each in others)


@pytest.mark.parametrize(("is_backward", "dims", "options", "dtype"), list(cases()), ids=short)
def test_no_main_loop_spills_and_no_wgmma_is_serialised(tmp_path, is_backward, dims, options, dtype):
    assert faults(kernels_for(is_backward, dims, dtype, **OPTIONS[options]), tmp_path) == []


RAGGED = {
    "packed": (False, tuning.FORWARD, {"keys": Keys.PACKED}),
    "packed backward": (True, tuning.BACKWARD, {"keys": Keys.PACKED}),
    "paged": (False, tuning.PAGED_FORWARD, {"keys": Keys.PAGED}),
    "float8": (False, tuning.FLOAT8_FORWARD, {"keys": Keys.PAGED, "float8": torch.float8_e4m3fn, "key_scales": True}),
}


def ragged_cases():
    """A normal run compiles dim 128 plainly. A thorough run compiles each tiling plainly, and with one option."""
    for kind, (_, table, _) in RAGGED.items():
        for n, dims in enumerate(table):
            yield (kind, dims, "plain", bfloat16) if dims[0] == 128 else thorough(kind, dims, "plain", bfloat16)
            yield thorough(kind, dims, list(OPTIONS)[1 + n % 2], float16)


@pytest.mark.parametrize(("kind", "dims", "options", "dtype"), list(ragged_cases()), ids=short)
def test_nor_with_packed_or_paged_keys(tmp_path, kind, dims, options, dtype):
    is_backward, table, own = RAGGED[kind]
    options = own | OPTIONS[options] | ({"prescaled": True} if "key_scales" in own else {})
    assert faults(kernels_for(is_backward, dims, dtype, table, **options), tmp_path) == []


def test_a_tiling_that_lacks_registers_is_caught(tmp_path):
    kernels = kernels_for(False, (128, 128))._replace(passes=(Pass("forward", tuning.Tiling(3, 128, 1, 2, 2, 1)),))
    found = "\n".join(faults(kernels, tmp_path))
    assert "serialized" in found
    assert "forward spills in a main loop" in found
