"""What the host has to know about the formula of each row kernel."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from softfuse.core.call import NO_REQUEST, PER_TOKEN_ROLES, SAMPLERS, Options, Request

OPTIONAL_ROWS = ("logits", "mask", "weight")
OPTIONAL_SCALARS = ("lengths", "temperatures", "token_weight", "row_mask")
NAMED_ROLES = (*OPTIONAL_ROWS, *OPTIONAL_SCALARS, "token", "record", "grad", "loss")
"""The roles that kernel source refers to by name."""
SWITCHES = ("softcap", "signed", "causal", "ignores", "smooths", "reverses", "mixes")
"""Compile-time flags. "signed" is a scale that is not positive, and "ignores" an `ignore_index`. A divergence
"reverses" at a beta of 1, and "mixes" between 0 and 1."""
SETTING_ROLES = (*Request._fields, "token")
"""The sampler's optional tensors that have one value for each row."""


@dataclass(frozen=True)
class Operation:
    """`core.call.Tensors` explains the roles."""

    name: str
    rows: tuple[str, ...] = ("input",)
    """The inputs that have a value for each position in a row."""
    scalars: tuple[str, ...] = ()
    """The inputs that have one value, or one record, for each row."""
    fields: int = 0
    """How many values "output" has for each row, or 0 if it is a whole row. A sampler's kernel is given only
    where each row of an output starts, so its outputs count as one value."""
    record_fields: int = 1
    """How many values the per-row inputs "record" and "grad" have for each row."""
    rounds: int = 1
    """How many reductions the formula makes."""
    state_bytes: int = 8
    """The size of the largest state that it reduces."""
    switches: tuple[str, ...] = ()
    of_losses: bool = False
    """Whether its one row is a batch's losses, which the previous kernel has just written."""
    outputs: tuple[str, ...] = ("output",)
    """The last is always "output". Any other has one value for each row."""

    @property
    def inputs(self) -> tuple[str, ...]:
        return self.rows + self.scalars

    @property
    def roles(self) -> tuple[str, ...]:
        """Every operand, in the kernel's order: those along the row, those per row, and then "output"."""
        return self.rows + self.outputs[:-1] + self.scalars + self.outputs[-1:]

    @property
    def row_inputs(self) -> int:
        return len(self.rows)

    @property
    def per_row_output(self) -> bool:
        return self.fields > 0

    @property
    def operands(self) -> int:
        return len(self.roles)

    @property
    def samples(self) -> bool:
        """Whether its kernel takes a `Request` at each launch."""
        return self.name in SAMPLERS

    @property
    def compares(self) -> bool:
        """Whether it is a pass of a divergence."""
        return "teacher" in self.rows

    @property
    def shortens(self) -> bool:
        """Whether causality or a length may end a row before its full width."""
        return "causal" in self.switches or "lengths" in self.scalars

    @property
    def skips(self) -> bool:
        """Whether whole rows may be left unread."""
        return "ignores" in self.switches or "row_mask" in self.scalars

    def fields_of(self, operand: int) -> int:
        """How many values an operand has for each row, or 0 if it runs along the row."""
        role = self.roles[operand]
        if role == "output":
            return self.fields
        if role in self.rows:
            return 0
        return self.record_fields if role in ("record", "grad") else 1

    def shapes(self, shape: Sequence[int], dim: int) -> list[list[int]]:
        """Each operand's shape after broadcasting, given the input's. A per-row operand has its fields along `dim`."""
        return [
            [fields if fields and d == dim else size for d, size in enumerate(shape)]
            for fields in map(self.fields_of, range(self.operands))
        ]

    def given(self, roles: Collection[str], options: Options, request: Request = NO_REQUEST) -> "Operation":
        """The form of the operation that takes these inputs. It may depend only on what `Call.variant` holds."""
        if self.samples:
            return self._sampler(roles, request)
        roles = [role for role in roles if role != "weight" or options.label_smoothing]
        rows = self.rows + tuple(role for role in OPTIONAL_ROWS if role in roles)
        scalars = self.scalars + tuple(role for role in OPTIONAL_SCALARS if role in roles)
        wanted = {
            "softcap": options.softcap is not None,
            "signed": options.softcap is None and options.scale <= 0,
            "causal": options.causal is not None,
            "ignores": options.ignore_index is not None,
            "smooths": options.label_smoothing != 0,
            "reverses": options.beta == 1,
            "mixes": 0 < options.beta < 1,
        }
        always = "token" in scalars or self.compares
        transforms = always or rows + scalars != self.inputs or options.is_scaled or any(wanted.values())
        switches = ("transformed", *(name for name, on in wanted.items() if on)) if transforms else ()
        state_bytes = 16 if wanted["smooths"] and self.rounds else self.state_bytes
        return replace(self, rows=rows, scalars=scalars, switches=switches, state_bytes=state_bytes)

    def _sampler(self, roles: Collection[str], request: Request) -> "Operation":
        """Only the plainest `sample` has a kernel without the search, which keeps the number of kernels small."""
        adjusts = self.name != "top_logprobs" and request.adjusts(roles)
        filters = self.name != "sample" or adjusts or request.filters(roles)
        rows = self.rows + tuple(role for role in PER_TOKEN_ROLES if adjusts and role in roles)
        scalars = tuple(role for role in SETTING_ROLES if role in roles)
        return replace(self, rows=rows, scalars=scalars, switches=("filters",) * filters + ("adjusts",) * adjusts)


_SAVED_AND_GRAD, _TOKEN, _RECORDED = ("input", "grad"), ("token",), ("token", "record", "grad")
_PAIR = ("input", "teacher")
OPERATIONS = {
    operation.name: operation
    for operation in (
        Operation("softmax"),
        Operation("log_softmax"),
        Operation("logsumexp", fields=1),
        Operation("rms_softmax", rounds=2),
        Operation("softmax_backward", _SAVED_AND_GRAD),
        Operation("log_softmax_backward", _SAVED_AND_GRAD),
        Operation("logsumexp_backward", scalars=("grad",)),
        Operation("rms_softmax_backward", _SAVED_AND_GRAD, rounds=2, state_bytes=16),
        Operation("cross_entropy", scalars=_TOKEN, fields=6),
        Operation("cross_entropy_shard", scalars=_TOKEN, fields=5),
        Operation("cross_entropy_backward", scalars=_RECORDED, record_fields=6, rounds=0),
        Operation("mean_loss", ("input", "weights"), fields=2, of_losses=True),
        Operation("token_logprobs", scalars=_TOKEN, fields=4, state_bytes=16),
        Operation("token_logprobs_shard", scalars=_TOKEN, fields=4, state_bytes=16),
        Operation("token_logprobs_backward", scalars=_RECORDED, record_fields=4, rounds=0),
        Operation("sample", fields=1, rounds=2, outputs=("drawn", "output")),
        Operation("sampling_probs", fields=1, rounds=2),
        Operation("top_logprobs", fields=1, rounds=2, outputs=("ids", "token_logprob", "rank", "output")),
        Operation("divergence", _PAIR, fields=7, rounds=2, state_bytes=16, outputs=("loss", "output")),
        Operation("divergence_backward", _PAIR, ("record", "grad"), record_fields=7, rounds=0),
        Operation("divergence_teacher_backward", _PAIR, ("record", "grad"), record_fields=7, rounds=0),
    )
}
