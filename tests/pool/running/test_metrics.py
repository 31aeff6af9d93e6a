"""Prometheus, and what `statistics` says of percentiles and replicas."""

import asyncio
import gc
import http.client

import pytest
from prometheus_client import CollectorRegistry, generate_latest, start_http_server
from prometheus_client.parser import text_string_to_metric_families
from support import Boom, Flaky, Worker, cancel, start

import asyncdag
from asyncdag._api.graphs import metrics
from asyncdag._observe import meters
from asyncdag._observe.observers import Observers
from asyncdag._parts import parts
from asyncdag._transport import service

from .actors import eventually, in_lanes


@pytest.fixture
def registry(monkeypatch):
    monkeypatch.setattr(parts[Observers], "meter_for", None)
    monkeypatch.setitem(parts, metrics.Metering, own := metrics.Metering())
    monkeypatch.setattr(metrics, "_FETCH_SECONDS", 0)
    registry = CollectorRegistry()
    for _ in range(2):
        asyncdag.enable_prometheus(registry)
    yield registry
    service.tickers().discard(own._tick)


def samples(registry):
    return [
        sample
        for family in text_string_to_metric_families(generate_latest(registry).decode())
        for sample in family.samples
    ]


def total(registry, name, **labels):
    return sum(
        s.value for s in samples(registry) if s.name == f"asyncdag_{name}" and labels.items() <= s.labels.items()
    )


@pytest.mark.parametrize("form", ["fixed", "awaiting", "sequential"])
async def test_executions_are_counted_by_outcome(registry, witness, key, form):
    async def awaits(function):
        return witness.run.bind(function)

    def fixed(function):
        return witness.run.bind(function)

    function, name = (awaits, "awaits") if form == "awaiting" else (fixed, "fixed")
    async with asyncdag.compile(function, max_in_flight=1, max_waiting=1, sequential=form == "sequential") as graph:
        await graph.execute(lambda self: self.echo())
        with pytest.raises(Boom):
            await graph.execute(lambda self: self.fail())
        running, waiting = (start(graph.execute(lambda self: self.hold(key))) for _ in range(2))
        await witness.until(key, "start")
        with pytest.raises(asyncdag.OverloadedError):
            await graph.execute(None)
        assert total(registry, "executions_in_flight", graph=name) == total(registry, "executions_waiting") == 1
        await eventually(lambda: total(registry, "node_calls_in_flight", graph=name) == 1)
        await cancel(waiting)
        await witness.open(key)
        await running
        outcomes = ("ok", "error", "cancelled", "refused")
        assert [total(registry, "executions_total", graph=name, outcome=one) for one in outcomes] == [2, 1, 1, 1]
        assert total(registry, "execution_seconds_count", graph=name) == 4
        await eventually(lambda: total(registry, "node_calls_total", graph=name, node="Worker.run") == 3)
        assert total(registry, "node_errors_total", graph=name) == 1
        assert total(registry, "node_calls_in_flight", graph=name) == total(registry, "executions_in_flight") == 0


async def test_retries_are_counted(registry, witness):
    def stumble(self):
        if asyncdag.current().attempt < 2:
            raise Flaky

    async def awaits():
        return witness.run.bind(stumble)

    for function in (awaits, lambda: witness.run.bind(stumble)):
        async with asyncdag.compile(function, retries=2, retry_on=Flaky) as graph:
            await graph.execute()
    assert total(registry, "retries_total", graph="awaits") == total(registry, "retries_total", graph="<lambda>") == 2


async def test_direct_calls_are_counted_by_replica_and_a_new_replica_takes_over_a_label(registry, models):
    pool = asyncdag.pool(models[:2])
    replicas = asyncdag.replicas(pool)
    await pool.configure.broadcast(seconds=0.003)
    for number, new in enumerate([*models[2:], models[0]], 1):
        await in_lanes(pool.predict, 4, 1)
        await eventually(lambda: total(registry, "node_calls_total", graph="Model.predict") == 4 * number)  # noqa: B023
        await replicas.remove(next(iter(replicas)))
        await replicas.add(new)
    assert [total(registry, "node_calls_total", node="Model.predict", replica=one) for one in "012"] == [6, 6, 0]
    bucket = {"graph": "Model.predict", "replica": "1"}
    assert total(registry, "node_seconds_bucket", **bucket, le="0.001") <= 2
    assert total(registry, "node_seconds_bucket", **bucket, le="50.0") == 6
    assert total(registry, "replicas", pool="Model", state="ready") >= 2


def replicas_of(registry, pool):
    own = [s for s in samples(registry) if s.name == "asyncdag_replicas" and s.labels["pool"] == pool]
    return {sample.labels["state"]: sample.value for sample in own}


async def test_a_count_of_replicas_goes_to_zero_and_stays_there(registry):
    class Lonely(Worker):
        pass

    none = dict.fromkeys(["starting", "ready", "failing", "draining", "dead"], 0)
    pool = asyncdag.pool([Lonely.remote()])
    await pool.echo()
    assert replicas_of(registry, "Lonely") == {**none, "ready": 1}
    asyncdag.kill(pool)
    with pytest.raises(asyncdag.ActorDiedError):
        await pool.echo()
    assert replicas_of(registry, "Lonely") == {**none, "dead": 1}
    del pool
    await eventually(lambda: gc.collect() >= 0 and replicas_of(registry, "Lonely") == none)


async def test_pool_labels_are_bounded(registry, models, monkeypatch):
    monkeypatch.setattr(meters, "MAX_POOLS", 0)
    pool = asyncdag.pool(models[:2])
    await pool.configure.broadcast()
    assert {s.labels["pool"] for s in samples(registry) if s.name == "asyncdag_replicas"} == {"other"}
    assert replicas_of(registry, "other")["ready"] >= 2


async def test_a_scrape_can_ask_for_any_metric_by_name(registry, models):
    pool = asyncdag.pool(models[:1])
    await pool.predict()
    await eventually(lambda: total(registry, "node_calls_total"))
    names = {sample.name for sample in samples(registry)}
    assert {"asyncdag_executions_total", "asyncdag_node_seconds_bucket", "asyncdag_replicas"} <= names
    for name in names:
        assert {sample.name for sample in samples(registry.restricted_registry([name]))} == {name}


async def test_labels_are_bounded(registry, witness, monkeypatch):
    monkeypatch.setattr(meters, "MAX_GRAPHS", 3)
    monkeypatch.setattr(meters, "MAX_NODES", 4)
    graphs = []
    for number in range(10):

        def pipeline():
            return witness.echo.bind(witness.echo.bind())

        pipeline.__name__ = f'graph "{number}"\n'
        graphs.append(await asyncdag.compile(pipeline))
        await graphs[-1].execute()
    await eventually(lambda: total(registry, "node_calls_total") == 20)
    assert total(registry, "executions_total", graph="other") == 7
    assert total(registry, "executions_total", graph='graph "0"\n') == 1
    assert len([sample for sample in samples(registry) if sample.name == "asyncdag_node_calls_total"]) == 5


async def test_a_real_scrape_is_read_while_the_actor_and_the_callers_loop_are_blocked(registry, witness, key):
    call = start(witness.block(key))
    await witness.until.options(concurrency_group="wide")(key, "start")
    server, thread = start_http_server(0, "127.0.0.1", registry)
    connection = http.client.HTTPConnection("127.0.0.1", server.server_port, timeout=30)
    try:
        connection.request("GET", "/metrics")
        families = {one.name: one for one in text_string_to_metric_families(connection.getresponse().read().decode())}
    finally:
        connection.close()
        server.shutdown()
        server.server_close()
        thread.join()
    flying = {sample.labels["graph"]: sample.value for sample in families["asyncdag_executions_in_flight"].samples}
    assert flying["Worker.block"] == 1
    assert families["asyncdag_execution_seconds"].type == "histogram"
    await witness.open.options(concurrency_group="wide")(key)
    await call


def test_a_registry_that_is_none_is_refused():
    with pytest.raises(TypeError, match="CollectorRegistry"):
        asyncdag.enable_prometheus(9090)


async def test_statistics_have_percentiles_and_replicas(models, witness):
    pool = asyncdag.pool(models[:2])
    await models[1].configure(seconds=0.1)
    async with asyncdag.compile(lambda: witness.echo.bind(pool.predict.bind())) as graph:
        await asyncio.gather(*[graph.execute() for _ in range(20)])
        nodes = (await graph.statistics()).nodes
    node = nodes["Model.predict"]
    quick, slow = node.replicas["Model[0]"], node.replicas["Model[1]"]
    assert (node.calls, quick.calls, slow.calls) == (20, 10, 10)
    assert 0 < quick.p50 <= node.p50 <= node.p90 <= node.p99
    assert min(slow.p50, node.p90) >= 0.08
    assert nodes["Worker.echo"].replicas == {}
