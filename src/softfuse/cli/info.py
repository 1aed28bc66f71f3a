"""`softfuse info`."""

import argparse

from rich.console import Console

from softfuse.lab import info

SUMMARY = "say which backends work here, and why not"


def add_options(parser: argparse.ArgumentParser) -> None:
    """`softfuse info` has no options."""


def run(options: argparse.Namespace, console: Console) -> int:
    for label, text in info.describe():
        console.print(f"{label:<10} {text}", soft_wrap=True)
    return 0
