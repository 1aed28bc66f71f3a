"""The style that all reports share. Strings from a file or a peer are printed as plain text, never as markup."""

import sys
from collections.abc import Iterable, Mapping, Sequence

from rich import box
from rich.console import Console, ConsoleOptions, RenderResult
from rich.table import Column, Table
from rich.text import Text


def printable(value: object) -> str:
    return "".join(character if character.isprintable() else " " for character in str(value))


def text(value: object, style: str = "") -> Text:
    return value if isinstance(value, Text) else Text(printable(value), style)


def heading(title: str) -> Text:
    return Text("\n") + text(title, "bold")


def machine(facts: Mapping[str, str]) -> str:
    return ", ".join(value if name == "device" else f"{name} {value}" for name, value in facts.items())


class _Table(Table):
    """A table that is printed in parts if it is too wide, so that no cell wraps. Each part repeats the labels."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        def width(columns: Sequence[Column]) -> int:
            return console.measure(_part(columns), options=options.update_width(sys.maxsize)).maximum

        room, every = options.max_width, self.columns
        labels = [column for column in every if column.justify == "left"]
        while labels and (2 * width(labels) > room or any(width([*labels, c]) > room for c in every[len(labels) :])):
            labels.pop()
        part = list(labels)
        for column in every[len(labels) :]:
            if part and width([*part, column]) > room:
                yield from (_part(part), "")
                part = list(labels)
            part.append(column)
        yield _part(part)


def _part(columns: Sequence[Column]) -> Table:
    result = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for column in columns:
        result.add_column(column.header, justify=column.justify, overflow="fold")
    for line in zip(*(column.cells for column in columns), strict=True):
        result.add_row(*line)
    return result


def table(headings: Sequence[object], lines: Iterable[Sequence[object]], labels: int = 1) -> Table:
    """The first `labels` columns are left-aligned, and the rest are right-aligned."""
    result = _Table()
    for number, name in enumerate(headings):
        result.add_column(text(name), justify="left" if number < labels else "right")
    for line in lines:
        result.add_row(*map(text, line))
    return result


def figure(value: float | None, style: str = ",.1f") -> str:
    return "-" if value is None else format(value, style)
