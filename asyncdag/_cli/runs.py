"""`asyncdag runs`, which shows the durable runs in a store. It needs no Ray, and changes nothing."""

from __future__ import annotations

import argparse
import datetime

from .._durable import reports
from .._durable.reports import EventRecord, RunRecord, Selection
from .._durable.tables import RUNNING, STATUSES, check_text
from .._errors import Error
from .._store.store import Store, committer_of, database_at
from . import output

_IDLE_SECONDS = 60.0
"""For how long PostgreSQL lets this command's transaction be idle."""


def add_parser(subparsers: output.Subparsers) -> None:
    parser = subparsers.add_parser(
        "runs",
        help="list the durable runs in a store, or show one run's history",
        description="List the durable runs in a store by status. With an ID, show that run's history and what it "
        "waits for. No argument, result or message is shown.",
    )
    parser.add_argument("store", metavar="STORE", help="the path of an SQLite file, or a postgresql:// URL")
    parser.add_argument("id", metavar="ID", nargs="?", help="the id of a run")
    parser.add_argument("--graph", metavar="NAME", help="only the runs of the graph that has this name")
    parser.add_argument("--status", choices=STATUSES, help="only the runs that have this status")
    parser.add_argument("--limit", type=int, default=20, metavar="N", help="list the latest N of each status (20)")
    output.add_json_option(parser)
    parser.set_defaults(run=run)


async def run(arguments: argparse.Namespace) -> None:
    if not 0 < arguments.limit < 2**63:
        raise Error(f"--limit must be a number above 0, not {arguments.limit}.")
    try:
        graph, id = (text and check_text("A name or an id", text) for text in (arguments.graph, arguments.id))
        store = await Store(database_at(arguments.store, _IDLE_SECONDS), _IDLE_SECONDS, create=False)
    except (OSError, ValueError, ImportError) as error:
        raise Error(str(error)) from None
    async with store:
        selection, read = Selection(graph, arguments.status, id, arguments.limit), committer_of(store).read
        counts, found = await read(reports.counts, selection), await read(reports.runs, selection)
    if id is None:
        _print_list(counts, [record for record, _ in found], arguments.json)
    elif not found:
        raise Error(f"The store has no such run as {id!r}. Leave the id out to list its runs.")
    elif arguments.json:
        output.print_json({"runs": [vars(record) | {"history": history} for record, history in found]})
    else:
        for record, history in found:  # Several graphs may each have a run of this id.
            _print_run(record, history)


def _print_list(counts: list[reports.Count], records: list[RunRecord], as_json: bool) -> None:
    if as_json:
        output.print_json({"counts": counts, "runs": records})
    elif not counts:
        output.print_lines(["The store has no such runs."])
    else:
        totals = [(count.graph, count.version, count.status, f"{count.runs:,}") for count in counts]
        output.print_table(output.table(("graph", "version", "status", "runs"), totals, numeric=["runs"]))
        print()
        rows = [(one.status, one.graph, one.id, _time(one.started), _detail(one)) for one in records]
        output.print_table(output.table(("status", "graph", "id", "started", "detail"), rows))
        if left_out := sum(count.runs for count in counts) - len(records):
            output.print_lines([f"... and {left_out:,} earlier runs. Raise --limit to see them."])


def _print_run(record: RunRecord, history: list[EventRecord]) -> None:
    version = f", version {record.version}" if record.version else ""
    ended = f", and ended {_time(record.ended)}" if record.ended else ""
    lines = [
        f"Run {record.id} of {record.graph}{version}: {record.status}",
        f"It started {_time(record.started)}{ended}.",
        record.items and f"It has yielded {record.items:,} item{'s' * (record.items > 1)}.",
        record.holder and f"It is in the memory of process {record.holder}.",
        _detail(record),
    ]
    output.print_lines([line for line in lines if isinstance(line, str) and line])
    if history:
        print()
        rows = [(event.number, _time(event.time), event.kind, event.step, event.name, event.size) for event in history]
        columns = "event", "time", "kind", "step", "name", "bytes"
        output.print_table(output.table(columns, rows, numeric=("event", "step", "bytes")))


def _detail(record: RunRecord) -> str | None:
    """Say what a run waits for, or why it has failed or is blocked."""
    waits = [f"the message {name!r}" for name in record.messages]
    if record.until is not None:
        waits.append(f"a timer at {_time(record.until)}")
    if record.status == RUNNING and record.holder is None:
        return "Waits for a process that has compiled this name and version."
    if record.steps or waits:
        return f"Waits for {', '.join(record.steps) or ', or '.join(waits)}."
    return record.reason


def _time(seconds: float) -> str:
    try:
        return f"{datetime.datetime.fromtimestamp(seconds):%Y-%m-%d %H:%M:%S}"
    except (ValueError, OverflowError, OSError):  # A timer may be set for after the year 9999.
        return "the end of time"
