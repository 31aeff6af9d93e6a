"""Prints what importing asyncdag and defining an actor class have cost."""

import json
import sys
import threading

import psutil

import asyncdag


class Model(asyncdag.Actor, concurrency_groups={"compute": 1}):
    @asyncdag.method(concurrency_group="compute")
    async def embed(self): ...


Model.options(num_cpus=1)
process = psutil.Process()
costs = {
    "ray": [name for name in sys.modules if name.partition(".")[0] == "ray"],
    "threads": [thread.name for thread in threading.enumerate() if thread is not threading.main_thread()],
    "children": [child.pid for child in process.children()],
    "sockets": [str(connection) for connection in process.net_connections("all")],
}
print(json.dumps(costs))
