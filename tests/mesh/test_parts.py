"""The parts of a mesh that do no I/O."""

import dataclasses
import sys
import types

import numpy as np
import pytest

from asyncdag._mesh import torch_group
from asyncdag._mesh.environment import RankLocation, check_own_gpus, environments, order_by_node
from asyncdag._mesh.mesh_calls import BegunAttempts
from asyncdag._wire.messages import Collapsing
from asyncdag._wire.values import ValuePickler, is_inert, is_marked
from asyncdag._worker.scatter import Scatter


@dataclasses.dataclass
class Record:
    value: object


class Restored(Record):
    def __setstate__(self, state):
        vars(self).update(state)


class Guarded:
    __slots__ = ()

    def __setattr__(self, name, value):
        raise AttributeError(name)


@pytest.mark.parametrize(
    ("value", "inert", "marked"),
    [
        ([1, {"a": (2.0, b"")}], True, False),
        (Record(np.ones(3)), True, False),
        (Record(np.ones(2**16)), False, False),
        ([Record(Restored(1))], False, False),
        (Guarded(), False, False),
        ({"a": Record(Scatter((range(2),)))}, False, True),
    ],
)
def test_a_payload_says_what_decoding_it_does_and_the_next_starts_afresh(value, inert, marked):
    pickler = ValuePickler()
    pickler.encode(value, False)  # the first sight of a class proves nothing
    payload = pickler.encode(value, False)
    assert (is_inert(payload), is_marked(payload)) == (inert, marked)
    assert is_inert(pickler.encode([1], False))


def test_ranks_are_numbered_on_each_node_and_see_their_neighbours_gpus():
    hosts = [RankLocation("a", ("4", "5")), RankLocation("b", ("1", "0")), RankLocation("a", ("2", "3"))]
    made = environments(hosts, "10.0.0.1", "10.0.0.1", 1234, "run")
    names = "RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "CUDA_VISIBLE_DEVICES"
    assert [([one.variables[name] for name in names], one.gpu) for one in made] == [
        (["0", "0", "2", "0", "4,2,5,3"], 0),
        (["1", "0", "1", "1", "1,0"], 0),
        (["2", "1", "2", "0", "4,2,5,3"], 1),
    ]


def test_ranks_that_share_a_gpu_share_a_local_rank_and_nccl_refuses_them():
    hosts = [RankLocation("a", ("4",)), RankLocation("a", ("4",)), RankLocation("a", ("2",)), RankLocation("b", ("4",))]
    made = environments(hosts, "10.0.0.1", "10.0.0.1", 1234, "run")
    assert [one.variables["LOCAL_RANK"] for one in made] == ["0", "0", "1", "0"]
    assert [one.variables["HIP_VISIBLE_DEVICES"] for one in made] == ["4,2", "4,2", "4,2", "4"]
    check_own_gpus(hosts[1:])
    with pytest.raises(ValueError, match="ranks 0 and 1 share GPU 4"):
        check_own_gpus(hosts)


def test_behind_nat_only_the_ranks_of_other_nodes_go_through_the_gateway():
    made = environments([RankLocation(node, ()) for node in "aab"], "192.0.2.7", "127.0.0.1", 1234, "run")
    assert [one.variables["MASTER_ADDR"] for one in made] == ["127.0.0.1", "127.0.0.1", "192.0.2.7"]


def test_hosts_are_ordered_by_node_with_rank_0_first():
    assert order_by_node([RankLocation(node, ()) for node in "cabcab"]) == [0, 3, 1, 4, 2, 5]
    assert order_by_node([RankLocation(node, ()) for node in "ccab"]) == [0, 1, 2, 3]


def test_with_nccl_a_rank_takes_its_own_gpu_before_it_joins(monkeypatch):
    calls = []
    torch = types.SimpleNamespace(
        device=lambda *parts: parts,
        cuda=types.SimpleNamespace(set_device=calls.append),
        distributed=types.SimpleNamespace(
            TCPStore=lambda *args, **options: "store",
            default_pg_timeout=None,
            init_process_group=lambda kind, **options: calls.append((kind, options)),
        ),
    )
    monkeypatch.setattr(torch_group, "check_torch", lambda: None)
    monkeypatch.setitem(sys.modules, "torch", torch)
    monkeypatch.setitem(sys.modules, "torch.distributed", torch.distributed)
    torch_group.join(
        "nccl", environments([RankLocation("a", ("7",)), RankLocation("a", ("3",))], "::1", "::1", 1234, "run")[1]
    )
    assert calls == [("cuda", 1), ("nccl", {"store": "store", "rank": 1, "world_size": 2, "device_id": ("cuda", 1)})]


def test_no_attempt_that_has_begun_is_ever_said_not_to_have():
    begun, ids = BegunAttempts(None), [9000, *range(3000)]
    for attempt_id in ids:
        begun.add(attempt_id)
    news = Collapsing(0, {1: begun.snapshot()})
    assert all(news.has_begun(1, attempt_id) for attempt_id in ids)
    assert not news.has_begun(1, 9001)
    assert not news.has_begun(2, 0)
