"""Serving one scope's requests: repeats, guards and `async def` methods."""

from __future__ import annotations

import asyncio
import heapq
import inspect
import itertools
from collections import OrderedDict
from collections.abc import Callable, Coroutine, Generator, Hashable
from typing import Any, Protocol, TypeAlias

from .._actor.context import is_destruction
from .._codec.payloads import Payload
from .._errors import BrokenStateError, LinkLostError, RecoveryFailed, ScopeClosedError
from .._transport.links import Link
from .equality import same
from .guards import Guard, guard_of
from .stores import Answer, Remote, Store, destroyed, differs, failed, read_arguments, succeeded

Invocation: TypeAlias = tuple[int, str, str, int, Payload]
"""The last five fields of a `StateCall`."""


def scope_closed() -> ScopeClosedError:
    return ScopeClosedError(
        "This scope has been closed, and its remote objects with it. An execution's own scope ends with the "
        "execution; to keep objects for longer, run it inside `async with asyncdag.open_state()`."
    )


class Request:
    def __init__(
        self, link: Link, port: int, id: int, scope: int, ledger: int, key: Hashable, call: Invocation
    ) -> None:
        self.link = link
        self.sender = port, id
        self.scope = scope
        self.ledger = ledger
        self.key = self.sender if key is None else key
        self.object: int
        """0 for a call on the scope itself."""
        self.object, self.name, self.method, self.attempt, self.arguments = call
        self.over = False
        self.guard: Guard | None = None
        self.values: tuple[tuple[Any, ...], dict[str, Any]] = (), {}
        self.task: asyncio.Task[None] | None = None

    @property
    def likeness(self) -> Hashable:
        return self.method, self.arguments

    @property
    def what(self) -> str:
        return f"{self.name}.{self.method}" if self.object else f"{self.method}({self.name!r})"


class Replies(Protocol):
    def answer(self, request: Request, answer: Answer) -> None:
        """Send this once all of the scope's changes so far are in the journal."""

    def tell_waiting(self, request: Request) -> None: ...


class _Waiters:
    """The calls that wait on one object's guards."""

    def __init__(self) -> None:
        self.alike: dict[Hashable, OrderedDict[Request, int]] = {}
        """By method and arguments, with their order of arrival. If the first must wait, so must the others."""
        self.ranked: list[tuple[int, int, Request]] = []
        self.arrivals = itertools.count()

    def add(self, request: Request) -> None:
        self.alike.setdefault(request.likeness, OrderedDict())[request] = next(self.arrivals)

    def discard(self, request: Request) -> None:
        if group := self.alike.get(request.likeness):
            group.pop(request, None)
            if not group:
                del self.alike[request.likeness]

    def first(self, likeness: Hashable) -> tuple[int, Request]:
        request, arrival = next(iter(self.alike[likeness].items()))
        return arrival, request

    def all(self) -> list[Request]:
        plain = [request for group in self.alike.values() for request in group]
        return [*plain, *(request for _, _, request in self.ranked if not request.over)]


class Scope:
    def __init__(self, store: Store, replies: Replies) -> None:
        self.store = store
        self.broken = False
        self._replies = replies
        self._unfinished: dict[Hashable, Request] = {}
        self._waiters: dict[int, _Waiters] = {}

    def serve(self, request: Request) -> Request:
        """Start on a request. Return the one that stands for it: an earlier one, if that is still running."""
        if earlier := self._unfinished.get(request.key):
            if request.attempt < earlier.attempt:  # from a replaced replica, which has yet to hear of that
                self._refuse(request, LinkLostError(f"A later attempt has taken over {request.what}."))
                return request
            if earlier.task is None:
                self.withdraw(earlier)
            elif same(earlier.arguments, request.arguments):
                earlier.link, earlier.sender, earlier.attempt = request.link, request.sender, request.attempt
                self._replies.tell_waiting(earlier)
                return earlier
            else:
                self._refuse(request, differs(request.what))
                return request
        if (answer := self.store.recall(request.key, request.arguments, request.what)) is not None:
            self._reply(request, answer)
            return request
        try:
            if request.object:
                self._call(request, self.store.numbered(request.object, request.name))
            else:
                self._finish(request, Answer(True, self._manage(request)))
        except BaseException as error:
            self._finish(request, failed(error, request.what))
        return request

    def _manage(self, request: Request) -> int | None:
        if request.method == "create":
            (cls, exist_ok, *args), kwargs = read_arguments(request.arguments, request.what)
            remote = self.store.create(request.name, cls, tuple(args), kwargs, exist_ok)
        else:
            remote = self.store.named(request.name)
        if request.method != "destroy":
            remote.check()
            return remote.number
        self.store.destroy(remote)
        self._end_all(lambda other: other.object == remote.number, destroyed(remote.name))
        self._waiters.pop(remote.number, None)
        return None

    def _call(self, request: Request, remote: Remote) -> None:
        method = getattr(remote.instance, request.method, None)
        if not callable(method):
            raise AttributeError(f"The remote object {remote.name!r} has no method {request.method!r}.")
        guard = request.guard = guard_of(method)
        if guard is None:
            self._run(request, remote)
        else:
            request.values = read_arguments(request.arguments, request.what)
            if guard.prepare and not (prepared := self.store.call(remote, guard.prepare, request.arguments)).succeeded:
                self._finish(request, prepared)
            elif not self._try(request, remote):
                self._park(request)
                if not guard.prepare:  # nothing has changed
                    return
        if remote.number in self._waiters:
            self._review(remote)

    def _holds(self, request: Request, remote: Remote) -> bool:
        args, kwargs = request.values
        return request.guard is None or bool(request.guard.holds(remote.instance, *args, **kwargs))

    def _try(self, request: Request, remote: Remote) -> bool:
        """Run a call if its guard holds. Return whether it waits no longer."""
        try:
            if not self._holds(request, remote):
                return False
        except BaseException as error:
            self._refuse(request, error, f"the guard of {request.what}")
        else:
            self._run(request, remote)
        return True

    def _park(self, request: Request) -> None:
        assert request.guard is not None
        if request.guard.barrier and self.broken:
            self._refuse(request, _broken(request))
            return
        waiters = self._waiters.setdefault(request.object, _Waiters())
        if request.guard.rank is None:
            waiters.add(request)
        else:
            rank = request.guard.rank(*request.values[0], **request.values[1])
            heapq.heappush(waiters.ranked, (rank, next(waiters.arrivals), request))
        self._unfinished[request.key] = request
        self._replies.tell_waiting(request)

    def _review(self, remote: Remote) -> None:
        waiters = self._waiters.get(remote.number)
        if waiters is None:
            return
        ranked = waiters.ranked
        while ranked and (ranked[0][2].over or self._try(ranked[0][2], remote)):
            heapq.heappop(ranked)
        progress = True
        while progress:
            progress = False
            firsts = sorted(map(waiters.first, waiters.alike))
            while firsts:
                _, request = heapq.heappop(firsts)
                if self._try(request, remote):
                    waiters.discard(request)
                    progress = True
                    if request.likeness in waiters.alike:
                        heapq.heappush(firsts, waiters.first(request.likeness))
        if not waiters.alike and not ranked:
            del self._waiters[remote.number]

    def _run(self, request: Request, remote: Remote) -> None:
        if not inspect.iscoroutinefunction(getattr(remote.instance, request.method)):
            self._finish(request, self.store.call(remote, request.method, request.arguments))
            return
        self._unfinished[request.key] = request
        self._replies.tell_waiting(request)
        coroutine = _Stepwise(self._run_async(request, remote), lambda: self._review(remote))
        request.task = asyncio.create_task(coroutine, name=request.what)

    async def _run_async(self, request: Request, remote: Remote) -> None:
        task = request.task
        try:
            if not self._holds(request, remote):  # another call came between the guard and this task
                request.task = None
                self._park(request)
                return
            args, kwargs = read_arguments(request.arguments, request.what)
            answer = succeeded(await getattr(remote.instance, request.method)(*args, **kwargs), request.what)
        except BaseException as error:
            if is_destruction(error, task):
                raise
            answer = failed(error, request.what)
        if not request.over:
            request.task = None
            self._finish(request, answer)

    def _finish(self, request: Request, answer: Answer) -> None:
        self.store.remember(request.key, request.ledger, request.arguments, answer)
        self._reply(request, answer)

    def _refuse(self, request: Request, error: BaseException, what: str = "") -> None:
        """Answer with an error that is not worth remembering, as the call had no effect."""
        self._reply(request, failed(error, what or request.what))

    def _reply(self, request: Request, answer: Answer) -> None:
        self._settle(request)
        self._replies.answer(request, answer)

    def _settle(self, request: Request) -> None:
        request.over = True
        if self._unfinished.get(request.key) is request:
            del self._unfinished[request.key]
            if waiters := self._waiters.get(request.object):
                waiters.discard(request)
        if request.task is not None:
            request.task.cancel()

    def withdraw(self, request: Request) -> None:
        if request.task is not None and request.key != request.sender:
            error = RecoveryFailed(f"An earlier attempt cancelled {request.what} part way, so it cannot be repeated.")
            self._finish(request, failed(error, request.what))
        self._settle(request)

    def _end_all(self, chosen: Callable[[Request], bool], error: Exception) -> None:
        for request in [request for request in self._unfinished.values() if chosen(request)]:
            self._refuse(request, error)

    def break_barriers(self) -> None:
        self.broken = True
        for waiters in list(self._waiters.values()):
            for request in waiters.all():
                if request.guard is not None and request.guard.barrier:
                    self._refuse(request, _broken(request))

    def close_ledger(self, ledger: int, running: list[Request]) -> None:
        for request in running:
            if not request.over:
                self._refuse(request, scope_closed())
        self.store.close_ledger(ledger)

    def close(self) -> None:
        if self._unfinished:
            self._end_all(lambda _: True, scope_closed())
        self._waiters.clear()


def _broken(request: Request) -> BrokenStateError:
    return BrokenStateError(
        f"{request.what} would wait for every execution of its scope, but one of them has failed or been cancelled."
    )


class _Stepwise(Coroutine[object, None, None]):
    """Calls `stepped` after each step of a coroutine, since any of them may have opened a guard."""

    def __init__(self, coroutine: Coroutine[object, None, None], stepped: Callable[[], None]) -> None:
        self._coroutine = coroutine
        self._stepped = stepped

    def send(self, value: None) -> object:
        try:
            return self._coroutine.send(value)
        finally:
            self._stepped()

    def throw(self, *exc_info: Any) -> object:
        try:
            return self._coroutine.throw(*exc_info)
        finally:
            self._stepped()

    def close(self) -> None:
        self._coroutine.close()

    def __await__(self) -> Generator[Any, None, None]:
        return self._coroutine.__await__()
