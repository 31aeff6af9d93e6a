"""`Demand`: the load that one process has for a pool, and that the pool's replicas cannot see."""

from __future__ import annotations

import threading
import weakref
from collections import deque

from .._engine.admission import Admission

_WINDOW_SECONDS = 2.0
"""For how long a shed execution, or any use of the pool, goes on counting."""
_IN_USE = 0.01
"""The least demand of a process that is using the pool. Samples of the replicas can miss every one of many short calls,
and the autoscaler would then stop the last replica of a pool that is in use."""


class Demand:
    """Estimates how many more calls would be in flight on a pool, if this process's graphs held no execution back."""

    def __init__(self) -> None:
        self.choices = 0
        """How often the pool has been asked for a replica."""
        self._graphs: weakref.WeakKeyDictionary[Admission, int] = weakref.WeakKeyDictionary()
        """For each graph that uses the pool: its `Admission.shed` at the latest sample."""
        self._counted = 0
        self._samples: deque[tuple[float, int, list[tuple[int, int]]]] = deque()
        """For each recent sample: its time, the new choices, and each shedding graph's limit and new refusals."""
        self._lock = threading.RLock()

    def add_graph(self, admission: Admission) -> None:
        with self._lock:
            self._graphs.setdefault(admission, admission.shed)

    def sample(self, now: float, stalled: int, is_in_use: bool) -> float:
        """Return the demand. `stalled` is the number of attempts that are waiting for the pool to have a replica."""
        with self._lock:
            waiting, refusals = 0, []
            for admission, before in list(self._graphs.items()):
                waiting += admission.waiting
                self._graphs[admission] = shed = admission.shed
                if shed > before:
                    refusals.append((admission.limits.max_in_flight, shed - before))
            counted, self._counted = self._counted, self.choices
            self._samples.append((now, self._counted - counted, refusals))
            while self._samples[0][0] < now - _WINDOW_SECONDS:
                self._samples.popleft()
            choices = sum(new for _, new, _ in self._samples)
            # By Little's law: if the executions that got through kept `limit` in flight, then the refused ones would
            # have added to that in proportion.
            refused = sum(limit * count / max(choices, limit) for _, _, some in self._samples for limit, count in some)
        return max(stalled + waiting + round(refused, 1), _IN_USE if choices or is_in_use else 0.0)
