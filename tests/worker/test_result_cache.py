"""Outputs are kept for an execution's later attempts, and for no longer than its caller can want them."""

import pytest

from asyncdag._wire.payloads import BufferPayload, ByReference
from asyncdag._worker.result_cache import CacheEntry, ResultCache

LINK, NEW_LINK = object(), object()
CALL, LATER_CALL = object(), object()
SCOPE = 5


def run(entry, outputs):
    assert entry.reuse_or_reserve(CALL, SCOPE) is None
    entry.keep(outputs)
    entry.release(CALL)


@pytest.fixture
def cache():
    """It holds node 0's outputs for executions 1 and 2 of one caller."""
    cache = ResultCache()
    cache.attach("caller", LINK, [])
    for execution in (1, 2):
        run(cache.entry("caller", execution, 0, 0), [execution])
    return cache


def kept(cache, execution, node=0, caller="caller"):
    return cache.entry(caller, execution, node, 1).reuse_or_reserve(LATER_CALL, SCOPE)


def test_outputs_belong_to_one_node_of_one_execution_of_one_caller(cache):
    cache.attach("other", NEW_LINK, [1])
    assert (kept(cache, 1), kept(cache, 2)) == ([1], [2])
    assert kept(cache, 1, node=1) is kept(cache, 3) is kept(cache, 1, caller="other") is None


def test_an_attempt_in_a_new_scope_gets_none_of_the_old_scopes_outputs(cache):
    assert cache.entry("caller", 1, 0, 1).reuse_or_reserve(LATER_CALL, SCOPE + 1) is None


def test_only_a_call_that_has_to_run_is_noted_as_running_and_only_it_releases_the_entry():
    entry = CacheEntry(0)
    assert entry.reuse_or_reserve(CALL, SCOPE) is None
    entry.release(LATER_CALL)
    assert entry.running is CALL
    entry.keep([7])
    entry.release(CALL)
    assert entry.reuse_or_reserve(LATER_CALL, SCOPE) == [7] and entry.running is None


def test_an_entry_knows_the_latest_attempt_whatever_order_they_ask_in(cache):
    assert [cache.entry("caller", 1, 0, attempt).attempt for attempt in (2, 1, 3)] == [2, 2, 3]


def test_what_is_kept_does_not_change_with_the_value():
    entry, memory = CacheEntry(0), bytearray(b"before")
    run(entry, [BufferPayload([b"pickle"], [memoryview(memory)], [])])
    memory[:] = b"after!"
    assert entry.reuse_or_reserve(LATER_CALL, SCOPE)[0].buffers == [b"before"]


def test_nothing_is_kept_if_one_reader_was_given_the_value_itself():
    entry = CacheEntry(0)
    run(entry, [1, ByReference([])])
    assert entry.reuse_or_reserve(LATER_CALL, SCOPE) is None


def test_forgetting_frees_one_execution_and_may_be_repeated(cache):
    for caller in ("caller", "caller", "stranger"):
        cache.forget(caller, [1, 3])
    assert len(cache) == 1 and cache.holds_any("caller") and not cache.holds_any("stranger")
    cache.forget("caller", [2])
    assert len(cache) == 0 and not cache.holds_any("caller")


def test_a_caller_on_a_new_link_keeps_only_what_it_still_wants(cache):
    cache.attach("caller", NEW_LINK, [2, 3])
    assert len(cache) == 1 and kept(cache, 2) == [2]


def test_another_plan_on_the_same_link_forgets_nothing(cache):
    cache.attach("caller", LINK, [])
    assert len(cache) == 2


def test_a_lost_link_frees_all_of_its_callers_outputs(cache):
    cache.detach("caller", LINK)
    cache.detach("caller", LINK)
    assert len(cache) == 0 and not cache.holds_any("caller")


def test_the_loss_of_an_old_link_spares_a_caller_that_has_come_back(cache):
    cache.attach("caller", NEW_LINK, [1, 2])
    cache.detach("caller", LINK)
    assert (kept(cache, 1), kept(cache, 2)) == ([1], [2])
