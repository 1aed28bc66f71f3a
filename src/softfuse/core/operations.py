"""What the host has to know about the formula of each row kernel."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from softfuse.core.call import Options, Request

OPTIONAL_ROWS = ("logits", "mask", "weight")
OPTIONAL_SCALARS = ("lengths", "temperatures", "token_weight")
NAMED_ROLES = (*OPTIONAL_ROWS, *OPTIONAL_SCALARS, "token", "record", "grad")
SAMPLING_ROLES = ("drawn", *Request._fields)
"""The first is written: it takes the tokens, and the output their log-probabilities."""
SWITCHES = ("softcap", "signed", "causal", "ignores", "smooths")


@dataclass(frozen=True)
class Operation:
    """Operands come in this order: the row inputs, the per-row inputs, the output. `Tensors` explains the roles."""

    name: str
    rows: tuple[str, ...] = ("input",)
    scalars: tuple[str, ...] = ()
    fields: int = 0
    """The values in a per-row output; 0 if the output is a row."""
    record_fields: int = 1
    """The values in a per-row "record", and in its "grad"."""
    rounds: int = 1
    """How many times the formula calls `row.reduce`."""
    state_bytes: int = 8
    """The size of the largest state that it reduces."""
    switches: tuple[str, ...] = ()
    of_losses: bool = False
    """Whether its row is a batch's losses, which the kernel ahead of it leaves."""

    @property
    def roles(self) -> tuple[str, ...]:
        return self.rows + self.scalars

    @property
    def row_inputs(self) -> int:
        return len(self.rows)

    @property
    def per_row_output(self) -> bool:
        return self.fields > 0

    @property
    def operands(self) -> int:
        return len(self.roles) + 1

    @property
    def samples(self) -> bool:
        """Its kernel takes a `Request` at each launch."""
        return "drawn" in self.scalars

    @property
    def shortens(self) -> bool:
        """Whether a row may end anywhere."""
        return "causal" in self.switches or "lengths" in self.scalars

    def fields_of(self, operand: int) -> int:
        """0 for an operand that runs along the row."""
        if operand == len(self.roles):
            return self.fields
        if operand < self.row_inputs:
            return 0
        return self.record_fields if self.roles[operand] in ("record", "grad") else 1

    def shapes(self, shape: Sequence[int], dim: int) -> list[list[int]]:
        """Of each operand once broadcast, given the first one's. A per-row operand has its fields along `dim`."""
        return [
            [fields if fields and d == dim else size for d, size in enumerate(shape)]
            for fields in map(self.fields_of, range(self.operands))
        ]

    def given(self, roles: Collection[str], options: Options) -> "Operation":
        """The variant that takes these inputs and follows these options."""
        if self.samples:
            scalars = tuple(role for role in SAMPLING_ROLES if role in roles)
            return replace(self, scalars=scalars, switches=("filters",) * options.filters)
        roles = [role for role in roles if role != "weight" or options.label_smoothing]
        rows = self.rows + tuple(role for role in OPTIONAL_ROWS if role in roles)
        scalars = self.scalars + tuple(role for role in OPTIONAL_SCALARS if role in roles)
        wanted = {
            "softcap": options.softcap is not None,
            "signed": options.softcap is None and options.scale <= 0,
            "causal": options.causal is not None,
            "ignores": options.ignore_index is not None,
            "smooths": options.label_smoothing != 0,
        }
        scaled = (options.scale, options.temperature) != (1, 1)
        plain = rows + scalars == self.roles and "token" not in scalars and not scaled and not any(wanted.values())
        switches = () if plain else ("transformed", *(name for name, on in wanted.items() if on))
        state_bytes = 16 if wanted["smooths"] and self.rounds else self.state_bytes
        return replace(self, rows=rows, scalars=scalars, switches=switches, state_bytes=state_bytes)


_SAVED_AND_GRAD, _TOKEN, _RECORDED = ("input", "grad"), ("token",), ("token", "record", "grad")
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
        Operation("sample", scalars=("drawn",), fields=1, rounds=2),
    )
}
