import json
import socket
import urllib.request

from .programs import PATIENCE, start


def test_both_replicas_run_the_graph_on_the_same_actors():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    client = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with start("examples/serve_deployment.py", "--port", port) as program:
        [url] = program.wait_for(r"curl '(.+)\?")
        replicas = set()
        for sent in range(1, 1000):  # Serve picks a replica at random
            with client.open(f"{url}?text=Hello+hello+world", timeout=PATIENCE) as response:
                answer = json.load(response)
            assert answer["counts"] == {"hello": 2 * sent, "world": sent}
            replicas.add(answer["replica"])
            if len(replicas) == 2:
                break
        assert len(replicas) == 2
        assert program.interrupt() == 0, program.output
        assert "Traceback" not in program.output
