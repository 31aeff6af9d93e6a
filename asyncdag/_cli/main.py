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
    arguments = make_parser().parse_args((sys.argv[1:] if argv is None else argv) or ["--help"])
    try:
        if inspect.iscoroutine(running := arguments.run(arguments)):
            asyncio.run(running)
    except Error as error:
        output.print_error(str(error))
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # The reader, such as `head`, has had enough. Python's own flush at exit must not fail too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    return 0
