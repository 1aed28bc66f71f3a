"""One kernel's work, described by a name and a shape: for counting its bytes, planning it and tuning it."""

from typing import Any, NamedTuple

import torch

from softfuse.core.call import SAMPLERS, Call, Options, Request, Tensors
from softfuse.core.layout import lay_out_call
from softfuse.core.operations import OPERATIONS, Operation
from softfuse.cuda.rows.plan import Plan, plan
from softfuse.cuda.rows.schedule import Device, Schedule

SCALE = 0.125
"""The scale of attention at a head dim of 64."""
VARIANTS: dict[str, tuple[dict[str, torch.dtype | None], dict[str, Any]]] = {
    "causal": ({}, {"scale": SCALE, "causal": "top_left"}),
    "bool": ({"mask": torch.bool}, {"scale": SCALE}),
    "additive": ({"mask": None}, {"scale": SCALE}),
    "softcap": ({}, {"softcap": 30.0}),
    "smooth": ({}, {"label_smoothing": 0.1}),
    "filters": ({}, {}),
    "adjusts": ({"counts": torch.int32, "in_prompt": torch.bool, "allowed": torch.int32}, {}),
    "reverse": ({}, {"beta": 1.0}),
    "mixture": ({}, {"beta": 0.5}),
    "weight": ({"weight": torch.float32}, {}),
}
"""The suffixes that a kernel's name may have, as in softmax+bool+causal.

Each adds inputs, as a dtype by role (None for the job's own dtype), and options.
"""


class Job(NamedTuple):
    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    dim: int

    def operands(self, device: str) -> tuple[Call, Tensors]:
        """The call, and its uninitialised inputs and outputs. A mask is broadcast along dim 1, as over heads."""
        name, *variants = self.name.split("+")
        dtypes = {role: dtype for variant in variants for role, dtype in VARIANTS[variant][0].items()}
        options = Options(ignore_index=-100 if name.startswith("cross_entropy") else None)
        for variant in variants:
            options = options._replace(**VARIANTS[variant][1])
        request = Request(top_p=0.9) if "filters" in variants else Request()
        request = request._replace(repetition_penalty=1.1) if "adjusts" in variants else request
        if name in SAMPLERS:
            dtypes |= dict.fromkeys(("drawn", "ids", "rank", *["seed"] * (name == "sample")), torch.int64)
        if options.softcap and "grad" in OPERATIONS[name].rows:
            dtypes["logits"] = None
        operation = OPERATIONS[name].given(dtypes, options, request)
        if "token" in operation.roles or operation.compares or operation.samples:
            dtypes |= {"token": torch.int64} | dict.fromkeys(("record", "grad", "loss", "token_logprob"), torch.float32)
        dtypes["output"] = result = torch.float32 if operation.fields > 1 or operation.samples else self.dtype
        shapes = dict(zip(operation.roles, operation.shapes(self.shape, self.dim), strict=True))
        if "mask" in shapes and len(self.shape) > 2:
            shapes["mask"][1] = 1
        if "allowed" in shapes:
            shapes["allowed"][-1] = (self.shape[-1] + 31) // 32
        if "weight" in shapes:
            shapes["weight"] = [size if d == self.dim else 1 for d, size in enumerate(self.shape)]
        tensors = {
            r: torch.empty(shape, dtype=dtypes.get(r) or self.dtype, device=device) for r, shape in shapes.items()
        }
        return Call(name, self.dim, result, options, request), tensors

    @property
    def operation(self) -> Operation:
        return lay_out_call(*self.operands("meta"))[0]

    def plan(self, device: Device, schedule: Schedule | None = None) -> Plan:
        operation, layout = lay_out_call(*self.operands("meta"))
        return plan(operation, layout, device, operation.samples, schedule)
