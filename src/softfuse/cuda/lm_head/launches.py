"""Launches the LM head's kernels by name, on whatever tensors a pass has made."""

from typing import NamedTuple

from torch import Tensor

from softfuse.core.call import Tensors
from softfuse.core.tensors import described
from softfuse.cuda import hopper
from softfuse.cuda.lm_head import source, tuning
from softfuse.cuda.lm_head.arguments import MAPS, POINTERS, STRUCT
from softfuse.cuda.lm_head.plan import Plan
from softfuse.cuda.runtime import Runtime
from softfuse.cuda.runtime.device import WARP
from softfuse.cuda.runtime.program import KernelLaunch, Launcher, Operand, Program
from softfuse.cuda.runtime.tensor_maps import MapLayout


class Mapped(NamedTuple):
    tensor: Tensor
    layout: MapLayout


class Launches:
    """For one prepared call. A kernel must get operands of the same roles and layouts every time."""

    def __init__(self, runtime: Runtime, chosen: Plan, features: int) -> None:
        self._runtime, self._plan, self._features = runtime, chosen, features
        self._loaded: dict[str, Launcher] = {}

    def compile(self, *names: str) -> None:
        for name in names:
            self._runtime.compile(source.source_of(name, self._plan.variant, self._features))

    def __call__(self, name: str, arguments: bytes, reads: Tensors, writes: Tensors, *maps: Mapped) -> None:
        """`reads` and `writes` are by the struct's pointers, and `maps` follow the struct's order."""
        operands = [*reads.values(), *writes.values(), *(each.tensor for each in maps)]
        if name not in self._loaded:
            places = {role: n for n, role in enumerate((*reads, *writes, *MAPS[: len(maps)]))}
            memory = [
                Operand("persistent" if role in writes or role == "result" else "input", described(tensor))
                for role, tensor in zip(places, operands, strict=True)
            ]
            text = source.source_of(name, self._plan.variant, self._features)
            pointed, mapped = tuple(map(places.get, POINTERS)), tuple(map(places.get, MAPS))
            program = Program(text, (self._launch_of(name),), STRUCT, tuple(memory), pointed, mapped)
            self._loaded[name] = self._runtime.load(program)
        self._loaded[name](arguments, [each.layout for each in maps])(*map(Tensor.data_ptr, operands))

    def _launch_of(self, name: str) -> KernelLaunch:
        entry, rows = source.entry_point(name), self._plan.blocking.rows
        if name in source.PRODUCTS:
            blocks = self._plan.clusters * tuning.PAIR
            return KernelLaunch(entry, blocks, tuning.THREADS, hopper.SHARED_BYTES, tuning.PAIR, dependent="always")
        if name in source.LONE_KERNELS:
            return KernelLaunch(entry, 1, tuning.LONE_THREADS, dependent="always")
        threads = rows * {"finish_slopes": tuning.ROW_THREADS, "results": 1}.get(name, WARP)
        return KernelLaunch(entry, -(-threads // tuning.ROW_THREADS), tuning.ROW_THREADS, dependent="always")
