"""A support agent that streams its replies to a web page, waits for approvals, and survives the server's death."""

import argparse
import contextlib
import signal

import uvicorn

import asyncdag

from .agent import Memory, Shop, make_agent
from .app import make_app
from .model import Model


async def serve(options: argparse.Namespace) -> None:
    async with (
        asyncdag.open_store(options.store, lease=3) as store,
        asyncdag.keyed(Memory, store=store) as memories,
        asyncdag.compile(make_agent(Model.remote(), Shop.remote(), memories), store=store, retries=2) as graph,
    ):
        # On SIGTERM uvicorn lets its requests finish, and then raises it again. That must not end the process.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        app = make_app(graph, memories)
        await uvicorn.Server(uvicorn.Config(app, port=options.port, timeout_graceful_shutdown=1)).serve()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.agent", description=__doc__)
    parser.add_argument(
        "store", nargs="?", default="agent.db", help="a path or a postgresql:// URL (default: agent.db)"
    )
    parser.add_argument("--port", type=int, default=8000, help="default: %(default)s")
    with contextlib.suppress(KeyboardInterrupt):
        asyncdag.run(serve(parser.parse_args()))


if __name__ == "__main__":
    main()
