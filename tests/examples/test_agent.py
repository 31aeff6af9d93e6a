"""The agent, started by its command and used over HTTP, with the real model."""

import importlib.util
import json
import re

import pytest

from .programs import PATIENCE, ROOT, start

MODEL = re.search(r'^MODEL = "(.+)"', (ROOT / "examples/agent/model.py").read_text(), re.MULTILINE)[1]


def is_installed():
    if not all(map(importlib.util.find_spec, ("fastapi", "uvicorn", "httpx", "transformers"))):
        return False
    from huggingface_hub import try_to_load_from_cache

    return isinstance(try_to_load_from_cache(MODEL, "model.safetensors"), str)


pytestmark = pytest.mark.skipif(not is_installed(), reason="`make models` brings the agent's packages and model.")


def client_of(server):
    import httpx

    [url] = server.wait_for(r"Uvicorn running on (\S+)")
    return httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False)


def read(client, events, is_enough):
    """Connect as a browser does, with the id of the last event so far, and add to `events`."""
    with client.stream("GET", "/chats/ann/events", headers={"last-event-id": str(len(events))}) as response:
        fields = {}
        for line in response.iter_lines():
            if line:
                name, _, fields[name] = line.partition(": ")
            elif "id" in fields:
                assert int(fields.pop("id")) == len(events) + 1
                events.append((fields["event"], json.loads(fields["data"])))
                if is_enough():
                    return


@pytest.mark.timeout(400)
def test_the_answer_goes_on_after_the_server_is_killed(cluster, tmp_path):
    command, events = ("-m", "examples.agent", tmp_path / "agent.db", "--port", 0), []
    question = {"text": "My teapot arrived broken. Please refund it."}
    with start(*command, env=cluster) as server, client_of(server) as client:
        assert client.get("/chats/ann/events").status_code == 404
        assert client.put("/chats/ann", json=question).status_code == 204
        read(client, events, lambda: len(events) == 4)
        server.process.kill()
    assert [kind for kind, _ in events] == ["tool", "text", "text", "text"]

    with start(*command, env=cluster) as server, client_of(server) as client:
        assert client.put("/chats/ann", json=question).status_code == 204
        assert client.put("/chats/ann", json={"text": "Something else"}).status_code == 409
        read(client, events, lambda: events[-1][0] == "approval")
        assert client.post("/chats/ann/approval", json={"approved": True}).status_code == 204
        read(client, events, lambda: events[-1][0] == "turn")
        from_the_start = []
        read(client, from_the_start, lambda: len(from_the_start) == len(events))
        remembered = [message["content"] for message in client.get("/chats/ann/memory").json()]
        assert client.delete("/chats/ann/memory").status_code == 204
        assert client.get("/chats/ann/memory").json() == []
        assert "EventSource" in client.get("/").text
        server.wait_for("refunding")
        assert server.interrupt() == 0, server.output

    assert from_the_start == events
    assert [data for kind, data in events if kind == "tool"] == ["refund"]
    assert server.output.count("refunding") == 1
    assert "writing from token 0" not in server.output  # The reply went on from its stored tokens.
    first_reply = "".join(data for _, data in events[1 : [kind for kind, _ in events].index("approval")])
    assert first_reply.count("".join(data for _, data in events[1:4])) == 1, first_reply
    assert remembered == [question["text"], first_reply]
    assert "Traceback" not in server.output
