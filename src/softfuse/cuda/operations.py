"""What the host has to know about each formula in kernels/operations.cuh."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Operation:
    """Operands come in this order: the row inputs, any per-row input, the output."""

    name: str
    row_inputs: int = 1
    per_row_input: bool = False
    per_row_output: bool = False
    rounds: int = 1
    """How many times the formula calls `row.reduce`."""
    state_bytes: int = 8
    """The size of the largest state that it reduces."""

    @property
    def operands(self) -> int:
        return self.row_inputs + self.per_row_input + 1

    def is_per_row(self, operand: int) -> bool:
        return self.per_row_output if operand == self.operands - 1 else operand >= self.row_inputs

    def shapes(self, shape: Sequence[int], dim: int) -> list[list[int]]:
        """Of each operand, given the first one's. A per-row operand keeps `dim`, with size 1."""
        return [
            [1 if self.is_per_row(operand) and d == dim else size for d, size in enumerate(shape)]
            for operand in range(self.operands)
        ]


OPERATIONS = {
    operation.name: operation
    for operation in (
        Operation("softmax"),
        Operation("log_softmax"),
        Operation("logsumexp", per_row_output=True),
        Operation("rms_softmax", rounds=2),
        Operation("softmax_backward", row_inputs=2),
        Operation("log_softmax_backward", row_inputs=2),
        Operation("logsumexp_backward", per_row_input=True),
        Operation("rms_softmax_backward", row_inputs=2, rounds=2, state_bytes=16),
    )
}
