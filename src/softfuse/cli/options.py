"""Parsing and checking of the options that commands share. Every check runs before any measurement."""

import argparse
import contextlib
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from softfuse.lab import info


class UsageError(Exception):
    """An error that the user can fix. It is printed as one line, and the exit status is 2."""


@contextlib.contextmanager
def as_usage_error(prefix: str = "") -> Iterator[None]:
    """Turns a ValueError into a UsageError. Use it around code that raises ValueError only for bad user input."""
    try:
        yield
    except ValueError as error:
        raise UsageError(f"{prefix}{error}") from error


def whole_number(most: int, least: int = 1, step: int = 1) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not re.fullmatch(r"[0-9]{1,20}", text) or not least <= int(text) <= most or int(text) % step:
            kind = "a whole number" if step == 1 else f"a multiple of {step}"
            raise argparse.ArgumentTypeError(f"{text!r:.40} is not {kind} from {least} to {most:,}")
        return int(text)

    return parse


def path(text: str) -> Path:
    """Expands a tilde, which a shell leaves alone in `--output=~/run`."""
    return Path(os.path.expanduser(text))


def given(options: argparse.Namespace, *names: str) -> str:
    """Lists, for a message, those of the named options that the user set."""
    return ", ".join(f"--{name}" for name in names if getattr(options, name) is not None)


def refuse_beside_show(options: argparse.Namespace, *names: str) -> None:
    if chosen := given(options, *names):
        raise UsageError(f"--show measures nothing, so it does not go with {chosen}")


def device(name: str | None) -> torch.device:
    if name == "cpu" or (name is None and not torch.cuda.is_available()):
        return torch.device("cpu")
    match = re.fullmatch(r"cuda(?::([0-9]{1,3}))?", name or "cuda")
    if not match:
        raise UsageError(f"--device must be cpu, cuda or cuda:N, not {name!r}")
    index = int(match[1] or 0)
    if index >= torch.cuda.device_count():
        raise UsageError(f"--device {name}: torch finds {torch.cuda.device_count()} GPUs; see `softfuse info`")
    return torch.device("cuda", index)


def why_no_kernels(where: torch.device) -> str | None:
    if where.type != "cuda":
        return "--device is cpu" if torch.cuda.is_available() else "torch finds no GPU"
    verdict = info.trial("cuda", where)
    return None if verdict == "works" else f"the kernels on {where} are {verdict}"


def free_bytes(where: torch.device) -> int:
    if where.type == "cuda":
        return torch.cuda.mem_get_info(where)[0]
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else 2**34


def check_room(what: object, needed: int, where: torch.device) -> None:
    if needed > free_bytes(where):
        raise UsageError(f"{what} needs about {needed >> 20:,} MiB, more than is free")


def new_path(path: Path, option: str = "--output") -> Path:
    """Checks before the run that `path` can be created, so that the results are not lost afterwards."""
    try:
        path.touch(exist_ok=False)
    except OSError as error:
        if os.path.lexists(path):
            raise UsageError(f"{option} {path} exists already, and is left as it is") from None
        raise UsageError(f"{option} {path} cannot be written: {error.strerror}") from error
    path.unlink()
    return path
