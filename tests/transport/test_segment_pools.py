"""A pool of segments does a bounded amount of work for each value, however many are kept."""

import gc

import pytest
from shared_memory import needed

from asyncdag._parts import parts
from asyncdag._transport.shm.pools import SegmentBudget, SegmentPool
from asyncdag._transport.shm.segments import Claim, Segment
from asyncdag._wire.payloads import LARGE

pytestmark = needed

KEPT = 1000


@pytest.mark.parametrize("room", [100, 0], ids=["with room", "at the cap"])
@pytest.mark.parametrize("in_flight", [1, 8])
def test_kept_values_make_later_ones_no_dearer(monkeypatch, room, in_flight):
    monkeypatch.setenv("ASYNCDAG_SHM_BYTES", str((KEPT + room) * LARGE))
    monkeypatch.setitem(parts, SegmentBudget, SegmentBudget())
    pool, looks, is_free = SegmentPool(), [], Segment.is_free
    kept = [pool.take(LARGE) for _ in range(KEPT)]
    monkeypatch.setattr(Segment, "is_free", lambda segment: looks.append(1) or is_free(segment))
    for _ in range(1000 // in_flight):
        claims = [pool.take(LARGE) for _ in range(in_flight)]
        assert all((claim is not None) == bool(room) for claim in claims)
        del claims
    assert len(looks) < 40 * 1000 and parts[SegmentBudget].segments <= KEPT + room and all(kept)


@pytest.mark.parametrize("reader", [False, True])
def test_a_claim_that_is_collected_in_a_cycle_is_given_back_to_memory_that_is_still_mapped(reader):
    pool = SegmentPool()
    sole = pool.take(LARGE)
    segment = sole.segment
    for number in range(3):
        segment.memory[0] = number
        cycle = [(Claim(segment, sole.lend()) if reader else sole).view()]
        assert cycle[0][0] == number
        cycle.append(cycle)
        del cycle
        gc.collect()
    cycle = [sole, segment, pool]
    cycle.append(cycle)
    del sole, segment, pool, cycle
    assert gc.collect()


@pytest.mark.parametrize("writes", [False, True])
def test_a_readers_mapping_is_kept_only_if_it_did_not_write(writes):
    sole = SegmentPool().take(LARGE)
    view = Claim(sole.segment, sole.lend()).view()
    assert view[0] == 0
    if writes:
        view[0] = 1
    del view
    assert len(sole.segment.private) == (not writes) and sole.segment.memory[0] == 0
