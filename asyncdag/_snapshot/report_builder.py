"""`report`, which reads an actor's loops from another thread and describes every call on them."""

from __future__ import annotations

import asyncio
import concurrent.futures
import inspect
import itertools
import linecache
from collections.abc import Iterator, Mapping, Sequence
from time import perf_counter
from types import FrameType
from typing import Any, TypeAlias

from .._observe.probes import HOLDING, Unfinished, unfinished
from .._observe.stacks import package_of, place_in, running_frames, suspended_frames, thread_frames
from .._runtime.context import CURRENT, Activity
from .._runtime.limiter import Limiter
from .._transport import service
from .._worker.actor_loop import ActorLoop
from .._worker.actor_process import ActorProcess
from .._worker.bound_node import BoundNode
from .._worker.self_calls import SelfCall
from .receivers import CallKey, HostsKeys, ServedCall, ServesCalls
from .records import Frame
from .reports import WITH_RANKS, ActorReport, CallReport, Slots, Waits
from .waits import WaitFinder

_BLOCKED_SECONDS = 0.1

_Location: TypeAlias = tuple[tuple[Frame, ...], Frame | None]
"""A stack from the user's first frame inwards, and its innermost frame that is the user's code."""


def report(process: ActorProcess) -> ActorReport:
    """Describe an actor and all of its calls. This is the question that `snapshot` puts to each actor."""
    import psutil  # Most actors are never inspected, so they need not import this.

    builder, loops, rank = _ReportBuilder(process), list(process.loops.values()), process.rank
    current = {loop: asyncio.current_task(loop.resources.loop) for loop in loops}
    calls = [*builder.constructor(), *(call for loop in loops for call in builder.calls_on(loop))]
    held = {call.group for call in calls if call.state == HOLDING}
    return ActorReport(
        "stopping" if process.is_stopping else "running" if process.listener.hubs else "starting",
        psutil.Process().memory_info().rss,
        process.spec.limits,
        [loop.resources.hub.name for loop in loops],
        rank.number if rank else None,
        [ref.id for ref in rank.others] if rank else [],
        calls,
        _blocked({loop: task for loop, task in current.items() if loop.resources.group in held}),
        builder.finder.awaited,
        builder.finder.relays,
        builder.host._count_keys() if builder.host else None,
    )


def _blocked(current: Mapping[ActorLoop, asyncio.Task[Any] | None]) -> list[str | None]:
    """Return the groups of those loops that are still running the same task after `_BLOCKED_SECONDS`.

    The loop must also have failed to run a callback that is posted here. Neither test is enough alone: a loop that is
    only busy can be late with a callback, or can have resumed the same task.
    """
    pings = {loop: concurrent.futures.Future[None]() for loop in current}
    for loop, ping in pings.items():
        service.post(loop.resources.loop, service.resolve, ping, None)
    concurrent.futures.wait(pings.values(), _BLOCKED_SECONDS)
    late = [loop for loop, ping in pings.items() if not ping.done()]
    return [loop.resources.group for loop in late if asyncio.current_task(loop.resources.loop) is current[loop]]


def method_name(process: ActorProcess, node: str) -> str:
    """Turn a node's name in its graph, such as `Model.embed#2`, into its method's name."""
    return f"{process.spec.name}.{node.rpartition('.')[2].partition('#')[0]}"


def _frame(file: str, line: int | None, function: str) -> Frame:
    return Frame(file, line or 0, function, linecache.getline(file, line or 0).strip())


def _is_ours(frame: FrameType) -> bool:
    return package_of(frame) == "asyncdag"


class _ReportBuilder:
    """Makes the `CallReport`s of one inspection."""

    def __init__(self, process: ActorProcess) -> None:
        self.finder = WaitFinder()
        self._process = process
        instances = [loop.resources.actor.instance for loop in list(process.loops.values())]
        self.host: HostsKeys | None = next((one for one in instances if issubclass(type(one), HostsKeys)), None)  # type: ignore[assignment]
        self._key_uses = self.host._key_uses() if self.host else {}
        self._locations: dict[object, _Location] = {}
        """Calls that are at the same place share their `Frame`s, which are then made and pickled only once."""
        self._self_calls: dict[Activity | None, list[CallKey]] = {}
        """For each call, the keys of the items that it has given to batch methods on `self`, if those are running."""
        for loop in list(process.loops.values()):
            for batch in loop.batchers.running():
                for item in batch.items.values():
                    if isinstance(item.call, SelfCall):
                        self._self_calls.setdefault(item.context.get(CURRENT), []).append(self._key(batch))

    def _key(self, thing: object) -> CallKey:
        """Return a key for something that is not part of an attempt."""
        return int(self._process.incarnation[:15], 16), id(thing)

    def constructor(self) -> Iterator[CallReport]:
        """Yield the actor's `__init__`, if that is running."""
        if (thread := self._process.constructing_thread) is not None:
            # The frames before the first one of ours are the backend's.
            frames = list(itertools.dropwhile(lambda frame: not _is_ours(frame), thread_frames(thread)))
            name = f"{self._process.spec.name}.__init__"
            yield CallReport(self._key(self._process), name, None, HOLDING, None, "", *self._locate(frames))

    def calls_on(self, loop: ActorLoop) -> Iterator[CallReport]:
        listed: set[object] = {None}  # The tasks that have been reported.
        for partition in list(loop.partitions.values()):
            for runner in partition.runners.values():
                for one in unfinished(runner):
                    listed.add(one.activity and one.activity.task)
                    yield self._call(runner.node, one)
        for receiver in list(loop.resources.hub.ports.values()):
            for served in receiver.served_calls() if isinstance(receiver, ServesCalls) else ():
                listed.add(served.code)
                yield self._served(loop, served)
        for batch in loop.batchers.running():
            if (task := batch.task) and any(isinstance(item.call, SelfCall) for item in batch.items.values()):
                listed.add(task)
                yield self._task(loop, task, self._key(batch), batch.name, batch)._replace(holds=_held_by(batch))
        if starting := loop.starting:
            listed.add(starting)
            yield self._task(loop, starting, self._key(starting), f"{self._process.spec.name}.lifespan")
        if (other := asyncio.current_task(loop.resources.loop)) and other not in listed:
            found = self._task(loop, other, self._key(other), f"a task of {self._process.spec.name}")
            if found.state == HOLDING and found.place:
                yield found

    def _call(self, node: BoundNode, one: Unfinished) -> CallReport:
        snapshot, call, activity, frames = one
        found = CallReport(
            (snapshot.deployment, snapshot.attempt_id),
            method_name(self._process, node.name),
            node.resources.group,
            snapshot.state,
            peer=node.partition.link.peer,
            node=snapshot.node,
            rank=snapshot.rank,
        )
        if call is None or activity is None:
            return found
        is_relay = self._process.rank is not None and snapshot.rank is None and call.holds_slot
        stack, place = self._locate(frames)
        found = found._replace(
            state=WITH_RANKS if is_relay else snapshot.state,
            age=perf_counter() - call._queued,
            stack=stack,
            place=place,
            waits=self._waits(activity.task, activity),
            step=parent.id if stack and (parent := activity.as_parent()) else "",
            holds=_held_by(activity),
            needs=_needed_by(activity),
        )
        if (use := self._key_uses.get(call)) is None:
            return found
        found, lock = found._replace(actor_key=use.key), Slots(use.lock, 1)
        return found._replace(holds=lock) if use.is_holder else found._replace(needs=lock)

    def _served(self, loop: ActorLoop, served: ServedCall) -> CallReport:
        key, method, state, peer, since, code = served
        found = CallReport(key, method, loop.resources.group, state)
        if isinstance(code, asyncio.Task):
            found = self._task(loop, code, key, method)
        elif inspect.isfunction(code):
            place = _frame(code.__code__.co_filename, code.__code__.co_firstlineno, code.__name__)
            found = found._replace(stack=(place,), place=place)
        return found._replace(age=since and perf_counter() - since, peer=peer)

    def _task(
        self, loop: ActorLoop, task: asyncio.Task[Any], key: CallKey, name: str, activity: Activity | None = None
    ) -> CallReport:
        """Describe a task that runs the user's code, but is not a node's."""
        running = running_frames(task, loop.resources.thread)
        frames = running or suspended_frames(task.get_coro())
        state, waits = HOLDING if running else "running", self._waits(task, activity)
        return CallReport(key, name, loop.resources.group, state, None, "", *self._locate(frames), waits)

    def _waits(self, task: asyncio.Task[Any] | None, activity: Activity | None) -> Waits:
        if task is None:
            return Waits()
        waits = self.finder.waits_of(task, activity)
        if activity and (batches := self._self_calls.get(activity)):
            return waits._replace(started=[*waits.started, *batches])
        return waits

    def _locate(self, frames: Sequence[FrameType]) -> _Location:
        if (key := tuple([(id(frame.f_code), frame.f_lasti) for frame in frames])) not in self._locations:
            frames = list(itertools.dropwhile(lambda frame: place_in([frame]) is None, frames))
            stack = tuple([_frame(one.f_code.co_filename, one.f_lineno, one.f_code.co_name) for one in frames])
            self._locations[key] = stack, _frame(*place) if (place := place_in(frames)) else None
        return self._locations[key]


def _held_by(activity: Activity) -> Slots | None:
    # A call of a batch method holds a place in the next batch instead, and such a place cannot cause a deadlock.
    return _slots(activity, activity.limiter) if activity.holds_slot and activity.waiting != "its batch" else None


def _needed_by(activity: Activity) -> Slots | None:
    """Return the slots that a call, or the batch that it is to join, is waiting for, if none of them is free."""
    limiter = {"a slot": activity.limiter, "its batch": activity.resources.limiter}.get(activity.waiting)
    return _slots(activity, limiter) if limiter is not None and limiter.free <= 0 else None


def _slots(activity: Activity, limiter: Limiter) -> Slots:
    return Slots(id(limiter), activity.resources.limit if limiter is activity.resources.limiter else 1)
