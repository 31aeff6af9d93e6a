"""The public interface to shared state: `open_state`, `current_state`, and the `State` and `Proxy` that they give."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import AsyncIterator, Callable, Coroutine
from dataclasses import dataclass
from typing import Any

from .._engine.execution import current_parent
from .._engine.recorder import refuse_in_a_run
from .._engine.scopes import Scopes, current_scope
from .._errors import ScopeClosedError
from .._interfaces import SessionStarter
from .._parts import parts
from .._runtime.context import CURRENT, OPEN_SCOPE
from .._transport import service
from .._transport.hub import Hubs, current_hub
from .._wire.contexts import ScopeName
from .._wire.failures import Failure, unreadable, unsendable
from .._wire.payloads import own
from .._wire.values import decode, encode
from .client import Clients
from .effects import call_once
from .request import scope_closed
from .state_service import StateService


async def _request(scope: ScopeName, number: int, name: str, method: str, /, *args: Any, **kwargs: Any) -> Any:
    """Call a method of the remote object `number`, or of the scope itself if `number` is 0, and return the result."""
    if scope.owner == service.PROCESS and scope.number not in parts[Scopes].broken:
        raise scope_closed()
    if Hubs not in parts:
        parts[SessionStarter].ensure()
    try:
        arguments = own(encode((args, kwargs), True))
    except Exception as error:
        raise unsendable(f"An argument of {name}.{method}", error) from error
    parent, call = current_parent(), (number, name, method, arguments)
    if parent is not None and (parent.retriers or parent.batch_items):
        reply = await call_once(parent, scope, call)
    else:
        reply = await current_hub().resident(Clients)[scope.owner].request(scope, None, call, CURRENT.get())
    if not reply.succeeded:
        raise Failure.unpack(reply.payload).error()
    try:
        return decode(reply.payload)
    except Exception as error:
        raise unreadable(f"The result of {name}.{method}", error) from error


@dataclass(frozen=True, repr=False)
class Proxy:
    """A reference to a remote object, as returned by `State.create` and `State.get`.

    `await proxy.method(...)` calls a public method of the object with copies of the arguments, and gives a copy of the
    result. A proxy can be pickled, so it can be an argument or the result of a node.

    - A `def` method is atomic. Keep it short, because all other remote objects wait for it.
    - An `async def` method may wait, and other calls run meanwhile.
    - A method's exception is raised in its caller alone. What the method had changed stays changed.
    - If a node is retried and repeats a call, it gets the recorded result or exception, and the method does not run
      again.

    A call that is cancelled takes effect at most once, and not at all if it was waiting for its guard.

    A call raises `KeyError` if the object has been destroyed or its scope has closed. It raises `RecoveryFailed` if the
    object could not be rebuilt after the state actor died, or if a retried node repeats the call with other arguments.

    Example:
        ```python
        import asyncdag


        class Worker(asyncdag.Actor):
            async def note(self, names, name):
                await names.append(name)


        async with asyncdag.open_state() as state:
            names = await state.create("names", list)
            await Worker.remote().note(names, "ada")
            print(await names.copy())
        ```

        ```text
        ['ada']
        ```
    """

    _scope: ScopeName
    _number: int
    _name: str

    def __getattr__(self, method: str) -> Callable[..., Coroutine[Any, Any, Any]]:
        if method.startswith("_"):
            raise AttributeError(f"{method!r} is private, so a proxy cannot reach it.")
        return functools.partial(_request, self._scope, self._number, self._name, method)

    def __repr__(self) -> str:
        return f"<remote object {self._name!r}>"


@dataclass(frozen=True, repr=False)
class State:
    """The remote objects of one scope, by name. `open_state` and `current_state` give one.

    A remote object is a plain Python object that is held by the state actor, which starts on first use. Executions that
    share a scope can call the same objects, through a `Proxy`.

    Closing the scope frees its objects. From then on its calls, including those that are waiting, raise an
    `asyncdag.Error` that is also a `KeyError`.
    """

    _scope: ScopeName

    def __repr__(self) -> str:
        return f"<scope {self._scope.owner}-{self._scope.number}>"

    def __reduce__(self) -> tuple[object, ...]:
        if self._scope.owner == service.PROCESS and self._scope.number in parts[Scopes].broken:
            parts[SessionStarter].ensure()
            # The process that unpickles this may have no link over which to ask for the state actor to be started.
            parts[StateService].start_state_actor()
        return State, (self._scope,)

    async def create(
        self, name: str, cls: Callable[..., object], /, *args: Any, exist_ok: bool = False, **kwargs: Any
    ) -> Any:
        """Create a remote object, by calling `cls(*args, **kwargs)` in the state actor.

        If the state actor dies, the object is rebuilt with the contents that it had. For that, the object must pickle,
        have no `async def` methods, and keep its state in itself, not in globals or class attributes. The calls of an
        object that cannot be rebuilt raise `RecoveryFailed`.

        If this call is cancelled, the object may or may not have been created.

        Args:
            name: The object's name in this scope.
            cls: The object's class, or another callable that makes the object. If it raises, so does this call.
            *args: Positional arguments for `cls`.
            exist_ok: If the name is taken, return the object that has it, and do not call `cls`.
            **kwargs: Keyword arguments for `cls`.

        Returns:
            A `Proxy` for the object.

        Raises:
            ValueError: The name is taken, and `exist_ok` is false.
            TypeError: `name` is not a string.
            KeyError: The scope has closed.

        Example:
            ```python
            import asyncdag

            async with asyncdag.open_state() as state:
                await state.create("limits", dict, rows=10)
                limits = await state.create("limits", dict, rows=99, exist_ok=True)
                print(await limits.get("rows"))
            ```

            ```text
            10
            ```
        """
        return await self._proxy("create", name, cls, exist_ok, *args, **kwargs)

    async def get(self, name: str) -> Any:
        """Find the remote object that has this name. Cancelling the call has no effect on the object.

        Args:
            name: The name that was given to `create`.

        Returns:
            A `Proxy` for the object.

        Raises:
            KeyError: No object has this name, or the scope has closed.
            RecoveryFailed: The state actor died, and the object could not be rebuilt.

        Example:
            ```python
            import asyncdag

            async with asyncdag.open_state() as state:
                await state.create("queue", list, ["first", "second"])
                queue = await state.get("queue")
                print(await queue.pop(0))
            ```

            ```text
            first
            ```
        """
        return await self._proxy("get", name)

    async def destroy(self, name: str) -> None:
        """Destroy a remote object, and free its name.

        The object's waiting calls, and later calls through its proxies, raise `KeyError`. If this call is cancelled,
        the object may or may not have been destroyed.

        Args:
            name: The name that was given to `create`.

        Raises:
            KeyError: No object has this name, or the scope has closed.

        Example:
            ```python
            import asyncdag

            async with asyncdag.open_state() as state:
                queue = await state.create("queue", list)
                await state.destroy("queue")
                try:
                    await queue.append(1)
                except KeyError as error:
                    print(error.args[0])
            ```

            ```text
            The remote object 'queue' has been destroyed.
            ```
        """
        await self._manage("destroy", _checked(name))

    async def _proxy(self, method: str, name: str, /, *args: Any, **kwargs: Any) -> Proxy:
        scope, number = await self._manage(method, _checked(name), *args, **kwargs)
        return Proxy(ScopeName(scope.owner, scope.number), number, name)

    async def _manage(self, method: str, name: str, /, *args: Any, **kwargs: Any) -> tuple[ScopeName, int]:
        """Send `create`, `get` or `destroy`. Return the scope that answered, and the object's number.

        Work that was started by a task which has outlived its call has an outer scope: the scope of that call. The
        outer scope is used for as long as it is open.
        """
        outer, closed = self._scope.outer, parts[Scopes].known_closed
        if outer is not None and outer.identity not in closed:
            try:
                return outer, await _request(outer, 0, name, method, *args, **kwargs)
            except ScopeClosedError:
                closed.append(outer.identity)
        return self._scope, await _request(self._scope, 0, name, method, *args, **kwargs)


def _checked(name: object) -> str:
    if not isinstance(name, str):
        raise TypeError(f"A remote object's name must be a str, not {type(name).__name__}.")
    # Make a plain `str`, even from a subclass such as a `StrEnum`.
    return "".join(name)


def current_state() -> State:
    """Return the current scope, in which remote objects are created and found by name.

    Inside `async with open_state()`, this is the block's scope. Otherwise it is the scope of the running node or
    awaiting function, which is the first of these that applies:

    - the scope of the `open_state` block in which the execution was begun;
    - the scope of the node that began the execution, itself or in a task that it started;
    - one scope for the whole of a `graph.map`, which closes when the map ends;
    - a scope of the execution's own, which closes when the execution ends.

    A direct call counts as an execution.

    Returns:
        A `State`, with the methods `create`, `get` and `destroy`.

    Raises:
        RuntimeError: There is no scope here. A batch method, for example, has none.

    Example:
        ```python
        import asyncdag


        class Seen:
            def __init__(self):
                self.urls = set()

            def add(self, url):
                is_new = url not in self.urls
                self.urls.add(url)
                return is_new


        class Crawler(asyncdag.Actor):
            async def visit(self, url):
                seen = await asyncdag.current_state().create("seen", Seen, exist_ok=True)
                return await seen.add(url)


        crawler = Crawler.remote()
        async with asyncdag.compile(lambda url: crawler.visit.bind(url)) as graph:
            print(sum([is_new async for is_new in graph.map(["/a", "/b", "/a"])]))
        ```

        ```text
        2
        ```
    """
    refuse_in_a_run("asyncdag.current_state() was called")
    scope = current_scope()
    if scope is None:
        raise RuntimeError(
            "asyncdag.current_state() was called outside any scope. Call it in a node (a batch method has no scope), "
            "or inside `async with asyncdag.open_state()`."
        )
    return State(scope)


@contextlib.asynccontextmanager
async def open_state() -> AsyncIterator[State]:
    """Open a scope whose remote objects are shared by an `async with` block and the executions begun in it.

    Direct calls count as executions. Leaving the block, whether normally, by an exception or by cancellation, closes
    the scope and frees its objects, without waiting for the executions. From then on the scope's calls, including those
    that are waiting, raise an `asyncdag.Error` that is also a `KeyError`.

    Yields:
        The scope's `State`. `current_state()` gives the same scope in the block and in the executions' nodes.

    Example:
        ```python
        import asyncdag


        class Tickets:
            def __init__(self):
                self.issued = 0

            def issue(self):
                self.issued += 1
                return self.issued


        class Clerk(asyncdag.Actor):
            async def serve(self):
                tickets = await asyncdag.current_state().get("tickets")
                return await tickets.issue()


        clerk = Clerk.remote()
        async with asyncdag.open_state() as state:
            await state.create("tickets", Tickets)
            print(await clerk.serve(), await clerk.serve())
        ```

        ```text
        1 2
        ```
    """
    refuse_in_a_run("asyncdag.open_state() was called")
    scope = ScopeName(service.PROCESS, parts[Scopes].open())
    outer = OPEN_SCOPE.get()
    OPEN_SCOPE.set(scope)
    try:
        yield State(scope)
    finally:
        parts[Scopes].close(scope.number)
        # `reset` would raise if the block is left in another context than it was entered in, as a pytest fixture's is.
        OPEN_SCOPE.set(outer)
