"""The look of every report. Whatever comes from a file or a peer is printed as text, never as markup."""

from collections.abc import Iterable, Mapping, Sequence

from rich import box
from rich.table import Table
from rich.text import Text


def printable(value: object) -> str:
    return "".join(character if character.isprintable() else " " for character in str(value))


def text(value: object, style: str = "") -> Text:
    return value if isinstance(value, Text) else Text(printable(value), style)


def heading(title: str) -> Text:
    return Text("\n") + text(title, "bold")


def machine(facts: Mapping[str, str]) -> str:
    return ", ".join(value if name == "device" else f"{name} {value}" for name, value in facts.items())


def table(headings: Sequence[object], lines: Iterable[Sequence[object]], labels: int = 1) -> Table:
    """The first `labels` columns are set left, and the rest right."""
    result = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for number, name in enumerate(headings):
        result.add_column(text(name), justify="left" if number < labels else "right", overflow="fold")
    for line in lines:
        result.add_row(*map(text, line))
    return result


def figure(value: float | None, style: str = ",.1f") -> str:
    return "-" if value is None else format(value, style)
