"""`Scope`, which runs the requests of one scope in the state actor: deduplication, guards and `async def` methods."""

from __future__ import annotations

import asyncio
import functools
import inspect
from collections.abc import Callable, Coroutine, Generator, Hashable
from typing import Any

from .._errors import BrokenStateError, LinkLostError, RecoveryFailed
from .._runtime.context import is_destruction
from .answers import Answer
from .equality import same
from .guards import guard_of
from .journal import Ledger
from .remote_object import RemoteObject
from .request import REGISTER_BATCH, Replies, Request, scope_closed
from .scope_data import ScopeData, destroyed, failed, read_arguments, succeeded
from .waiters import GuardWaiters


class Scope:
    """Runs calls on one scope's objects, and keeps the calls that have not finished.

    Everything that must survive the state actor is in `data`. Unfinished calls are not rebuilt: their callers send
    them again to the next incarnation.
    """

    def __init__(self, data: ScopeData, replies: Replies) -> None:
        self.data = data
        self.broken = False
        """Whether an execution of the scope has failed or been cancelled, so that no call may wait at a barrier."""
        self._replies = replies
        self._unfinished: dict[Hashable, Request] = {}
        """By idempotency key: the calls that are waiting for a guard, or are running as tasks."""
        self._unfinished_in: dict[Ledger, dict[Request, None]] = {}
        """The unfinished calls in each ledger, as an ordered set."""
        self._waiters: dict[int, GuardWaiters] = {}
        """By object number: the calls that are waiting for a guard."""

    def serve(self, request: Request) -> Request:
        """Run a request, or answer it from the record if it repeats a finished call.

        Return the request whose answer the caller will get. That is `request` itself, unless it repeats an `async def`
        call that is still running. The running call is then redirected to the new caller, and returned.
        """
        answers, origin = self.data.answers, request.origin
        if origin is not None and not answers.admits(origin):
            self._refuse(request, _taken_over(request))
            return request
        entry, earlier = answers.entries.get(request.key), self._unfinished.get(request.key)
        first = entry or earlier
        if first is not None and not same(first.arguments, request.arguments):
            self._refuse(request, _differs(request))
            return request
        if earlier is not None:
            if earlier.sender != request.sender:
                self._replies.answer(earlier, failed(_taken_over(earlier), earlier.what))
            if earlier.task is not None:
                earlier.link, earlier.sender = request.link, request.sender
                self._replies.tell_waiting(earlier)
                return earlier
            self._settle(earlier)
        elif entry is not None and entry.answer is not None:
            self._reply(request, entry.answer)
            return request
        try:
            if request.object:
                self._call(request, self.data.numbered(request.object, request.name))
            else:
                self._finish(request, Answer(True, self._manage(request)))
        except BaseException as error:
            self._finish(request, failed(error, request.what))
        return request

    def _manage(self, request: Request) -> int | None:
        """Run a call on the scope itself. For `create` and `get`, return the object's number."""
        # A registration has nothing to run. Its only purpose is that `_finish` remembers its arguments.
        if request.method == REGISTER_BATCH:
            return None
        if request.method == "create":
            (cls, exist_ok, *args), kwargs = read_arguments(request.arguments, request.what)
            remote = self.data.create(request.name, cls, tuple(args), kwargs, exist_ok)
        else:
            remote = self.data.named(request.name)
        if request.method != "destroy":
            remote.check()
            return remote.number
        self.data.destroy(remote)
        self._end_all(lambda other: other.object == remote.number, destroyed(remote.name))
        self._waiters.pop(remote.number, None)
        return None

    def _call(self, request: Request, remote: RemoteObject) -> None:
        method = getattr(remote.instance, request.method, None)
        if not callable(method):
            raise AttributeError(f"The remote object {remote.name!r} has no method {request.method!r}.")
        guard = request.guard = guard_of(method)
        if guard is None:
            self._run(request, remote)
        else:
            self._note_begun(request)
            request.values = read_arguments(request.arguments, request.what)
            if guard.prepare and not (prepared := self.data.call(remote, guard.prepare, request.arguments)).succeeded:
                self._finish(request, prepared)
            elif not self._try(request, remote):
                self._park(request)
                # Without `prepare` the object has not changed, so the other waiters need no new test.
                if not guard.prepare:
                    return
        if remote.number in self._waiters:
            self._retest_guards(remote)

    def _note_begun(self, request: Request) -> None:
        """Remember the arguments of a call that may not finish, so that a repeat with other arguments is refused."""
        answers, origin = self.data.answers, request.origin
        if origin is not None and ((entry := answers.entries.get(request.key)) is None or entry.origin != origin):
            answers.remember(request.key, request.ledger, request.arguments, None, origin)

    def _leave_unfinished(self, request: Request) -> None:
        self._unfinished[request.key] = request
        if request.ledger:
            self._unfinished_in.setdefault(request.ledger, {})[request] = None
        self._replies.tell_waiting(request)

    def _holds(self, request: Request, remote: RemoteObject) -> bool:
        guard = request.guard
        return guard is None or self.data.test(remote, request.method, guard, request.arguments, request.values)

    def _try(self, request: Request, remote: RemoteObject) -> bool:
        """Run a call if its guard is true, or fail it if the guard raises. Return `False` if the call must wait."""
        try:
            if not self._holds(request, remote):
                return False
        except BaseException as error:
            self._refuse(request, error, f"the guard of {request.what}")
        else:
            self._run(request, remote)
        return True

    def _park(self, request: Request) -> None:
        """Make a call wait for its guard, unless the guard is a broken barrier."""
        assert request.guard is not None
        if request.guard.barrier and self.broken:
            self._refuse(request, _broken(request))
            return
        self._waiters.setdefault(request.object, GuardWaiters()).add(request)
        self._leave_unfinished(request)

    def _retest_guards(self, remote: RemoteObject) -> None:
        waiters = self._waiters.get(remote.number)
        if waiters is None:
            return
        waiters.retest(lambda request: self._try(request, remote))
        if waiters.is_empty:
            del self._waiters[remote.number]

    def _run(self, request: Request, remote: RemoteObject) -> None:
        """Run a `def` method to its end, or start a task for an `async def` method."""
        if not inspect.iscoroutinefunction(getattr(remote.instance, request.method)):
            self._finish(request, self.data.call(remote, request.method, request.arguments))
            return
        self._note_begun(request)
        self._leave_unfinished(request)
        coroutine = _NotifyingCoroutine(self._run_async(request, remote), lambda: self._retest_guards(remote))
        # Bypass the loop's task factory. An eager factory would start the call in the middle of `_retest_guards`.
        request.task = asyncio.Task(coroutine, name=request.what)
        request.task.add_done_callback(functools.partial(self._fail_if_never_started, request))

    def _fail_if_never_started(self, request: Request, task: asyncio.Task[None]) -> None:
        """Answer a call whose task the user's code cancelled before its first step, so that `_run_async` never ran."""
        if request.task is task and not request.over:
            request.task = None
            self._finish(request, failed(asyncio.CancelledError(), request.what))

    async def _run_async(self, request: Request, remote: RemoteObject) -> None:
        task = request.task
        try:
            # Test the guard again, since another call may have changed the object before this task started.
            if not self._holds(request, remote):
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
        """Remember a call's answer, and reply with it."""
        # Skip a retryable call whose ledger has been dropped, since nothing would ever remove its entry.
        if request.ledger or request.origin is None:
            self.data.answers.remember(request.key, request.ledger, request.arguments, answer, request.origin)
        self._reply(request, answer)

    def _refuse(self, request: Request, error: BaseException, what: str = "") -> None:
        """Reply with an error without remembering it, so that a repeat of the call is considered afresh."""
        self._reply(request, failed(error, what or request.what))

    def _reply(self, request: Request, answer: Answer) -> None:
        self._settle(request)
        self._replies.answer(request, answer)

    def _settle(self, request: Request) -> None:
        """Mark a request as over, remove it from the tables of unfinished calls, and cancel its task."""
        request.over = True
        if self._unfinished.get(request.key) is request:
            del self._unfinished[request.key]
            if in_ledger := self._unfinished_in.get(request.ledger):
                del in_ledger[request]
                if not in_ledger:
                    del self._unfinished_in[request.ledger]
            if waiters := self._waiters.get(request.object):
                waiters.discard(request)
        if request.task is not None:
            request.task.cancel()

    def withdraw(self, request: Request) -> None:
        """End a call whose caller has stopped waiting.

        An `async def` call that is cancelled part way may have had some of its effect, so an error is recorded for any
        repeat of it.
        """
        if request.task is not None and request.origin is not None:
            error = RecoveryFailed(f"An earlier attempt cancelled {request.what} part way, so it cannot be repeated.")
            self._finish(request, failed(error, request.what))
        self._settle(request)

    def _end_all(self, chosen: Callable[[Request], bool], error: Exception) -> None:
        for request in [request for request in self._unfinished.values() if chosen(request)]:
            self._refuse(request, error)

    def break_barriers(self) -> None:
        """Fail the calls that are waiting at a barrier, and any that would wait at one later."""
        self.broken = True
        for waiters in list(self._waiters.values()):
            for request in waiters.all():
                if request.guard is not None and request.guard.barrier:
                    self._refuse(request, _broken(request))

    def ledger_dropped(self, ledger: Ledger) -> list[Request]:
        """Detach the unfinished calls from a ledger that has been dropped, and return them.

        Running calls continue. Calls that were waiting for a guard are removed without a reply, and the registry
        decides what becomes of them.
        """
        requests = list(self._unfinished_in.pop(ledger, ()))
        for request in requests:
            request.ledger = 0
            if request.task is None:
                self._settle(request)
        return requests

    def close(self) -> None:
        if self._unfinished:
            self._end_all(lambda _: True, scope_closed())
        self._waiters.clear()


def _differs(request: Request) -> RecoveryFailed:
    if not request.object and request.method == REGISTER_BATCH:
        return RecoveryFailed(
            "An item of this batch has been in another batch that called a remote object, so a retry would repeat "
            "the effect. Call the object from a node before or after the batch method."
        )
    return RecoveryFailed(f"A retried node called {request.what} with other arguments than its earlier attempt did.")


def _taken_over(request: Request) -> LinkLostError:
    return LinkLostError(f"A later attempt has taken over {request.what}.")


def _broken(request: Request) -> BrokenStateError:
    return BrokenStateError(
        f"{request.what} would wait for every execution of its scope, but one of them has failed or been cancelled."
    )


class _NotifyingCoroutine(Coroutine[object, None, None]):
    """Wraps a coroutine, and calls `after_resume` each time that the coroutine suspends or ends.

    An `async def` method can make a guard true between any two of its awaits, so guards are tested at each of them.
    """

    def __init__(self, coroutine: Coroutine[object, None, None], after_resume: Callable[[], None]) -> None:
        self._coroutine = coroutine
        self._after_resume = after_resume

    def send(self, value: None) -> object:
        try:
            return self._coroutine.send(value)
        finally:
            self._after_resume()

    def throw(self, *exc_info: Any) -> object:
        try:
            return self._coroutine.throw(*exc_info)
        finally:
            # Break the reference cycle: the exception's traceback leads to this frame.
            del exc_info
            self._after_resume()

    def close(self) -> None:
        self._coroutine.close()

    def __await__(self) -> Generator[Any, None, None]:
        return self._coroutine.__await__()
