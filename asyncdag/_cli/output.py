"""The printing that all subcommands share.

Names, paths and source lines come from users, so every function here escapes control characters, and none reads markup.
Nothing is cut short: a terminal wraps what is too long, and piped output has lines of any length.
"""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Collection, Iterable, Sequence
from typing import TypeAlias

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from .._observe.diagrams import one_line

Subparsers: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"

_ANY_WIDTH = 1_000_000


class _Console(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # Leave it to `main`, which treats all output alike.


def terminal() -> Console:
    """Return a console that fits its output to the terminal, for a display that is redrawn in place."""
    return _Console()


def add_json_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print records as JSON, for programs to read")


def escape(value: object) -> str:
    """Return a value as one line of text that is safe for a terminal, and that the output's encoding can hold."""
    encoding = sys.stdout.encoding or "utf-8"
    return one_line(str(value)).encode(encoding, "backslashreplace").decode(encoding)


def table(columns: Sequence[str], rows: Iterable[Sequence[object]], *, numeric: Collection[str] = ()) -> Table:
    """Return a table, in which `None` is an empty cell. The columns that are named in `numeric` are aligned right."""
    made = Table(box=None, pad_edge=False)
    for column in columns:
        made.add_column(column, justify="right" if column in numeric else "left", overflow="fold")
    for row in rows:
        made.add_row(*[Text("" if cell is None else escape(cell)) for cell in row])
    return made


def print_table(made: RenderableType) -> None:
    """Print a table at its own width, as cells that are folded to fit a terminal are harder to read than long lines."""
    _Console(width=_ANY_WIDTH).print(made)


def print_lines(lines: Iterable[str], *, alarm: str | None = None) -> None:
    """Print lines of text. A terminal shows the word `alarm` in red."""
    text = Text("\n".join(map(escape, lines)))
    if alarm:
        text.highlight_words([alarm], "bold red")
    if text:
        _Console().print(text, soft_wrap=True)


def print_json(value: object) -> None:
    """Print a value, which may hold dataclasses, as one line of JSON in ASCII."""
    print(json.dumps(value, default=vars), flush=True)


def print_error(message: str) -> None:
    print(f"asyncdag: {one_line(message)}", file=sys.stderr)
