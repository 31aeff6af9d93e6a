from hypothesis import given, settings
from hypothesis import strategies as st

from asyncdag._snapshot.deadlocks import deadlocked

WAITERS = st.integers(0, 6)


def reachable(edges, starts):
    found = set()
    while starts := {end for start in starts for end in edges.get(start, ())} - found:
        found |= starts
    return found


@settings(derandomize=True, deadline=None)
@given(st.dictionaries(WAITERS, st.sets(WAITERS, min_size=1, max_size=3)), st.sets(WAITERS))
def test_what_is_marked_is_what_running_the_waits_leaves_on_or_after_a_cycle(edges, need_one):
    stuck = set(edges)
    while ended := {one for one in stuck if (any if one in need_one else all)(end not in stuck for end in edges[one])}:
        stuck -= ended
    among_stuck = {one: edges[one] & stuck for one in stuck}
    on_cycle = {one for one in stuck if one in reachable(among_stuck, {one})}
    needs_all, needs_one = ({one: edges[one] for one in edges if (one in need_one) is kind} for kind in (False, True))
    assert deadlocked(needs_all, needs_one) == reachable(among_stuck, on_cycle)
