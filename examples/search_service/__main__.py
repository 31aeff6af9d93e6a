"""Answer questions from a folder of text files, over HTTP: first the sources, then generated text."""

import argparse
import contextlib
import os
import signal
import sys
from pathlib import Path

import uvicorn

import asyncdag

from .app import make_app
from .documents import DEFAULT_FOLDER, SUFFIXES, BadFolder, Passage, read_passages
from .graphs import DRAIN_SECONDS, Settings, open_graphs
from .models import RERANKER


async def serve(passages: list[Passage], options: argparse.Namespace) -> None:
    asyncdag.enable_prometheus()
    async with open_graphs(passages, Settings(*[getattr(options, name) for name in Settings._fields])) as graphs:
        # On SIGTERM uvicorn lets its requests finish, and then raises it again. That must not end the process.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        where = {"host": options.host, "port": options.port}
        await uvicorn.Server(uvicorn.Config(make_app(graphs), **where, timeout_graceful_shutdown=DRAIN_SECONDS)).serve()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.search_service", description=__doc__)
    add = parser.add_argument
    add("folder", nargs="?", type=Path, default=DEFAULT_FOLDER, help=f"of {', '.join(SUFFIXES)} files (default: docs)")
    add("--host", default="127.0.0.1", help="default: %(default)s")
    add("--port", type=int, default=8000, help="default: %(default)s")
    add("--embedders", type=int, default=2, metavar="N", help="replicas of the embedding model (default: %(default)s)")
    add("--rerankers", type=int, default=2, metavar="N", help="replicas of the reranking model (default: %(default)s)")
    add(
        "--patience", type=float, default=2, metavar="SECONDS", help="how long to wait for those (default: %(default)s)"
    )
    add("--reranker", default=RERANKER, metavar="NAME", help="its name or folder, read again at each roll")
    add(
        "--max-in-flight", type=int, default=16, metavar="N", help="requests served at once on each route (default: 16)"
    )
    add("--max-waiting", type=int, default=64, metavar="N", help="those that may wait, before 429 (default: 64)")
    add("--threads", type=int, default=1, metavar="N", help="CPU threads for each model (default: %(default)s)")
    options = parser.parse_args()
    if min(options.embedders, options.rerankers, options.threads, options.max_in_flight, options.max_waiting + 1) < 1:
        parser.error("--embedders, --rerankers, --threads and --max-in-flight must be at least 1, and --max-waiting 0")
    if not options.patience > 0:
        parser.error("--patience must be more than 0")
    try:
        passages = read_passages(options.folder)
    except BadFolder as error:
        sys.exit(str(error))
    os.environ.setdefault("RAY_DEDUP_LOGS", "0")  # Ray would fold the replicas' lines that differ only in request id
    with contextlib.suppress(KeyboardInterrupt):
        asyncdag.run(serve(passages, options))


if __name__ == "__main__":
    main()
