import json
import socket
import urllib.request

import asyncdag

from .programs import PATIENCE, start


async def test_workers_share_the_actors_and_agree_on_each_words_replica(cluster):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    client, workers = urllib.request.build_opener(urllib.request.ProxyHandler({})), set()
    with start("-m", "uvicorn", "examples.web_workers:app", "--workers", 2, "--port", port, env=cluster) as program:
        try:
            program.wait_for("Application startup complete", 2)
            for sent in range(1, 1000):  # the kernel picks the worker
                for word in ("one", "two", "three"):
                    with client.open(f"http://127.0.0.1:{port}/?word={word}", timeout=PATIENCE) as response:
                        answer = json.load(response)
                    assert answer["count"] == sent
                    workers.add(answer["worker"])
                if len(workers) == 2 and sent > 5:
                    break
        finally:
            status = program.interrupt()
        assert (len(workers), status) == (2, 0), program.output
    counters = asyncdag.pool(asyncdag.get_actor(f"counter-{shard}", "web-workers") for shard in range(2))
    assert await counters.add.options(key="one")("one") == sent + 1
    await asyncdag.stop(counters)
