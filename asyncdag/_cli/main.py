"""`main`, the entry point of the `asyncdag` command."""

from __future__ import annotations

import argparse
import asyncio
import importlib.metadata
import inspect
import os
import signal
import sys
from collections.abc import Sequence

from .._errors import Error
from . import actors, calls, output, runs, top

SUBCOMMANDS = [
    actors,
    calls,
    top,
    runs,
]


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="asyncdag",
        description="Show what a running asyncdag program is doing. If it hangs, start with `asyncdag calls`.",
        epilog="Run `asyncdag COMMAND --help` for a command's options.",
    )
    parser.add_argument("--version", action="version", version=f"asyncdag {importlib.metadata.version('asyncdag')}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for subcommand in SUBCOMMANDS:
        subcommand.add_parser(subparsers)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    for stream in ("stdout", "stderr"):
        if getattr(sys, stream) is None:  # It is closed. Fill its descriptor, or a socket would get that number.
            setattr(sys, stream, open(os.devnull, "w"))  # noqa: SIM115
    arguments = make_parser().parse_args((sys.argv[1:] if argv is None else argv) or ["--help"])
    try:
        if inspect.iscoroutine(running := arguments.run(arguments)):
            asyncio.run(running)
    except Error as error:
        output.print_error(str(error))
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except OSError as error:  # Usually the output cannot be written. Keep Python's flush at exit from failing too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):  # The reader, such as `head`, has had enough.
            return 128 + signal.SIGPIPE
        output.print_error(str(error))
        return 1
    return 0
