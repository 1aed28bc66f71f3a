"""Describes the hardware and software, and checks which backends work."""

import contextlib
import importlib.metadata
import platform
from collections.abc import Iterator
from pathlib import Path

import torch

import softfuse
from softfuse.core import cache
from softfuse.core.errors import Unavailable
from softfuse.cuda.runtime import nvrtc
from softfuse.cuda.runtime.contexts import checked
from softfuse.dispatch.backends import FORCED
from softfuse.lab import accuracy
from softfuse.lab.bench.contenders import PEERS

_PACKAGES = {
    "cuda": {"triton": "triton", "quack": "quack-kernels", "liger": "liger-kernel", "fa4": "flash-attn-4"},
    "cpu": {"numba": "numba", "scipy": "scipy"},
}


def machine(device: torch.device) -> dict[str, str]:
    """The device and the library versions that a measurement depends on."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else _processor()
    facts = {"device": name, "softfuse": softfuse.__version__, "torch": str(torch.__version__)}
    if device.type == "cuda":
        with contextlib.suppress(Unavailable):
            facts["nvrtc"] = nvrtc.version()
        with contextlib.suppress(RuntimeError):
            facts["cudnn"] = str(torch.backends.cudnn.version())
    for label, package in _PACKAGES[device.type].items():
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            facts[label] = importlib.metadata.version(package)
    return facts | {"python": platform.python_version()}


def card(device: torch.device) -> dict[str, str]:
    """The GPU's UUID prefix and driver API version, which distinguish machines with the same model of GPU."""
    from cuda.bindings import driver

    major, minor = divmod(checked(driver.cuDriverGetVersion(), "give its version") // 10, 100)
    return {"card": str(torch.cuda.get_device_properties(device).uuid)[:8], "driver API": f"{major}.{minor}"}


def describe() -> Iterator[tuple[str, str]]:
    """The (label, text) lines of `softfuse info`. A backend "works" only if it has just given a correct result."""
    yield "softfuse", f"{softfuse.__version__}, with torch {torch.__version__} on Python {platform.python_version()}"
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    for gpu in gpus:
        yield str(gpu), f"{torch.cuda.get_device_name(gpu)}: {trial('cuda', gpu)}"
        yield "hopper", f"attention on {gpu}: {trial('cuda', gpu, of_attention=True)}"
        yield "triton", f"attention on {gpu}: {trial('triton', gpu, of_attention=True)}"
    yield "cpu", f"{_processor()}: {trial('cpu', torch.device('cpu'))}"
    yield "reference", f"{trial('reference', torch.device('cpu'))}; serves whatever has no kernel"
    if gpus:
        try:
            yield "compiler", f"NVRTC {nvrtc.version()}"
        except Unavailable as error:
            yield "compiler", str(error)
    else:
        yield "cuda", f"optional; {'torch sees only the CPU' if torch.version.cuda else 'this is a CPU build of torch'}"
    yield "cache", str(cache.directory() or "none: set SOFTFUSE_CACHE_DIR")
    peers = [peer.name for peer in PEERS if peer.runs_on(gpus[0] if gpus else torch.device("cpu"))]
    yield "peers", f"{', '.join(peers)} (for `softfuse bench`)"


def trial(backend: str, device: torch.device, of_attention: bool = False) -> str:
    """Runs and checks one small call. Returns "works", or "unavailable" or "broken" with the reason."""
    try:
        x = torch.randn(4, 50257, generator=torch.Generator().manual_seed(0)).to(device)
        with softfuse.use_backend(backend):
            if of_attention:
                x = x[None, :, :64].half()
                error = accuracy.norm_error(
                    softfuse.attention(x, x, x), accuracy.attention(x, x, x, x.new_ones(()) > 0)[0]
                )
            else:
                error = accuracy.error("softmax", softfuse.softmax(x), accuracy.formula("softmax", x))
    except RuntimeError as failure:
        return f"unavailable: {str(failure).rpartition(FORCED)[2]}"
    return "works" if error < (2e-3 if of_attention else 1e-4) else f"broken: a trial had relative error {error:.2g}"


def _processor() -> str:
    name = platform.processor() or platform.machine()
    with contextlib.suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        name = next(line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return f"{name} ({torch.get_num_threads()} threads)"
