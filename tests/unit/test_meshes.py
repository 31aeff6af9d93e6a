"""The parts of a mesh that do no I/O."""

import dataclasses
import sys
import types

import numpy as np
import pytest

from asyncdag._actor.scattering import Scatter
from asyncdag._codec.values import ValuePickler, is_inert, is_marked
from asyncdag._mesh import groups
from asyncdag._mesh.environments import Host, environments
from asyncdag._mesh.turns import Begun
from asyncdag._protocol.messages import Collapsing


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
    hosts = [Host("a", ("4", "5")), Host("b", ("1", "0")), Host("a", ("2", "3"))]
    made = environments(hosts, "10.0.0.1", 1234, "run")
    names = "RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "CUDA_VISIBLE_DEVICES"
    assert [([one.variables[name] for name in names], one.gpu) for one in made] == [
        (["0", "0", "2", "0", "4,2,5,3"], 0),
        (["1", "0", "1", "1", "1,0"], 0),
        (["2", "1", "2", "0", "4,2,5,3"], 1),
    ]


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
    monkeypatch.setattr(groups, "check_torch", lambda: None)
    monkeypatch.setitem(sys.modules, "torch", torch)
    monkeypatch.setitem(sys.modules, "torch.distributed", torch.distributed)
    groups.join("nccl", environments([Host("a", ("7",)), Host("a", ("3",))], "10.0.0.1", 1234, "run")[1], None)
    assert calls == [("cuda", 1), ("nccl", {"store": "store", "rank": 1, "world_size": 2, "device_id": ("cuda", 1)})]


def test_no_attempt_that_has_begun_is_ever_said_not_to_have():
    begun, ids = Begun(None), [9000, *range(3000)]
    for attempt_id in ids:
        begun.add(attempt_id)
    news = Collapsing(0, {1: begun.snapshot()})
    assert all(news.has_begun(1, attempt_id) for attempt_id in ids)
    assert not news.has_begun(1, 9001)
    assert not news.has_begun(2, 0)
