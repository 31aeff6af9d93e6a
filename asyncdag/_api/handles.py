"""`Handle` and `BoundMethod`, through which users call actors."""

from __future__ import annotations

import asyncio
import concurrent.futures
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Self, cast

from .._engine.deployments.endpoint import Callee, Endpoint, Endpoints
from .._engine.executor import Executor
from .._engine.fixed.driver import FixedDriver
from .._engine.identity import Identity
from .._engine.recorder import RECORDER, refuse_in_a_run
from .._engine.stream import Stream
from .._errors import BindError, CompileError
from .._interfaces import ActorRef
from .._parts import parts
from .._plan.foreign import is_node
from .._plan.keys import OpenKey, parse
from .._plan.placeholders import TRACE, Binding, record_binding
from .._plan.shapes import BINDER, MethodUse
from .._plan.specs import MethodSpec
from .._plan.template_builder import make_template
from .._plan.templates import Hole
from .._pool.broadcasts import call_all, call_all_and_remember
from .._pool.changes import check_is_maker
from .._pool.pool import Pool
from .._pool.registry import Pools, SharedPool, share
from .._runtime.context import CURRENT
from .._runtime.resources import LoopResources
from .._transport import service
from .._wire.failures import Failure
from .._worker.scatter import OUTSIDE_A_MESH, Scatter
from .inventory import current_inventory, send_earlier_calls, stop_actor, stop_or_kill
from .remote_calls import call_executor, submit
from .sticky_calls import CapturedBroadcast

_OPTIONS = ("concurrency_group", "after", "copy", "readonly", "spread", "key", "sticky")
_binder, _trace = BINDER.get, TRACE.get  # Looked up once, to save creating a bound method on every call.
_recorder = RECORDER.get


@dataclass(slots=True, repr=False, eq=False)
class BoundMethod:
    """An actor's method, as an attribute of a handle gives it.

    Call it for a direct call, use `bind` for a node of a graph, or use `remote` for a call through Ray. All three count
    against the same concurrency limit. A bound method can be passed to other actors.
    """

    _target: Callee
    _spec: MethodSpec
    _group: str | None = None
    _after: tuple[object, ...] = ()
    _copy: bool = True
    _readonly: bool | None = None
    """`None` leaves the choice to the method's decorator."""
    _spread: bool = False
    _key: int | OpenKey | None = None
    """The digest of the routing key, or an `OpenKey` if the key contains nodes whose values are not known yet."""
    _sticky: bool = False
    _copied: bool = False
    """As `Handle._copied`."""
    _executors: dict[bool, Executor] = field(default_factory=dict)
    """The executors of direct calls, by whether the arguments are packed into one `(args, kwargs)` input."""
    _use: MethodUse | None = None
    """The cached result of `_describe`."""

    def __repr__(self) -> str:
        return f"<method {self._name}>"

    def __reduce__(self) -> tuple[object, ...]:
        if self._after:
            raise TypeError(f"after= orders the nodes of a graph, so {self._name} cannot be copied with it. Bind it.")
        options = self._copy, self._readonly, self._spread, self._key, self._sticky
        return _bound_method, (Handle(self._target), self._spec.name, self._group, *options)

    @property
    def _name(self) -> str:
        return f"{self._target.spec.name}.{self._spec.name}"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Call the method directly, over a link to the actor.

        The call starts when it is awaited. Its arguments are copied when it is sent, so do not change them until it
        returns. An exception from the method is raised as itself, with the remote traceback as its cause. A direct call
        is never retried.

        Cancelling the call returns at once, and cancels the method at its next `await`.

        Returns:
            A coroutine for the method's result. For a generator method, `async def` or plain `def`, the same kind of
            async iterator as `Graph.stream` returns.

        Raises:
            TypeError: The arguments do not fit the method, or an option does not fit this call. See `options`.
            CompileError: `compile` is tracing a plain `def`, where `bind` must be used.
            ActorDiedError: The actor has died, was stopped, or could not start.
            LinkLostError: The link to the actor was lost. The method may or may not have run.

        Example:
            ```python
            import asyncdag


            class Numbers(asyncdag.Actor):
                async def double(self, number):
                    return 2 * number

                async def count(self, stop):
                    for number in range(stop):
                        yield number


            numbers = Numbers.remote()
            print(await numbers.double(21))
            print([number async for number in numbers.count(3)])
            ```

            ```text
            42
            [0, 1, 2]
            ```
        """
        spec = self._spec
        if kwargs or len(args) not in spec.counts:
            spec.check(self._target.spec.name, args, kwargs)
        if _trace() is not None:
            raise CompileError(f"{self._name} was called while a graph was being built. Use .bind(...) for a node.")
        if (recorder := _recorder()) is not None:
            return recorder.call(self._name, self, args, kwargs, spec.streams)
        if not self._copy:
            self._refuse_no_copy()
        packed = bool(kwargs) or len(args) != 1
        executor = self._executors.get(packed) or self._executor(packed)
        inputs = ((args, kwargs),) if packed else args
        driver = FixedDriver(executor, (self._target,), inputs)
        if self._key is not None:
            key = self._key_digest()
            if (choice := driver.runner.choice) is not None:
                choice.keys = {0: key}
        return Stream(driver.stream(self), self._name) if spec.streams else driver.run()

    def _key_digest(self) -> int | None:
        """Return the routing key's digest, for a call that is not a node. Such a call's key cannot contain nodes."""
        if isinstance(self._key, OpenKey):
            raise TypeError(
                f"The key has {self._key.sources[0]!r} in it, so {self._name} must be used with .bind(...)."
            )
        return self._key

    async def broadcast(self, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call the method on every replica of a pool that is not dead or being removed.

        If calls fail, the first exception is raised once all the calls have ended, with a note of the replicas that
        failed. Cancelling the broadcast cancels the calls.

        After `options(sticky=True)`, a broadcast that succeeds is remembered. It is repeated on each replica that is
        added or restarted, before that replica gets work from any process. The pool keeps the latest sticky broadcast
        of each method, with a copy of its arguments, and repeats them in the order in which they were made. A replica
        on which a repeat raises counts as dead. Only the process that made the pool can make a sticky broadcast.

        Returns:
            A list with each replica's result. On the handle of a single actor, a list of one. A sticky broadcast
            leaves out a replica that dies during its call, or that the cluster has no room for, provided that another
            replica has had the call.

        Raises:
            TypeError: The arguments do not fit the method, the method is a generator, or an option does not fit a
                broadcast, as `key` on a pool does not. See `options`.
            Error: The broadcast is sticky, and another process made the pool.

        Example:
            ```python
            import asyncdag


            class Model(asyncdag.Actor):
                def __init__(self, name):
                    self.name = name

                async def load(self, version):
                    return f"{self.name} has {version}"


            models = asyncdag.pool([Model.remote("a"), Model.remote("b")])
            print(await models.load.broadcast("v2"))
            ```

            ```text
            ['a has v2', 'b has v2']
            ```
        """
        if self._spec.streams:
            raise TypeError(
                f"{self._name} is a stream, which cannot be broadcast. Call each of asyncdag.replicas(pool)."
            )
        self._spec.check(self._target.spec.name, args, kwargs)
        if self._key_digest() is not None and self._target.pooled:
            raise TypeError(
                f"key= chooses one replica, but a broadcast of {self._name} calls them all. "
                "Make a direct call, or drop the key with .options(key=None)."
            )
        self._refuse_no_copy()
        if self._sticky:
            refuse_in_a_run("A sticky broadcast was made")
        if (recorder := _recorder()) is not None:
            return await recorder.call(f"{self._name}.broadcast", self.broadcast, args, kwargs, False)  # type: ignore[no-any-return]
        group, name, readonly = self._call_group(broadcasts=True), self._spec.name, self._is_readonly
        if self._sticky and isinstance(pool := self._target, Pool):
            check_is_maker(pool, self._copied, "make a sticky broadcast")
            return await call_all_and_remember(pool, CapturedBroadcast(self._name, name, group, readonly, args, kwargs))
        return await call_all(
            self._target,
            lambda one: BoundMethod(one, one.spec.methods[name], group, _readonly=readonly)(*args, **kwargs),
        )

    def _executor(self, packed: bool) -> Executor:
        group, readonly = self._call_group(), self._is_readonly
        executor = self._executors[packed] = call_executor(self._target, self._spec, group, readonly, packed)
        return executor

    @property
    def _is_readonly(self) -> bool:
        return self._spec.readonly if self._readonly is None else self._readonly

    def _refuse_no_copy(self) -> None:
        """Refuse `copy=False` for a call that is not a node, if the caller is on the loop that would run the method.

        Any other caller gets a copy, as the readers of a node on other loops do. This one would expect the object.
        """
        if self._copy or (activity := CURRENT.get()) is None or self._target.pooled or self._target.spec.ranks:
            return
        resources, group = activity.resources, self._spec.group if self._group is None else self._group
        if (resources.actor.id, resources.group) == (self._target.replicas[0].ref.id, group):
            raise TypeError(
                f"copy=False hands a result from one node to another, but a call of {self._name} always gives its "
                "caller a copy. To get the object itself, call the method on self."
            )

    def _refuse_sticky(self, error: type[TypeError]) -> None:
        if self._sticky:
            raise error(f"sticky=True is an option of broadcasts, so {self._name} must be used with .broadcast(...).")

    def _call_group(self, *, broadcasts: bool = False) -> str | None:
        """Return the concurrency group for a call that is not a node. Such a call cannot have `after`."""
        if not broadcasts:
            self._refuse_sticky(TypeError)
        if self._after:
            raise TypeError(f"after= orders the nodes of a graph, so {self._name} must be used with .bind(...).")
        return self._spec.group if self._group is None else self._group

    def remote(self, /, *args: Any, **kwargs: Any) -> Any:
        """Call the method through Ray, starting at once.

        An `ObjectRef` that is itself an argument reaches the method as its value. One inside a list or any other object
        stays a reference.

        One process's `remote` calls to a loop run in the order in which it made them, if the class has no public
        `async def` method or the handle is a mesh. On a pool, the replica is chosen at once.

        Returns:
            A Ray `ObjectRef` for the result. The local backend returns a future, which can be awaited or given to
            another `remote`.

        Raises:
            TypeError: The arguments do not fit the method, the method is a generator, or an option does not fit this
                call. See `options`.
            Error: An argument or a propagated variable cannot be pickled.

        Example:
            ```python
            import asyncdag


            class Math(asyncdag.Actor):
                def double(self, number):
                    return 2 * number


            math = Math.remote()
            reference = math.double.remote(1)
            print(await math.double.remote(reference))
            ```

            ```text
            4
            ```
        """
        self._spec.check(self._target.spec.name, args, kwargs)
        if self._spec.streams:
            raise TypeError(f"{self._name} is a stream, which has no ObjectRef. Iterate over a direct call instead.")
        refuse_in_a_run(f"{self._name}.remote() was called")
        self._refuse_no_copy()
        return submit(self._target, self._spec, self._call_group(), self._is_readonly, self._key_digest(), args, kwargs)

    def bind(self, /, *args: Any, **kwargs: Any) -> Any:
        """Make a node that calls this method, in a function that is given to `compile`.

        An argument may be an input of the graph or another node, also inside lists, tuples and dict values. Any other
        argument is a constant, and is copied at once.

        Returns:
            The node, which stands for the method's result. Pass it to another `bind`, or return it. `node[key]` and
            `node.attribute` select a part of the result, so that only that part travels. In an `async def`, a node can
            also be awaited.

        Raises:
            CompileError: The arguments do not fit the method, in which case the error is also a `TypeError`.

        Example:
            ```python
            import asyncdag


            class Math(asyncdag.Actor):
                async def divide(self, number, by):
                    return divmod(number, by)

                async def total(self, numbers):
                    return sum(numbers)


            math = Math.remote()


            def digit_sum(number):
                digits = math.divide.bind(number, by=10)
                return math.total.bind([digits[0], digits[1]])


            async with asyncdag.compile(digit_sum) as graph:
                print(await graph.execute(42))
            ```

            ```text
            6
            ```
        """
        spec = self._spec if self._copy else self._spec.as_node(copy=False)
        if kwargs or len(args) not in spec.counts:
            try:
                spec.check(self._target.spec.name, args, kwargs)
            except TypeError as error:
                raise BindError(str(error)) from None
        if (binder := _binder()) is not None and _trace() is None:
            # A function that awaits is running, so the node joins its execution.
            node = binder.bind(self._use or self._describe(), args, kwargs, self._after)
            if self._key is not None and self._target.pooled:
                binder.set_key(node, self._key)
            return node
        # Otherwise the node is a placeholder, for a fixed graph.
        where = f"the arguments of {self._name}"
        if not self._target.spec.ranks and Scatter in map(type, (*args, *kwargs.values())):
            raise BindError(f"{OUTSIDE_A_MESH} to {self._name}.")
        templates = tuple([make_template(value, where) for value in args])
        named = {name: make_template(value, where) for name, value in kwargs.items()}
        key = self._key
        after = tuple(map(Hole, (*self._after, *key.sources) if isinstance(key, OpenKey) else self._after))
        return record_binding(Binding((self._target, spec), templates, named, after, *self._options(), key))

    def _options(self) -> tuple[str | None, bool, bool, bool]:
        """Return a node's options: its concurrency group, `copy`, `readonly` and `spread`."""
        self._refuse_sticky(BindError)
        return self._group, self._copy, self._is_readonly, self._spread

    def _describe(self) -> MethodUse:
        """Describe this method and its options for the nodes of a function that awaits, and cache the description."""
        target, spec = self._target, self._spec.as_node(self._copy)
        options = *self._options(), self._key is not None and target.pooled
        key = f"{target.serial} {spec.name} {options}"
        self._use = MethodUse(key, (target, spec), self._name, target, spec.streams, *options)
        return self._use

    def options(self, **options: Any) -> BoundMethod:
        """Return this method with options set for its calls and nodes. The handle is unchanged.

        - `concurrency_group`: the group on whose loop the method runs, overriding `@method` and `compile`.
        - `key`: on a pool, use the same replica for the same key, in every process. A key is a `str`, `bytes`, an
          `int`, a `float`, a UUID, an enum member or a tuple of those, and `None` is no key. For `bind`, it may be or
          contain inputs and nodes. A pool's `broadcast` refuses a key.
        - `spread`: on a pool, the node picks its own replica, and does not share the execution's. Use this to balance a
          fan-out over the whole pool. A call that is not a node always picks its own. A key takes precedence.
        - `readonly`: promises that the method does not write to its arguments. A node can then share one copy of a
          large array with other such readers, and the ranks of a mesh can share one in any kind of call.
        - `copy`: if false, the nodes on the same loop that read the result get the result itself, and not a copy. Use
          this for a GPU tensor, or for a value that does not pickle. Bound in this way, a plain `def` generator gives
          the generator object in place of a stream. A caller always gets a copy, so an actor's call to itself on its
          own loop refuses `copy=False`.
        - `after`: a node, or a list of nodes, that must succeed before this one starts. Their results are not passed.
          Only `bind` accepts it, and the method cannot then be sent to an actor.
        - `sticky`: only `broadcast` on a pool accepts it, and describes it.

        A call that refuses an option raises `TypeError`, and does not run the method.

        Args:
            **options: Any of the options above.

        Returns:
            A new bound method.

        Raises:
            TypeError: An option is unknown, or `sticky` is set on a handle that is not a pool.
            CompileError: The actor has no such concurrency group, or `after` was given something that is not a node.

        Example:
            ```python
            import asyncdag


            class Store(asyncdag.Actor):
                async def write(self, value):
                    self.value = value

                async def read(self):
                    return self.value


            store = Store.remote()


            def write_then_read(value):
                return store.read.options(after=store.write.bind(value)).bind()


            async with asyncdag.compile(write_then_read) as graph:
                print(await graph.execute("saved"))
            ```

            ```text
            saved
            ```
        """
        if unknown := [name for name in options if name not in _OPTIONS]:
            raise TypeError(f"{unknown[0]!r} is not an option of {self._name}. They are: {', '.join(_OPTIONS)}.")
        group = options.get("concurrency_group", self._group)
        self._target.spec.check_group(self._spec.name, group)
        after = options.get("after")
        nodes = () if after is None else tuple(after) if isinstance(after, list | tuple) else (after,)
        for node in nodes:
            if not is_node(node):
                raise BindError(f"after= takes a node or a list of nodes, not {type(node).__name__}.")
        copy = bool(options.get("copy", self._copy))
        readonly = bool(options["readonly"]) if "readonly" in options else self._readonly
        spread = bool(options.get("spread", self._spread))
        key = parse(options["key"], is_node) if "key" in options else self._key
        if (sticky := bool(options.get("sticky", self._sticky))) and not self._target.pooled:
            raise TypeError(
                f"sticky=True is for a pool, but {self._name} is a method of one actor or mesh. "
                "Make a pool of it: asyncdag.pool([handle])."
            )
        nodes = (*self._after, *nodes)
        return BoundMethod(self._target, self._spec, group, nodes, copy, readonly, spread, key, sticky, self._copied)


def _bound_method(handle: Handle, name: str, group: str | None, *options: Any) -> BoundMethod:
    """Unpickle a `BoundMethod`. It has no `after`, since nodes mean nothing outside their own graph."""
    method = BoundMethod(handle._target, handle._target.spec.methods[name], group, (), *options)
    method._copied = True
    return method


class Handle:
    """A reference to an actor, a pool or a mesh. Its public attributes are the actor's public methods, and no others.

    Handles can be compared, hashed, and passed to or returned from actors. Any loop or thread may use one.

    Leaving `async with Model.remote() as handle` stops the actor, as `stop` does. If an exception leaves the block
    while the actor has yet to start, the actor gets 5 seconds and is then killed. Only the handle from the `remote`
    that started an actor stops it: a copy does not, nor does a handle from `get_actor` or from a `get_if_exists` that
    found the actor. A pool's block stops the replicas that were given to the pool as such original handles.
    """

    def __init__(self, target: Callee, made: bool = False, copied: bool = False) -> None:
        self._target = target
        self._made = made
        """Whether this handle came from the call that started its actor or made its pool, and so owns the target."""
        self._copied = copied
        """Whether this is a pool's handle that has been unpickled."""

    def __getattr__(self, name: str) -> BoundMethod:
        if name.startswith("_"):
            raise AttributeError(f"{name!r} is private, so a handle cannot reach it.")
        spec = self._target.spec
        if name not in spec.methods:
            raise AttributeError(f"{spec.name} has no method {name!r}. It has: {', '.join(spec.methods) or 'none'}.")
        method = vars(self)[name] = BoundMethod(self._target, spec.methods[name], _copied=self._copied)
        return method

    def __getitem__(self, function: object) -> BoundMethod:
        """On a mesh, `mesh[Trainer.step]` is `mesh.step`, in a form that lets type checkers infer the results' type."""
        name = getattr(function, "__name__", None)
        if not self._target.spec.ranks or not isinstance(name, str):
            raise TypeError(
                f"{self!r} cannot be indexed by {function!r}. Only a mesh can be, by a method of its class."
            )
        return cast(BoundMethod, getattr(self, name))

    __iter__ = None  # Otherwise Python would try to iterate by calling `__getitem__`.

    def __dir__(self) -> list[str]:
        return list(self._target.spec.methods)

    def __repr__(self) -> str:
        target = self._target
        if isinstance(target, Pool):
            return f"<pool of {len(target.replicas)} {target.spec.name}>"
        kind = f"mesh of {target.spec.ranks}" if target.spec.ranks else "actor"
        return f"<{target.spec.name} {kind} {target.replicas[0].ref.id[:8]}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Handle) and self._target.is_like(other._target)

    def __hash__(self) -> int:
        return hash(self._target.likeness)

    def __reduce__(self) -> tuple[object, ...]:
        target = self._target
        if isinstance(target, Pool):
            return _revive_pool, (share(target), str(target.identity))
        return _revive, (target.replicas[0].ref, str(target.identity))

    def __deepcopy__(self, memo: object) -> Self:
        return self

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        made = actors_owned_by(self)
        if isinstance(self._target, Pool) and (made or (self._made and self._target.is_vacant)):
            self._target.stop()
        starting = [endpoint.ref for endpoint in made if endpoint.address is None and endpoint.death is None]
        # The exception may be a timeout on an actor that will never start, which an orderly stop would await for ever.
        if exc_info[0] is not None and starting:
            await service.wait(service.spawn(stop_or_kill(starting)))
        await stop_all(made)


def actors_owned_by(handle: Handle) -> list[Endpoint]:
    """Return the actors that are stopped on leaving the handle's `async with` block."""
    target = handle._target
    if not handle._made:
        return []
    if isinstance(target, Pool):
        return [member.endpoint for member in target.members if member.made]
    return list(target.replicas)


def _revive(ref: ActorRef, identity: str) -> Handle:
    """Unpickle an actor's handle, starting a session if this process has none."""
    current_inventory()
    return handle_for(ref, identity)


def _revive_pool(shared: SharedPool, identity: str) -> Handle:
    """Unpickle a pool's handle, starting a session if this process has none."""
    current_inventory()
    pool = parts[Pools].revive(shared)
    pool.identity = Identity(identity)
    return Handle(pool, copied=True)


def handle_for(ref: ActorRef, identity: str = "") -> Handle:
    """Return a handle that does not own its actor: leaving its `async with` block stops nothing."""
    endpoint = parts[Endpoints].of(ref)
    if identity and identity != endpoint.spec.name:  # An actor's handle to itself has only its class's name.
        endpoint.identity = Identity(identity)
    return Handle(endpoint)


def target_of(handle: object, function_name: str) -> Callee:
    """Return the endpoint or pool behind a handle. `function_name` is for the error if the user gave no handle."""
    if not isinstance(handle, Handle):
        raise TypeError(
            f"{function_name} takes handles of asyncdag actors, from .remote(), not {type(handle).__name__}."
        )
    return handle._target


async def stop_all(endpoints: Iterable[Endpoint]) -> None:
    """Stop these actors concurrently. When all have ended, raise the first failure to leave a lifespan."""
    alive = [endpoint for endpoint in endpoints if endpoint.death is None]
    if (activity := CURRENT.get()) is not None:
        # A call that stops its own actor cannot wait, as the actor waits for that call.
        for itself in [endpoint for endpoint in alive if Handle(endpoint) == activity.resources.actor.handle()]:
            alive.remove(itself)
            service.post(activity.resources.loop, _stop_own_actor, activity.resources, itself)
    stopping = await _begin_stopping(alive) if alive else []
    failures = [await service.wait(future) for future in stopping]
    for failure in failures:
        if failure is not None:
            raise failure.error()


def _stop_own_actor(resources: LoopResources, endpoint: Endpoint) -> None:
    """Stop the actor once this loop has sent its earlier calls, even if the task that waits for those is cancelled."""
    task = resources.start_task(_send_earlier_calls([endpoint]), f"{endpoint.spec.name} (stopping)")
    task.add_done_callback(lambda _: service.spawn(stop_actor(endpoint.ref)))


async def _send_earlier_calls(endpoints: list[Endpoint]) -> None:
    await asyncio.sleep(0)  # Let the calls start whose tasks have been created but have not run yet.
    await send_earlier_calls({endpoint.ref.id for endpoint in endpoints})


async def _begin_stopping(endpoints: list[Endpoint]) -> list[concurrent.futures.Future[Failure | None]]:
    """Let this loop send its earlier calls, and then begin to stop each actor, even if this is cancelled."""
    try:
        await _send_earlier_calls(endpoints)
    finally:
        stopping = [service.spawn(stop_actor(endpoint.ref)) for endpoint in endpoints]
    return stopping
