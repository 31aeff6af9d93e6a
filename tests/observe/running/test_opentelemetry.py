import json

import pytest
from opentelemetry import baggage, context, trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from support import Boom, Worker, cancel, collect, start

import asyncdag
from asyncdag._observe.observers import Observers
from asyncdag._parts import parts


def install():
    if not isinstance(trace.get_tracer_provider(), TracerProvider):
        provider = TracerProvider(shutdown_on_exit=False)
        provider.exporter, provider.installs = InMemorySpanExporter(), 0
        provider.add_span_processor(SimpleSpanProcessor(provider.exporter))
        trace.set_tracer_provider(provider)
    trace.get_tracer_provider().installs += 1


def finished():
    return [json.loads(span.to_json()) for span in trace.get_tracer_provider().exporter.get_finished_spans()]


def installs():
    return trace.get_tracer_provider().installs


@pytest.fixture(autouse=True)
def enabled(monkeypatch):
    monkeypatch.setattr(parts[Observers], "start", None)
    monkeypatch.setattr(parts[Observers], "relay", None)
    install()
    asyncdag.enable_opentelemetry(install)


class Request:
    """A span of the user's, and all that is under it in any process."""

    def __init__(self, *workers):
        self._workers = workers
        self._span = trace.get_tracer("test").start_as_current_span("request")

    async def __aenter__(self):
        self._trace = f"0x{self._span.__enter__().get_span_context().trace_id:032x}"
        return self

    async def __aexit__(self, *exc_info):
        self._span.__exit__(*exc_info)
        spans = finished() + [span for worker in self._workers for span in await worker.apply(finished)]
        self.spans = {s["context"]["span_id"]: s for s in spans if s["context"]["trace_id"] == self._trace}

    def paths(self):
        return sorted(self._path(span) for span in self.spans.values() if span["parent_id"])

    def _path(self, span):
        parent = self.spans[span["parent_id"]]
        return f"{self._path(parent)} > {span['name']}" if parent["parent_id"] else span["name"]

    def of_kind(self, kind):
        return [span for span in self.spans.values() if span["kind"] == f"SpanKind.{kind}"]


async def test_an_execution_and_its_nodes_are_under_the_callers_span(a, b):
    def pipeline(x):
        return b.add.options(concurrency_group="compute").bind(a.echo.bind(x))

    async with Request(a, b) as request, asyncdag.compile(pipeline) as graph:
        assert await graph.execute(1) == 2
    assert request.paths() == ["pipeline", "pipeline > Worker.add", "pipeline > Worker.echo"]
    (execution,) = request.of_kind("CLIENT")
    add = next(span for span in request.of_kind("SERVER") if span["name"] == "Worker.add")
    assert add["attributes"] == {**execution["attributes"], "asyncdag.attempt": 0, "asyncdag.group": "compute"}


async def test_a_nodes_own_spans_and_calls_are_under_its_span(a, b):
    async def nested(other):
        with trace.get_tracer("test").start_as_current_span("mine"):
            return await other.apply(baggage.get_baggage, "tenant")

    async with Request(a, b) as request:
        attached = context.attach(baggage.set_baggage("tenant", "acme"))
        assert await a.apply(nested, b) == "acme"
        context.detach(attached)
    assert request.paths()[-1] == "Worker.apply > Worker.apply > mine > Worker.apply > Worker.apply"


async def test_remote_calls_streams_and_maps_are_traced(a, key):
    async with Request(a) as request, asyncdag.compile(lambda x: a.add.bind(x)) as graph:
        await a.echo.remote()
        await collect(a.count(key, 2))
        await collect(graph.map([1, 2]))
    assert [path for path in request.paths() if " > " in path] == [
        *["<lambda> > Worker.add"] * 2,
        "Worker.count > Worker.count",
        "Worker.echo > Worker.echo",
    ]


async def test_a_failure_marks_the_node_and_the_execution(a):
    async with Request(a) as request:
        with pytest.raises(Boom):
            await a.fail()
    for span in (*request.of_kind("CLIENT"), *request.of_kind("SERVER")):
        assert span["status"] == {"status_code": "ERROR", "description": "Boom: boom"}
    assert len(request.paths()) == 2


async def test_cancelling_and_returning_early_are_no_errors(a, key):
    async with Request(a) as request:
        assert await a.throw(asyncdag.Return(1)) == 1
        call = start(a.hold(key))
        await a.until(key, "start")
        await cancel(call)
        await a.until(key, "cancelled")
    assert {span["status"]["status_code"] for span in request.spans.values()} == {"UNSET"}
    assert [s["name"] for s in request.spans.values() if "asyncdag.cancelled" in s["attributes"]] == ["Worker.hold"]


async def test_setup_runs_once_in_an_actors_process_and_never_in_the_callers(a):
    here = installs()
    first = await a.apply(installs)
    assert await a.apply.options(concurrency_group="compute")(installs) == first
    assert installs() == here


async def test_setup_runs_once_in_an_actor_with_several_callers_of_which_the_first_has_none(a, b, on_ray):
    async def ask(shared):
        asyncdag.enable_opentelemetry(install)
        return await shared.apply(installs)

    asyncdag.enable_opentelemetry()
    async with Worker.remote() as shared, Worker.remote() as further:
        assert not await shared.apply(lambda: isinstance(trace.get_tracer_provider(), TracerProvider))
        assert [await caller.apply(ask, shared) for caller in (a, b, a)] == [1, 1, 1]
        # A caller with no setup does not make the actor forget the one that it passes on.
        assert await shared.apply(lambda other: other.apply(installs), further) == 1


async def test_a_setup_that_raises_fails_the_call_and_the_next_setup_runs(on_ray):
    def broken():
        raise Boom("no exporter")

    async with Worker.remote() as worker:
        asyncdag.enable_opentelemetry(broken)
        with pytest.raises(Boom, match="no exporter"):
            await worker.echo()
        asyncdag.enable_opentelemetry(install)
        assert await worker.apply(installs) == 1


def test_a_setup_that_is_no_function_is_refused():
    with pytest.raises(TypeError, match="setup must be a function"):
        asyncdag.enable_opentelemetry(TracerProvider(shutdown_on_exit=False))


async def test_what_an_awaiting_function_starts_is_under_its_execution(a, b):
    async def pipeline(x):
        first = a.echo.bind(x)
        await first
        await b.whoami()
        return b.add.bind(first)

    async with Request(a, b) as request, asyncdag.compile(pipeline) as graph:
        assert await graph.execute(1) == 2
    below = ["Worker.add", "Worker.echo", "Worker.whoami", "Worker.whoami > Worker.whoami"]
    assert request.paths() == ["pipeline", *[f"pipeline > {path}" for path in below]]
