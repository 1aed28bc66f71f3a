"""What the measuring commands share: the header of a run, a progress line, and saving results on any exit."""

import argparse
import contextlib
import datetime
import shlex
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Generic, TypeVar

import torch
from rich.console import Console, RenderableType
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from softfuse.cli.options import UsageError, device, given, new_path, refuse_beside_show, why_no_kernels
from softfuse.lab import info, store

T = TypeVar("T")


class Measuring(Generic[T]):
    """Tracks the progress of one run over `items`, and saves its results."""

    def __init__(self, options: argparse.Namespace, where: torch.device, items: Sequence[T], suffix: str = "") -> None:
        now = datetime.datetime.now(datetime.UTC)
        self._output: Path | None = options.output
        self._stem, self._suffix = f"softfuse-{options.command}-{now:%Y%m%d-%H%M%S}", suffix
        if self._output:
            new_path(self._output)
        else:
            _check_current_folder()
        command = shlex.join(["softfuse", *options.arguments])
        self.header = (now.isoformat(timespec="seconds"), command, info.machine(where))
        """The first fields of every saved run."""
        self.done = 0
        self._where, self._items = where, items
        errors, label = Console(stderr=True), TextColumn("{task.description}", markup=False)
        columns = (BarColumn(20), MofNCompleteColumn(), TimeElapsedColumn(), label)
        # Auto-refresh is off, because its thread would compete for the GIL and disturb the host timings.
        self._progress = Progress(
            *columns, console=errors, transient=True, auto_refresh=False, disable=not errors.is_terminal
        )
        self._task = self._progress.add_task("", total=len(items))

    @contextlib.contextmanager
    def saving_on_exit(
        self, console: Console, noun: str, save: Callable[[Path], None], render: Callable[[], Iterable[RenderableType]]
    ) -> Iterator[None]:
        """On exit, saves and prints the run if any item is done, even after an interruption or a failure."""
        try:
            with self._progress, torch.cuda.device(self._where.index if self._where.type == "cuda" else -1):
                yield
        finally:
            if self.done:
                try:  # A closed terminal must not prevent the save, and a full disk must not prevent the report.
                    path = self._save(save)
                finally:
                    console.print(*render(), sep="\n")
                console.print(f"Saved {self.done} of {len(self._items)} {noun} to {path}", soft_wrap=True)

    def _save(self, save: Callable[[Path], None]) -> Path:
        """Runs that start in the same second share a default name, so the later ones get -2, -3 and so on."""
        path, number = self._output or Path(self._stem + self._suffix), 1
        while True:
            try:
                save(path)
                return path
            except store.NameTaken as taken:
                if self._output:
                    raise
                store.discard(taken.draft)
                number += 1
                path = Path(f"{self._stem}-{number}{self._suffix}")

    def each(self, describe: Callable[[T], str]) -> Iterator[T]:
        for item in self._items:
            if self._progress.disable:
                print(f"[{self.done + 1}/{len(self._items)}] {describe(item)}", file=sys.stderr)
            self.say(describe(item))
            yield item
            self.done += 1

    def say(self, text: str) -> None:
        self._progress.update(self._task, completed=self.done, description=text, refresh=True)


def _check_current_folder() -> None:
    try:
        tempfile.TemporaryFile(dir=".").close()
    except OSError as error:
        raise UsageError(f"the run cannot be saved in the current folder ({error.strerror}); give --output") from error


def add_plots(folder: Path, plots: Mapping[str, bytes]) -> None:
    for name, content in plots.items():
        store.write_new(folder / name, content)


def gpu_to_measure_on(options: argparse.Namespace, console: Console, settings: Sequence[str]) -> torch.device | None:
    """The GPU to measure on, or None to show saved results: those of --show, or without a GPU the shipped ones."""
    chosen = given(options, *settings)
    if options.output:
        new_path(options.output)
    if options.show:
        refuse_beside_show(options, *settings, "device")
        return None
    where = device(options.device)
    if reason := why_no_kernels(where):
        unused = f" They do not follow {chosen}." if chosen else ""
        notice = f"Nothing was measured: {reason}. These results ship with softfuse, from the card named below.{unused}"
        console.print(notice, end="\n\n", soft_wrap=True)
        return None
    return where


def offer_plots(options: argparse.Namespace, console: Console, draw: Callable[[], Mapping[str, bytes]]) -> None:
    """Draws the plots of saved results in --output, or says how to ask for them."""
    if options.output:
        plots = draw()
        store.write_new(options.output, plots)
        console.print(f"\nDrew {', '.join(plots)} in {options.output}", soft_wrap=True)
    else:
        console.print("\nTo draw the plots, add --output and the name of a new folder.")
