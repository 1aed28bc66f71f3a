"""The `softfuse` command. Each subcommand is a module with a `SUMMARY`, `add_options` and `run`."""

import argparse
import codecs
import io
import sys
from collections.abc import Sequence
from typing import NoReturn

from rich.console import Console

import softfuse
from softfuse.cli import bench, info, ladder, model, study, traffic
from softfuse.cli.options import UsageError
from softfuse.lab.tables import printable

COMMANDS = {"info": info, "bench": bench, "model": model, "ladder": ladder, "traffic": traffic, "study": study}
PIPED_WIDTH = 160


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {printable(message)}\n")


def _in_ascii(error: UnicodeError) -> tuple[str, int]:
    """A codec error handler that substitutes ASCII for a character that the output's encoding lacks."""
    assert isinstance(error, UnicodeEncodeError)
    return {"×": "x", "µ": "u"}.get(error.object[error.start], "?"), error.start + 1


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.encoding.lower().startswith("utf"):
        codecs.register_error("softfuse", _in_ascii)
        sys.stdout.reconfigure(errors="softfuse")
    arguments = sys.argv[1:] if arguments is None else list(arguments)
    parser = _Parser("softfuse", description=softfuse.__doc__)
    parser.add_argument("--version", action="version", version=f"softfuse {softfuse.__version__}")
    parsers = parser.add_subparsers(dest="command")
    for name, command in COMMANDS.items():
        command.add_options(parsers.add_parser(name, help=command.SUMMARY, description=command.SUMMARY))
    options = parser.parse_args(arguments, argparse.Namespace(arguments=arguments))
    if options.command is None:
        parser.print_help()
        return 0
    console = Console(highlight=False, markup=False, emoji=False, width=None if sys.stdout.isatty() else PIPED_WIDTH)
    try:
        return int(COMMANDS[options.command].run(options, console))
    except (UsageError, OSError) as error:
        print(f"softfuse {options.command}: {printable(error)}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
