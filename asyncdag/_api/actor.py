"""`Actor`, the base class of users' actor classes, and `Launcher`, which starts an actor through the backend."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any, ClassVar, Generic, ParamSpec, Self, TypeVar, overload

from .._engine.deployments.endpoint import Endpoints
from .._engine.execution import name_after_parent
from .._engine.identity import Identity
from .._engine.recorder import refuse_in_a_run
from .._interfaces import ActorConfig, ActorRef
from .._parts import parts
from .._plan.batch_member import wrap_batch_methods
from .._plan.callables import signature_of
from .._plan.digests import digest_work_later
from .._plan.specs import ActorSpec, describe_class
from .._transport import settings
from .._wire.failures import unsendable
from .._wire.payloads import size_of
from .._wire.values import capture
from .._worker.arguments import split_references
from .batch_calls import call_on_self
from .handles import Handle, handle_for
from .inventory import current_inventory

if TYPE_CHECKING:
    from .typed_methods import Reference

A = TypeVar("A")
P = ParamSpec("P")

_MAX_DIGESTED = 1 << 18
_MAX_SHORT = 1000
_DEFAULT_LIMIT = 1000
_MAX_GROUP_NAME = 64


def check_count(name: str, value: object, least: int = 1) -> int:
    """Return `value` if it is an integer of at least `least`. Otherwise raise an error that calls it `name`."""
    if not isinstance(value, int) or isinstance(value, bool):
        raise TypeError(f"{name} must be a whole number, not {value!r}.")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}.")
    return value


def _limits(options: Mapping[str, Any]) -> dict[str | None, int]:
    """Check an actor's concurrency options, and return each loop's limit by group. The default loop's key is `None`."""
    if options.get("max_pending_calls", -1) != -1:
        raise ValueError("max_pending_calls would refuse asyncdag's own calls. Use compile(max_in_flight=...).")
    groups = options.get("concurrency_groups") or {}
    if not isinstance(groups, Mapping):
        raise TypeError(f"concurrency_groups must map names to limits, as in {{'compute': 1}}, not {groups!r}.")
    limits: dict[str | None, int] = {
        None: check_count("max_concurrency", options.get("max_concurrency", _DEFAULT_LIMIT))
    }
    for name, limit in groups.items():
        if not isinstance(name, str) or not 0 < len(name) <= _MAX_GROUP_NAME:
            raise ValueError(f"A concurrency group's name must be 1 to {_MAX_GROUP_NAME} characters, not {name!r}.")
        limits[name] = check_count(f"The limit of concurrency group {name!r}", limit)
    return limits


class Launcher(Generic[P, A]):
    """An actor class with extra options, as `Actor.options` returns it. Call `remote` to start an actor."""

    def __init__(self, cls: Callable[P, A], options: Mapping[str, Any]) -> None:
        self._cls: Any = cls
        self._options = options
        self._limits = _limits(options)

    def options(self, **options: Any) -> Launcher[P, A]:
        """Return a new launcher with these options added to the present ones, as `Actor.options` does."""
        return Launcher(self._cls, {**self._options, **options})

    @overload
    def remote(self, /, *args: P.args, **kwargs: P.kwargs) -> A: ...
    @overload
    def remote(self, first: Reference, /, *args: Any, **kwargs: Any) -> A: ...
    @overload
    def remote(self, first: Any, second: Reference, /, *args: Any, **kwargs: Any) -> A: ...
    def remote(self, /, *args: Any, **kwargs: Any) -> A:
        """Start an actor with these options, and return its handle without waiting. `Actor.remote` has the details."""
        config, options = self._prepare(args, kwargs)
        ref = current_inventory().backend.spawn(config, options)
        return handle_of_new(ref, config.spec, options, identity_of(config, args, kwargs))  # type: ignore[return-value]

    def _prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[ActorConfig, dict[str, Any]]:
        """Check and pickle the arguments of `__init__`. Return the actor's configuration, and the backend's options.

        The concurrency options are left out of the backend's, because each loop enforces its own limit.
        """
        cls = self._cls
        refuse_in_a_run(f"The actor {cls.__name__} was started")
        try:
            signature_of(cls, follow_wrapped=False).bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{cls.__name__}.__init__: {error}") from None
        options = {k: v for k, v in self._options.items() if k not in ("concurrency_groups", "max_concurrency")}
        spec = describe_class(cls, self._limits, restarts=bool(options.get("max_restarts")))
        args, kwargs, references = split_references(args, kwargs, current_inventory().backend.reference_type)
        try:
            recipe = capture((cls, args, kwargs))
        except Exception as error:
            raise unsendable(f"The class {cls.__name__}, or an argument of its __init__,", error) from error
        return ActorConfig(spec, recipe, settings.exported(), handle_for, references), options


def identity_of(config: ActorConfig, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Identity:
    """Return the identity of an actor that has no name: its class, and the arguments of its `__init__`."""
    name = config.spec.name
    if size_of(config.recipe) > _MAX_DIGESTED:  # A snapshot of them all would slow the start, and take much memory.
        args, kwargs = tuple(map(_if_short, args)), {key: _if_short(value) for key, value in kwargs.items()}
    arguments = digest_work_later(args, kwargs)
    return Identity(lambda: f"{name} {arguments()}")


def _if_short(value: Any) -> object:
    is_short = type(value) in (bool, int, float) or (type(value) is str and len(value) <= _MAX_SHORT)
    return value if is_short else None


def handle_of_new(ref: ActorRef, asked: ActorSpec, options: Mapping[str, Any], unnamed: Identity) -> Handle:
    """Return the handle for a reference that the backend's `spawn` has returned.

    A strong reference is to a new actor, which joins the inventory unless it is detached. A weak reference is to an
    existing actor that `get_if_exists` found, which must match the spec that was `asked` for. `unnamed` is the
    actor's identity if it has no name.
    """
    if ref.is_weak and (difference := asked.difference(ref.spec())):
        raise ValueError(
            f"get_if_exists asked for {asked.kind()} under the name {options['name']!r}, which is taken, and "
            f"{difference}. Choose another name, or stop that actor first."
        )
    endpoint = parts[Endpoints].of(ref)
    endpoint.identity = Identity(f"named {name}") if (name := options.get("name")) else unnamed
    if not ref.is_weak:
        name_after_parent(endpoint)
    if not ref.is_weak and options.get("lifetime") != "detached":
        current_inventory().adopt(endpoint)
    return Handle(endpoint, made=not ref.is_weak)


def _launcher(cls: Callable[P, A]) -> Launcher[P, A]:
    return Launcher(cls, cls.__asyncdag_options__)  # type: ignore[attr-defined]


class Actor:
    """The base class of actors.

    `Model.remote(...)` starts an actor and returns a handle, on which every public method of the class can be called.
    `Model(...)` is still a plain object. The names `remote`, `options` and `lifespan` are reserved.

    An actor has a default loop, and one more loop and thread for each concurrency group. Each call is an `asyncio.Task`
    on one of those loops. A plain `def` method runs on its loop too, and holds the loop up until it returns, so give
    blocking work a group. A generator method, `async def` or plain `def`, gives a stream.

    Options are class keywords, or arguments of `options`. Subclasses inherit them, and a later value replaces an
    earlier one whole.

    - `max_concurrency`: how many calls run at once on the default loop. The default is 1000.
    - `concurrency_groups`: a name and such a limit for each further loop, as in `{"compute": 1}`.
    - `max_restarts`: how often the actor is restarted after its process dies. The default is 0, and -1 means always.
    - Ray's other actor options, such as `name`, `get_if_exists`, `lifetime`, `num_gpus` and `runtime_env`.
      `max_pending_calls` is refused.

    For a handle `h` and a method `m`:

    - `await h.m(...)` is a direct call, and `async for item in h.m(...)` is a direct call of a generator.
    - `h.m.bind(...)` makes a node of a graph.
    - `h.m.remote(...)` calls through Ray, and returns an `ObjectRef`.
    - `await h.m.broadcast(...)` calls every replica of a pool.
    - `h.m.options(...)` sets `concurrency_group`, `after`, `copy`, `readonly`, `spread`, `key` or `sticky`.
    - `async with Model.remote() as h` stops the actor on leaving, unless `get_if_exists` only found it.

    Handles can be compared, hashed and passed to actors. An actor that is not detached lives while its creator does and
    a handle, graph or call refers to it.

    Example:
        ```python
        import asyncdag


        class Counter(asyncdag.Actor, max_concurrency=10):
            def __init__(self, start):
                self.count = start

            async def add(self, amount):
                self.count += amount
                return self.count


        async with Counter.remote(10) as counter:
            print(await counter.add(1), await counter.add(2))
        ```

        ```text
        11 13
        ```
    """

    __asyncdag_options__: ClassVar[Mapping[str, Any]] = {}  # The class's options, inherited ones included.
    __asyncdag_keywords__: ClassVar[Mapping[str, Any]] = {}  # Only the options in the class's own statement.
    __asyncdag_call_batch__ = call_on_self  # `BatchMember` is in a lower layer, and finds the function here.

    # Typing `cls` as a callable is what tells type checkers the parameters of `__init__`.
    @overload
    @classmethod
    def remote(cls: Callable[P, A], /, *args: P.args, **kwargs: P.kwargs) -> A: ...
    @overload
    @classmethod
    def remote(cls: Callable[..., A], first: Reference, /, *args: Any, **kwargs: Any) -> A: ...
    @overload
    @classmethod
    def remote(cls: Callable[..., A], first: Any, second: Reference, /, *args: Any, **kwargs: Any) -> A: ...
    @classmethod
    def remote(cls: Callable[..., A], /, *args: Any, **kwargs: Any) -> A:
        """Start an actor, and return its handle without waiting for it to start.

        Calls wait until the actor is ready. If `__init__` or `lifespan` raises, the actor is dead for good, and calls
        raise `ActorDiedError` with that exception as the cause. This method calls `init` if nothing has.

        Args:
            *args: The arguments of `__init__`, which are pickled at once. An `ObjectRef` that is itself an argument
                reaches `__init__` as its value.
            **kwargs: The keyword arguments of `__init__`, treated in the same way.

        Returns:
            The actor's handle. Type checkers see it as an instance of the class.

        Raises:
            TypeError: The arguments do not fit `__init__`, or the class still has `@ray.method` or `__ray_shutdown__`.
            Error: The class or an argument cannot be pickled.
            ValueError: The option `name` is taken. With `get_if_exists`, this is raised only if the name belongs to an
                actor of another class.

        Example:
            ```python
            import asyncdag


            class Greeter(asyncdag.Actor):
                def __init__(self, greeting):
                    self.greeting = greeting

                async def greet(self, name):
                    return f"{self.greeting}, {name}"


            greeter = Greeter.remote("Hello")
            print(await greeter.greet("world"))
            ```

            ```text
            Hello, world
            ```
        """
        return _launcher(cls).remote(*args, **kwargs)

    @classmethod
    def options(cls: Callable[P, A], /, **options: Any) -> Launcher[P, A]:
        """Return the class with more options, for starting an actor with `remote`.

        Args:
            **options: Any of the options that `Actor` lists. Each replaces the class's own value whole.

        Returns:
            An object with the methods `remote` and `options`. The class itself is unchanged.

        Raises:
            TypeError: A concurrency limit is not a whole number, or `concurrency_groups` is not a mapping.
            ValueError: A limit is below 1, a group's name is not 1 to 64 characters, or `max_pending_calls` is set.

        Example:
            ```python
            import asyncdag


            class Cache(asyncdag.Actor):
                pass


            first = Cache.options(name="cache", get_if_exists=True).remote()
            second = Cache.options(name="cache", get_if_exists=True).remote()
            print(first == second)
            ```

            ```text
            True
            ```
        """
        return _launcher(cls).options(**options)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__()
        for name in ("remote", "options"):
            if inspect.getattr_static(cls, name) is not vars(Actor)[name]:
                raise TypeError(f"{cls.__name__} defines {name!r}, which asyncdag.Actor reserves. Rename it.")
        if inspect.isasyncgenfunction(cls.lifespan) or inspect.iscoroutinefunction(cls.lifespan):
            raise TypeError(f"{cls.__name__}.lifespan must be decorated with @contextlib.asynccontextmanager.")
        merged: dict[str, Any] = {}
        for base in reversed(cls.__mro__[1:]):
            merged.update(vars(base).get("__asyncdag_keywords__", {}))
        # `dataclass(slots=True)` creates the class a second time, from its namespace but without its keywords. So keep
        # any keywords that the namespace already has.
        cls.__asyncdag_keywords__ = {**vars(cls).get("__asyncdag_keywords__", {}), **options}
        cls.__asyncdag_options__ = {**merged, **cls.__asyncdag_keywords__}
        _limits(cls.__asyncdag_options__)  # Report a bad option at the class statement.
        wrap_batch_methods(cls)

    def lifespan(self, group: str | None) -> AbstractAsyncContextManager[object]:
        """Override this, with `@contextlib.asynccontextmanager`, to set up and tear down what needs a running loop.

        It is entered once on each of the actor's loops, before the actor's first call. When the actor stops, it is left
        in the same task, after that loop's calls have finished. Do not count on that if the actor is killed. An
        exception from `lifespan` ends the actor for good, whatever `max_restarts` says.

        Args:
            group: The name of the loop's concurrency group, or `None` on the default loop.

        Example:
            ```python
            import asyncio
            import contextlib

            import asyncdag


            class Mailer(asyncdag.Actor):
                @contextlib.asynccontextmanager
                async def lifespan(self, group):
                    async with asyncio.TaskGroup() as self.tasks:
                        yield
                    print("all sent")

                async def send(self, letter):
                    self.tasks.create_task(asyncio.sleep(0.01))  # Stopping waits for this task.


            async with Mailer.remote() as mailer:
                await mailer.send("a letter")
            ```

            ```text
            all sent
            ```
        """
        return contextlib.nullcontext()

    if TYPE_CHECKING:  # Type checkers see a handle as an instance of the class, and handles support `async with`.

        async def __aenter__(self) -> Self: ...

        async def __aexit__(self, *exc_info: object) -> None: ...
