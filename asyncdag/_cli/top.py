"""`asyncdag top`, which shows each method's rate, errors and running times, refreshed at each interval."""

from __future__ import annotations

import argparse
import asyncio
import itertools
import sys
from collections.abc import AsyncIterator

from rich.console import Group
from rich.live import Live
from rich.text import Text

from .._snapshot.survey import find_cluster
from .._snapshot.traffic import Interval, Traffic
from . import cluster, output

_COLUMNS = ("method", "calls/s", "errors", "in flight", "p50", "p90", "p99")


def add_parser(subparsers: output.Subparsers) -> None:
    parser = subparsers.add_parser(
        "top",
        help="watch each method's calls a second, errors and percentiles",
        description="Show each method's calls a second, errors and running times in the latest interval, until Ctrl-C. "
        "A terminal is refreshed in place. A pipe gets one table, or one line of JSON, for each interval.",
    )
    parser.add_argument(
        "--interval",
        type=cluster.seconds,
        default=2.0,
        metavar="SECONDS",
        help="the time between refreshes (default: %(default)g)",
    )
    parser.add_argument("--count", type=_count, metavar="N", help="stop after this many intervals")
    cluster.add_options(parser)
    parser.set_defaults(run=run)


def _count(text: str) -> int:
    if not (text.isdecimal() and int(text) > 0):
        raise argparse.ArgumentTypeError(f"give a whole number above 0, not {text!r}")
    return int(text)


async def run(arguments: argparse.Namespace) -> None:
    with cluster.without_rays_log():
        traffic = Traffic(await find_cluster(arguments.address, arguments.timeout), arguments.timeout)
        intervals = _intervals(traffic, arguments.interval, arguments.count)
        if arguments.json:
            async for interval in intervals:
                output.print_json(interval)
        elif sys.stdout.isatty():
            with Live(console=output.terminal(), auto_refresh=False) as live:
                async for interval in intervals:
                    live.update(_render(interval), refresh=True)
        else:
            async for interval in intervals:
                output.print_table(Group(_render(interval), ""))


async def _intervals(traffic: Traffic, seconds: float, count: int | None) -> AsyncIterator[Interval]:
    await traffic.look()
    for _ in itertools.islice(itertools.count(), count):
        await asyncio.sleep(seconds)
        yield await traffic.look()


def _render(interval: Interval) -> Group:
    rows = [
        (one.method, f"{one.rate:,.1f}", one.errors, one.in_flight, *map(_duration, (one.p50, one.p90, one.p99)))
        for one in interval.methods
    ]
    notes = [Text(output.escape(sentence)) for sentence in interval.unanswered]
    return Group(output.table(_COLUMNS, rows, numeric=_COLUMNS[1:]), *notes)


def _duration(seconds: float | None) -> str | None:
    if seconds is None:
        return None
    return f"{1000 * seconds:.3g} ms" if seconds < 0.9995 else f"{seconds:,.1f} s"
