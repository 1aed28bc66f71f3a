"""Recognises transformers' mask functions, by calling them on symbolic indices.

A mask function maps (batch, head, query, key) indices to whether the query attends to the key. Transformers composes
it from closures, which torch.compile cannot inspect before torch 2.16. It can trace a call, so the function is called
on `Term` objects, and returns its own formula.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from torch.overrides import TorchFunctionMode


class Rule(NamedTuple):
    """What a mask function means."""

    is_causal: bool
    window: int | None = None
    sequence_ids: Tensor | None = None
    """For a packed batch, the number of each token's sequence in its row, with shape (batch, tokens)."""


def rule_of(function: Callable[..., Any], local_size: int | None) -> Rule | None:
    """The rule of a causal, sliding-window or bidirectional mask function, packed or not. None for any other."""
    tables: list[Tensor] = []
    try:
        with _Lookups(tables):
            result = function(Term("batch"), Term("head"), Term("query"), Term("key"))
    except (AttributeError, TypeError):  # The function uses an operation that `Term` does not have.
        return None
    conditions = _conditions(result.formula) if isinstance(result, Term) else []
    sequence_ids, spellings = None, [("query", "key")]
    looked_up: Any = (("[]", "batch", "query"), ("[]", "batch", "key"))
    if conditions[-1:] == [("==", *looked_up)]:
        # Newer releases apply the other conditions to `position_ids`. A sequence is a run of consecutive positions,
        # so within it they give the same answer as they do on the indices.
        sequence_ids, conditions, spellings = tables[-1], conditions[:-1], [*spellings, looked_up]
    for query, key in spellings:
        if conditions == [(">=", query, 0)]:
            return Rule(False, None, sequence_ids)
        if conditions == [("<=", key, query)]:
            return Rule(True, None, sequence_ids)
        if conditions == [(">", key, ("-", query, local_size)), ("<=", key, query)]:
            return Rule(True, local_size, sequence_ids)
    return None


def _conditions(formula: Any) -> list[Any]:
    """The conditions that a formula joins with `&`, in order."""
    if isinstance(formula, tuple) and formula[0] == "&":
        return _conditions(formula[1]) + _conditions(formula[2])
    return [] if formula == "true" else [formula]


def _binary(symbol: str) -> Callable[["Term", Any], Any]:
    def apply(left: "Term", right: Any) -> "Term":
        return Term((symbol, left.formula, _formula_of(right)))

    return apply


def _formula_of(operand: Any) -> Any:
    if isinstance(operand, Term):
        return operand.formula
    return operand if isinstance(operand, int) else "unknown"


class Term:
    """Stands in for a tensor in a mask function. `formula` is a name, or a tuple of an operator and its operands."""

    device = None

    def __init__(self, formula: Any) -> None:
        self.formula = formula

    __and__, __or__, __sub__, __floordiv__ = _binary("&"), _binary("|"), _binary("-"), _binary("//")
    __eq__, __le__, __gt__, __ge__ = _binary("=="), _binary("<="), _binary(">"), _binary(">=")

    def __abs__(self) -> "Term":
        return Term(("abs", self.formula))

    def __bool__(self) -> bool:
        raise TypeError("a symbolic index has no value to branch on")

    def new_ones(self, *args: Any, **kwargs: Any) -> "Term":
        return Term("true")

    def new_zeros(self, *args: Any, **kwargs: Any) -> "Term":
        return Term("false")

    def to(self, device: None) -> "Term":
        return self


class _Lookups(TorchFunctionMode):
    """Turns `tensor[term, ...]` into a term, and lists those tensors in `tables`.

    It is a mode because torch.compile does not look for `__torch_function__` on an index.
    """

    def __init__(self, tables: list[Tensor]) -> None:
        super().__init__()
        self.tables = tables

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not Tensor.__getitem__:
            return func(*args, **(kwargs or {}))
        self.tables.append(args[0])
        return Term(("[]", *map(_formula_of, args[1] if isinstance(args[1], tuple) else (args[1],))))
