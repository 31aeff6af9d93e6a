"""What the subcommands that look at a cluster share: their options, and keeping Ray's own log out of the terminal."""

from __future__ import annotations

import argparse
import contextlib
import gc
import math
import os
from collections.abc import Iterator

from .._snapshot.snapshot import Snapshot
from .._snapshot.survey import ANSWER_SECONDS, snapshot
from . import output


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--address", metavar="HOST:PORT", help="the head of the Ray (default: RAY_ADDRESS, or the Ray on this machine)"
    )
    parser.add_argument(
        "--timeout",
        type=seconds,
        default=ANSWER_SECONDS,
        metavar="SECONDS",
        help="how long Ray's head and each actor have to answer (default: %(default)g)",
    )
    output.add_json_option(parser)


def seconds(text: str) -> float:
    """Parse the value of an option that is a time."""
    with contextlib.suppress(ValueError):
        if 0 < (value := float(text)) < math.inf:
            return value
    raise argparse.ArgumentTypeError(f"give a number of seconds above 0, not {text!r}")


@contextlib.contextmanager
def without_rays_log() -> Iterator[None]:
    """Discard standard error inside the block. Ray's C++ client logs each error there, with a stack, before raising."""
    saved = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)


async def take_snapshot(arguments: argparse.Namespace) -> Snapshot:
    gc.disable()  # With many calls in flight, most of the time would go on collections that find nothing.
    try:
        with without_rays_log():
            return await snapshot(arguments.address, timeout=arguments.timeout)
    finally:
        gc.enable()
