"""The search service, started by its command and used over HTTP, with the real models."""

import asyncio
import contextlib
import importlib.util
import itertools
import json
import os
import re
import runpy
import signal

import pytest

from .programs import PATIENCE, ROOT, output_of, run, start

SERVICE = "-m", "examples.search_service"

DOCUMENTS = {
    "bread.txt": "Knead flour, water, salt and yeast, let the dough rise overnight, and bake it in a hot oven.",
    "bicycle.md": "# Punctures\n\nTake the wheel off, pull out the inner tube, and glue a patch over the hole.",
    "sky/moon.rst": "Tides are caused by the gravity of the Moon, which pulls the oceans towards it.",
    "pets.txt": "The weather was mild that week. " * 15 + "\n\nCats sleep for about fifteen hours a day.",
    # Enough for the index's arguments to go through Ray's object store, as those of any real folder do.
    **{f"invoices/{number}.txt": f"Invoice {number} was paid." for number in range(80)},
}


def what_is_missing():
    for package in ("fastapi", "uvicorn", "httpx", "sentence_transformers"):
        if importlib.util.find_spec(package) is None:
            return f"the package {package}"
    from huggingface_hub import try_to_load_from_cache

    models = runpy.run_path(str(ROOT / "examples/search_service/models.py"))
    for name in (models["EMBEDDER"], models["RERANKER"], models["GENERATOR"]):
        if not isinstance(try_to_load_from_cache(name, "model.safetensors"), str):
            return f"the model {name}"
    return None


MISSING = what_is_missing()
pytestmark = pytest.mark.skipif(
    MISSING is not None, reason=f"The search example lacks {MISSING}. `make models` brings its packages and models."
)


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    folder = tmp_path_factory.mktemp("documents")
    for name, text in DOCUMENTS.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    with start(*SERVICE, folder, "--port", 0, "--patience", 8, "--max-in-flight", 12, "--max-waiting", 1) as program:
        program.wait_for("Uvicorn running")
        yield program
        assert program.interrupt() == 0, program.output
        assert "Traceback" not in program.output


@pytest.fixture
async def client(service):
    import httpx

    [url] = service.wait_for(r"Uvicorn running on (\S+)")
    async with httpx.AsyncClient(base_url=url, timeout=PATIENCE, trust_env=False) as client:
        yield client


async def search(client, query, request_id="test", **params):
    response = await client.get("/search", params={"q": query, **params}, headers={"x-request-id": request_id})
    assert response.status_code == 200, response.text
    return response.json()


@contextlib.asynccontextmanager
async def generate(client, request_id, max_tokens, route="/generate", query="The history of the city begins"):
    async def events():
        async for line in lines:
            if line.startswith("event: "):
                yield line.removeprefix("event: "), json.loads((await anext(lines)).removeprefix("data: "))

    params = {"q": query, "max_tokens": max_tokens}
    async with client.stream("GET", route, params=params, headers={"x-request-id": request_id}) as response:
        assert response.headers["content-type"].startswith("text/event-stream")
        async with contextlib.aclosing(response.aiter_lines()) as lines, contextlib.aclosing(events()) as stream:
            yield stream


async def logged(service, pattern, count=1):
    return await asyncio.to_thread(service.wait_for, pattern, count)


async def pids(service, actor, count=1):
    return [int(pid) for pid in await logged(service, rf"{actor}\[(\d+)\]: ready", count)]


@pytest.mark.parametrize(
    ("query", "file", "line"),
    [
        ("how do I fix a flat tyre?", "bicycle.md", 1),
        ("why does the sea rise and fall?", "sky/moon.rst", 1),
        ("how long does a kitten nap?", "pets.txt", 3),
    ],
)
async def test_a_search_finds_the_passage_by_its_meaning(client, query, file, line):
    best, second = (await search(client, query, limit=2))["hits"]
    assert (best["file"], best["line"]) == (file, line)
    assert DOCUMENTS[file].endswith(best["text"])
    assert best["score"] > second["score"]


async def test_the_request_id_reaches_every_actors_log(service, client):
    response = await client.get("/search", params={"q": "a loaf"})
    request = rf"\[{response.headers['x-request-id']}\]"
    for actor in ("Cache", "Embedder", "Index"):
        await logged(service, rf"{request} {actor}\[")
    for reranker in await pids(service, "Reranker", 2):  # one request's passages are spread over both
        await logged(service, rf"{request} Reranker\[{reranker}\]")


async def test_an_id_that_is_unfit_for_a_log_is_replaced(client):
    response = await client.get("/search", headers={"x-request-id": "x] Cache[1]: hit"})
    assert re.fullmatch("[0-9a-f]{12}", response.headers["x-request-id"])


async def test_a_cache_hit_returns_without_the_models(service, client):
    first = await search(client, "baking")
    with paused([*await pids(service, "Embedder", 2), *await pids(service, "Reranker", 2)]):
        second = await search(client, "baking")
    assert (first["cached"], second["cached"]) == (False, True)
    assert second["hits"] == first["hits"]


@contextlib.contextmanager
def paused(processes):
    for pid in processes:
        os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        for pid in processes:
            os.kill(pid, signal.SIGCONT)


async def test_concurrent_queries_are_batched_on_both_replicas_and_keep_their_ids(service, client):
    topics = [("dough", "bread.txt"), ("inner tube", "bicycle.md"), ("tides", "sky/moon.rst")] * 4
    embedders = await pids(service, "Embedder", 2)
    with paused(embedders):
        answers = asyncio.gather(*(search(client, f"{q} {n}", f"many-{n}") for n, (q, _) in enumerate(topics)))
        await logged(service, r"\[many-\d+\] Cache", len(topics))
    assert [answer["hits"][0]["file"] for answer in await answers] == [file for _, file in topics]
    lines = await logged(service, r"\[many-(\d+)\] Embedder\[(\d+)\]: embedded in a batch of (\d+)", len(topics))
    numbers, replicas, sizes = ([int(value) for value in column] for column in zip(*lines, strict=True))
    assert sorted(numbers) == list(range(len(topics)))
    assert set(replicas) == set(embedders)
    assert max(sizes) > 1


@pytest.mark.parametrize("route", ["/answer", "/search", "/generate"])
@pytest.mark.parametrize(
    ("params", "reason"),
    [({}, "empty"), ({"q": " \n"}, "empty"), ({"q": "é" * 257}, "has 514 bytes, but the limit is 512")],
)
async def test_a_bad_query_is_refused_with_the_reason(client, route, params, reason):
    response = await client.get(route, params=params)
    assert response.status_code == 422
    assert reason in response.json()["detail"]


async def test_tokens_come_as_server_sent_events(service, client):
    async with generate(client, "whole", 12) as events:
        *tokens, last = [event async for event in events]
    assert [name for name, _ in tokens] == ["token"] * 12
    assert len("".join(text for _, text in tokens).split()) > 5
    assert last == ("done", "")
    await logged(service, r"\[whole\] Generator\[\d+\]: finished after 12 tokens")


async def test_an_answer_is_its_sources_and_then_its_tokens(client):
    async with generate(client, "asked", 10, "/answer", "What causes the tides?") as events:
        (first, sources), *tokens, last = [event async for event in events]
    assert (first, sources["reranked"], sources["hits"][0]["file"]) == ("sources", True, "sky/moon.rst")
    assert [name for name, _ in tokens] == ["token"] * 10
    assert last == ("done", "")


async def test_rerankers_that_take_too_long_are_done_without(service, client):
    with paused(await pids(service, "Reranker", 2)):
        hasty = await search(client, "mending a bike")
    assert (hasty["reranked"], hasty["hits"][0]["file"]) == (False, "bicycle.md")
    again = await search(client, "mending a bike")
    assert (again["cached"], again["reranked"]) == (False, True)


@pytest.mark.parametrize("route", ["answer", "generate"])
async def test_a_client_that_disconnects_stops_the_generation(service, client, route):
    async with generate(client, route, 512, f"/{route}") as events:
        while (await anext(events))[0] != "token":
            pass
    [(ending, count)] = await logged(service, rf"\[{route}\] Generator\[\d+\]: (\w+) after (\d+) tokens")
    assert ending == "stopped"
    assert int(count) < 512


async def test_requests_past_the_limits_get_429_and_are_counted(service, client):
    from prometheus_client.parser import text_string_to_metric_families

    async def scrape(name, **labels):
        families = text_string_to_metric_families((await client.get("/metrics")).text)
        return [s.value for family in families for s in family.samples if s.name == name and s.labels == labels]

    for route in ("search", "answer"):
        with paused(await pids(service, "Embedder", 2)):
            requests = [
                asyncio.ensure_future(client.get(f"/{route}", params={"q": f"{route} {n}", "max_tokens": 1}))
                for n in range(14)
            ]
            (refused,), _ = await asyncio.wait(requests, return_when=asyncio.FIRST_COMPLETED)
            assert (refused.result().status_code, refused.result().headers["retry-after"]) == (429, "1")
            assert await scrape("asyncdag_executions_waiting", graph=route) == [1]
        assert sorted(response.status_code for response in await asyncio.gather(*requests)) == [200] * 13 + [429]
        assert await scrape("asyncdag_executions_total", graph=route, outcome="refused") == [1]


async def test_a_killed_model_is_restarted_and_its_share_goes_to_the_other(service, client):
    old, other = await pids(service, "Reranker", 2)
    os.kill(old, signal.SIGSTOP)  # so that the request is with it when it dies
    try:
        for number in itertools.count():  # If the pool takes that replica for slow, it gets only an occasional request.
            answer = asyncio.ensure_future(search(client, "what do cats do all day?" + " " * number, f"try-{number}"))
            if not (await asyncio.wait([answer], timeout=1))[0]:
                break
            assert answer.result()["reranked"]
    finally:
        os.kill(old, signal.SIGKILL)
    assert ((await answer)["reranked"], (await answer)["hits"][0]["file"]) == (True, "pets.txt")
    await logged(service, rf"\[try-{number}\] Reranker\[{other}\]")
    assert len(set(await pids(service, "Reranker", 3))) == 3


async def test_a_killed_index_comes_back_with_its_passages(service, client):
    await search(client, "yeast", "before")
    [index] = await logged(service, r"\[before\] Index\[(\d+)\]")
    os.kill(int(index), signal.SIGKILL)
    assert (await search(client, "how is bread made?"))["hits"][0]["file"] == "bread.txt"


async def test_a_roll_replaces_the_rerankers_while_requests_are_served(service, client):
    before, served = await pids(service, "Reranker", 3), 0
    roll = asyncio.ensure_future(client.post("/roll"))
    while not roll.done():
        assert (await search(client, "how is a loaf baked" + "?" * served, limit=1))["hits"][0]["file"] == "bread.txt"
        served += 1
        await asyncio.wait([roll], timeout=0.5)
    assert (roll.result().status_code, served > 1) == (204, True)
    assert len(set(await pids(service, "Reranker", 5)) - set(before)) == 2
    health = await client.get("/health")
    assert (health.status_code, health.json()) == (200, {"embedders": ["ready"] * 2, "rerankers": ["ready"] * 2})


async def test_a_generator_that_dies_in_mid_stream_ends_it_with_an_error(service, client):
    [generator] = await pids(service, "Generator")
    async with generate(client, "cut", 512) as events:
        await anext(events)
        os.kill(generator, signal.SIGKILL)
        *_, (name, message) = [event async for event in events]
    assert name == "error"
    assert "Generator" in message


async def test_sigterm_lets_a_stream_finish_and_ends_the_service(tmp_path):
    import httpx

    (tmp_path / "bread.txt").write_text(DOCUMENTS["bread.txt"])
    with start(*SERVICE, tmp_path, "--port", 0, "--embedders", 1, "--rerankers", 1) as service:
        [url] = await logged(service, r"Uvicorn running on (\S+)")
        async with (
            httpx.AsyncClient(base_url=url, timeout=PATIENCE, trust_env=False) as client,
            generate(client, "last", 60) as events,
        ):
            await anext(events)
            service.process.terminate()
            *tokens, last = [event async for event in events]
        assert (len(tokens) > 50, last) == (True, ("done", ""))
        assert await asyncio.to_thread(service.wait) == 0, service.output
        assert "Traceback" not in service.output


def test_a_folder_that_cannot_be_searched_is_refused_by_name(tmp_path):
    (tmp_path / "menu.txt").write_bytes("café".encode("cp1252"))
    result = run(*SERVICE, tmp_path)
    assert result.returncode == 1
    assert result.stderr.startswith(f"Cannot read {tmp_path / 'menu.txt'} as UTF-8 text")


def test_the_default_folder_is_the_docs():
    code = "from examples.search_service.documents import *; print(*{p.file for p in read_passages(DEFAULT_FOLDER)})"
    assert "howto/examples.md" in output_of("-c", code).split()
