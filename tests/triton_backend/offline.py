"""Compiles the launches of real calls for a GPU that need not be there, and prints a line of JSON for each.

python tests/triton_backend/offline.py CAPABILITY DTYPE:DIM:plain|long|boolean|everything ...
"""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

import softfuse
from softfuse.triton import backend, program, tuning


class Driver:
    def __init__(self, capability):
        self.target = GPUTarget("cuda", capability, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return self.target


def pretend(capability, report):
    def compile_only(launch, arguments):
        report(launch.kernel.warmup(*arguments, grid=(1,), **launch.options))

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


def describe(kernel):
    instructions = ("wgmma", "tcgen05.mma", "mma.sync", "cp.async.bulk.tensor", "cp.async.cg")
    facts = {
        "name": kernel.name,
        "shared": kernel.metadata.shared,
        "tensor_memory": kernel.metadata.tmem_size or 0,
        "calls_driver": b"__cuda_syscall" in kernel.asm["cubin"],
        "instructions": [name for name in instructions if name in kernel.asm["ptx"]],
    }
    print(json.dumps(facts))


if __name__ == "__main__":
    pretend(int(sys.argv[1]), describe)
    for dtype, dim, variant in (argument.split(":") for argument in sys.argv[2:]):
        call_everything(getattr(torch, dtype), int(dim), variant)
