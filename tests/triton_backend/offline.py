"""Compiles the launches of real calls for a GPU that need not be there, and prints a line of JSON for each.

python tests/triton_backend/offline.py CAPABILITY DTYPE:DIM:VARIANT ...

The dense variants are plain, long, boolean and everything. The ragged ones are packed, capped (packed, with a
boundary for each token), and those of `CACHES`.
"""

import json
import re
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

import softfuse
from softfuse.triton import backend, program, tuning

CACHES = {"paged": None, "e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}


class Driver:
    def __init__(self, capability):
        self.target = GPUTarget("cuda", capability, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return self.target


def check_launchable(kind, argument):
    """Triton's launcher parses each argument as its compiled type, which an annotation can force on a None."""
    if isinstance(kind, tuple):
        for pair in zip(kind, argument, strict=True):
            check_launchable(*pair)
    elif kind[0] in "iu":
        assert isinstance(argument, int), (kind, argument)
    else:
        assert kind == "constexpr" or argument is not None, kind


def pretend(capability, report):
    def compile_only(launch, arguments):
        kernel = launch.kernel.warmup(*arguments, grid=(1,), **launch.options)
        check_launchable(tuple(kernel.src.signature.values()), arguments)
        report(kernel)

    triton.runtime.driver.set_active(Driver(capability))
    # Inference servers set this hook, which makes Triton serialise every argument as JSON.
    triton.knobs.runtime.jit_post_compile_hook = lambda **details: None
    backend._open = lambda device: tuning.Card(108, capability == 90, capability)
    program.compile_launch = compile_only
    program.Program.bind = lambda *arguments: lambda *addresses: None


def call_everything(dtype, dim, variant):
    """Calls every attention kernel. The variant "everything" has a float32 mask, which needs the most shared memory."""
    q, k, v = (
        torch.empty(1, 2, 4096 if variant == "long" else 512, dim, dtype=dtype, requires_grad=True) for _ in range(3)
    )
    extras = {"softcap": 30.0, "sinks": torch.zeros(2)} if variant == "everything" else {}
    mask = {"everything": torch.zeros(512, 512), "boolean": torch.ones(512, 512, dtype=torch.bool)}.get(variant)
    cache, table = (
        torch.empty(4, 16, 2, dim, dtype=dtype),
        torch.zeros(1, 256 if variant == "long" else 64, dtype=torch.int32),
    )
    with softfuse.use_backend("triton"):
        output, lse = softfuse.attention(q, k, v, mask, is_causal=True, return_lse=True, **extras)
        output.backward(q)
        with torch.no_grad():
            softfuse.merge_attention([output, output], [lse, lse])
            if mask is None:
                softfuse.paged_attention(q[:, :, 0], cache, cache, table, table[:, 0])
            else:
                softfuse.attention(q[:, :, :1], k, v, mask[:1], **extras)


def call_packed(dtype, dim, is_capped):
    q, k, v = (torch.empty(2048, heads, dim, dtype=dtype, requires_grad=True) for heads in (4, 2, 2))
    boundaries = torch.tensor([0, 9] + [2000] * (2047 if is_capped else 1))
    options = {"is_causal": True, "softcap": 30.0, "sinks": torch.zeros(4)}
    with softfuse.use_backend("triton"):
        softfuse.varlen_attention(q, k, v, boundaries, **options).backward(q)


def call_paged(dtype, dim, cache_dtype):
    """Calls plain decode, decode beside a prefill chunk, and draft tokens that take the tallest decode tile."""
    cache, table = torch.empty(4, 16, 2, dim, dtype=cache_dtype or dtype), torch.zeros(2, 256, dtype=torch.int32)
    options = {"k_scale": torch.ones(()), "v_scale": torch.ones(2), "sinks": torch.zeros(8)}
    with softfuse.use_backend("triton"):
        for tokens, boundaries in ((2, None), (512, torch.tensor([0, 1, 512])), (32, torch.tensor([0, 16, 32]))):
            q = torch.empty(tokens, 8, dim, dtype=dtype)
            softfuse.paged_attention(q, cache, cache, table, table[:, 0], cu_seq_q=boundaries, **options)


def describe(kernel):
    first_access = re.search(r"griddepcontrol\.wait|(ld|st)\.global|cp\.async", kernel.asm["ptx"])[0]
    instructions = ("wgmma", "tcgen05.mma", "mma.sync", "cp.async.bulk.tensor", "cp.async.cg", "e4m3x2")
    facts = {
        "name": kernel.name,
        "shared": kernel.metadata.shared,
        "tensor_memory": kernel.metadata.tmem_size or 0,
        "calls_driver": b"__cuda_syscall" in kernel.asm["cubin"],
        "is_dependent": kernel.metadata.launch_pdl,
        "waits_first": first_access == "griddepcontrol.wait",
        "reads_grid_size": "%nctaid" in kernel.asm["ptx"],
        "instructions": [name for name in instructions if name in kernel.asm["ptx"]],
    }
    print(json.dumps(facts))


if __name__ == "__main__":
    pretend(int(sys.argv[1]), describe)
    for dtype, dim, variant in (argument.split(":") for argument in sys.argv[2:]):
        if variant in ("packed", "capped"):
            call_packed(getattr(torch, dtype), int(dim), variant == "capped")
        elif variant in CACHES:
            call_paged(getattr(torch, dtype), int(dim), CACHES[variant])
        else:
            call_everything(getattr(torch, dtype), int(dim), variant)
