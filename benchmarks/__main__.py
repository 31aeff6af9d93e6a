"""Prints Markdown tables, and saves them with every round's figures under build/benchmarks/."""

import argparse
import compileall
import json
import os
import platform
import sys
import time
from collections.abc import Callable, Collection
from importlib.metadata import version
from importlib.util import find_spec

from benchmarks import report, runner
from benchmarks.suites import CONTENDERS, ROWS, SUITES

EPILOG = """\
contenders: {contenders}

suites and their rows:
{suites}

A quick look while tuning: python -m benchmarks --only asyncdag --rows echo,chain --rounds 1
A whole run of the graphs suite redraws docs/performance.png.
MONARCH_PYTHON may name another interpreter, with torchmonarch, torch, numpy, psutil and uvloop.
The exit status is 1 if asyncdag hung, raised or gave a wrong result; a missed target only shows in the tables.
"""


def names_from(known: Collection[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        if unknown := [name for name in text.split(",") if name not in known]:
            raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(known)}")
        return text.split(",")

    return parse


def parse_arguments() -> argparse.Namespace:
    suites = "\n".join(f"  {name}: {', '.join(suite.rows)}" for name, suite in SUITES.items())
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog=EPILOG.format(contenders=", ".join(CONTENDERS), suites=suites),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("suites", nargs="*", type=names_from(SUITES), metavar="SUITE", help="default: all")
    parser.add_argument(
        "--rounds",
        type=int,
        metavar="N",
        help="default: 5, but 15 for metrics and top, 3 for pools, durable and keyed, 1 for memory and calls",
    )
    parser.add_argument("--only", type=names_from(CONTENDERS), default=list(CONTENDERS), metavar="CONTENDER,...")
    parser.add_argument("--rows", type=names_from(ROWS), default=list(ROWS), metavar="NAME,...")
    arguments = parser.parse_args()
    arguments.suites = [name for names in arguments.suites for name in names] or list(SUITES)
    if arguments.rounds is not None and arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    rows = [row for suite in arguments.suites for name, row in SUITES[suite].rows.items() if name in arguments.rows]
    if not any(name in arguments.only for row in rows for name in row.contenders):
        parser.error("none of those contenders runs any of those rows in those suites")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    runner.prepare()
    # As an installed package is, like its peers: a restart is timed with its imports.
    compileall.compile_dir(os.path.dirname(find_spec("asyncdag").origin), quiet=1)
    machine = (
        f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores, "
        f"Python {platform.python_version()}, Ray {version('ray')}"
    )
    text, everything = f"{machine}\n\n", {}
    print(text, end="", flush=True)
    saved = runner.OUTPUT / time.strftime("%Y%m%d-%H%M%S")
    for name in arguments.suites:
        suite = SUITES[name]
        results = runner.run_suite(name, suite, arguments.rounds or suite.rounds, arguments.only, arguments.rows)
        if not results:
            continue
        tables = report.markdown(name, suite, results)
        print(tables, end="", flush=True)
        text += tables
        everything |= results
        saved.with_suffix(".md").write_text(text)
        saved.with_suffix(".json").write_text(json.dumps({"machine": machine, "rows": everything}, indent=1))
        if name == "graphs" and results.keys() == suite.rows.keys() and arguments.only == list(CONTENDERS):
            report.plot(suite, results, runner.ROOT / "docs" / "performance.png")
    ours = [rounds for entries in everything.values() for name, rounds in entries.items() if "asyncdag" in name]
    return int(any(None in rounds for rounds in ours))


if __name__ == "__main__":
    sys.exit(main())
