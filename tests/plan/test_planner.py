"""Plans are made from plain data: no actor, loop or socket."""

import pickle
import random
import types

import pytest

from asyncdag import CompileError
from asyncdag._api.handles import BoundMethod
from asyncdag._parts import parts
from asyncdag._plan.foreign import ForeignGraphs
from asyncdag._plan.plan import CALLER, Carries, Partition
from asyncdag._plan.planner import make_plan
from asyncdag._plan.specs import describe_class
from asyncdag._plan.tracer import trace
from asyncdag._wire.values import Picklers, ValuePickler


class Stage:
    async def step(self, *values): ...

    async def items(self, *values):
        yield


SPEC = describe_class(Stage, {None: 1, "compute": 1}, restarts=False)


def stage(key):
    target = types.SimpleNamespace(key=key, spec=SPEC, pooled=False)
    return types.SimpleNamespace(**{name: BoundMethod(target, method) for name, method in SPEC.methods.items()})


a, b = stage("a"), stage("b")


@pytest.fixture(autouse=True)
def _backend_that_only_pickles(monkeypatch):
    monkeypatch.setitem(parts, Picklers, Picklers(ValuePickler))
    monkeypatch.setitem(parts, ForeignGraphs, types.SimpleNamespace(is_foreign=lambda value: False))


def plan_of(function, group=None, sequential=False):
    return make_plan(trace(function), group, sequential)[0]


def chain(length):
    def function(value):
        for number in range(length):
            value = (a, b)[number % 2].step.bind(value)
        return value

    return function


def edges(plan):
    return [*plan.feeds, *(edge for node in plan.nodes for edge in node.outlets)]


def ends(plan):
    return {(edge.source, edge.target): edge.carries for edge in edges(plan)}


def test_a_chain_of_10_000_nodes_is_planned_and_pickled_without_recursion():
    plan = plan_of(chain(10_000))
    assert list(ends(plan)) == list(zip([CALLER, *range(10_000)], [*range(10_000), CALLER], strict=True))
    partition_plans = pickle.loads(pickle.dumps(plan.partition_plans(caches_outputs=False)))
    assert [len(partition_plan.nodes) for partition_plan in partition_plans] == [5000, 5000]


def test_the_100_001st_node_is_refused_as_it_is_bound():
    bound = 0

    def endless():
        nonlocal bound
        while True:
            a.step.bind()
            bound += 1

    with pytest.raises(CompileError, match="at most 100,000 nodes"):
        plan_of(endless)
    assert bound == 100_000


def test_each_loop_of_each_actor_is_one_partition():
    def function(value):
        return b.step.bind(a.step.options(concurrency_group="compute").bind(a.step.bind(a.step.bind(value))))

    plan = plan_of(function)
    assert plan.partitions == (
        Partition(0, "Stage", None),
        Partition(0, "Stage", "compute"),
        Partition(1, "Stage#2", None),
    )
    assert [node.partition for node in plan.nodes] == [0, 0, 1, 2]
    assert [(edge.source, edge.target) for edge in plan.exits(0)] == [(1, 2)]
    assert [partition.group for partition in plan_of(function, "compute").partitions] == ["compute", "compute"]


def test_the_parts_that_a_node_takes_from_one_source_share_an_edge():
    def function():
        source = a.step.bind()
        return b.step.bind(source["key"], [source.name[0]])

    (edge,) = plan_of(function).nodes[1].inlets
    assert edge.parts == (((False, "key"),), ((True, "name"), (False, 0)))


def test_a_node_with_no_inputs_is_triggered_and_an_unused_one_is_awaited():
    def function():
        b.step.options(after=a.step.bind()).bind()

    assert ends(plan_of(function)) == dict.fromkeys([(CALLER, 0), (0, 1), (1, CALLER)], Carries.SIGNAL)


def test_a_sequential_plan_orders_each_actors_nodes_and_then_its_executions():
    found = ends(plan_of(lambda x: [a.step.bind(x), b.step.bind(x), a.step.bind(x)], sequential=True))
    assert {pair: carries for pair, carries in found.items() if CALLER not in pair} == {
        (0, 2): Carries.ORDER,
        (2, 0): Carries.TURN,
        (1, 1): Carries.TURN,
    }


def test_a_reader_that_waits_for_the_end_of_its_own_stream_is_late():
    def function():
        items = a.items.bind()
        return b.step.bind(items, b.step.bind(items))

    streams = {edge.target: edge.late for edge in edges(plan_of(function)) if edge.carries is Carries.STREAM}
    assert streams == {1: False, 2: True}


@pytest.mark.parametrize("seed", range(20))
def test_in_a_random_plan_every_node_is_started_by_the_caller_and_reports_back(seed):
    choose = random.Random(seed)

    def function(value):
        nodes = [value]
        for _ in range(30):
            nodes.append(choose.choice([a, b]).step.bind(*choose.choices(nodes, k=choose.randrange(3))))
        return choose.choices(nodes, k=2)

    plan = plan_of(function)
    assert len(plan.nodes) == 30
    for node in plan.nodes:
        # Edges that only point forward, with one into and one out of each node, lead from the caller and back.
        assert node.inlets and all(edge.source < node.id == edge.target for edge in node.inlets)
        assert node.outlets and all(edge.target > node.id or edge.target == CALLER for edge in node.outlets)
    taken = [*plan.outputs, *(edge for node in plan.nodes for edge in node.inlets)]
    assert sorted(taken) == sorted(edges(plan))
    assert len({edge.id for edge in taken}) == len(taken)
