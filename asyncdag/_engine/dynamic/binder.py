"""`Binder`, which implements `.bind` inside an awaiting function."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from threading import get_ident
from typing import Any, cast

from ..._errors import CompileError
from ..._plan import shapes
from ..._plan.digests import digest_work
from ..._plan.keys import OpenKey, digest
from ..._plan.node_search import PLAIN
from ..._plan.placeholders import MAX_NODES
from ..._plan.shapes import BINDER, CONSTANT, GAP, NODE, MethodUse
from ..._runtime.context import CURRENT, OPEN_SCOPE
from ..._runtime.propagation import Propagated
from ..._runtime.steps import DURABLE, Parent
from ..._transport import service
from ..._transport.shm.ownership import hand_over
from ..._wire.contexts import Ancestry, ScopeName
from ..._wire.failures import text_of
from ..._wire.payloads import BufferPayload, digest_of
from ..._wire.values import Symbolic, encode
from .bind_buffer import BindBuffer
from .delivery import Delivery
from .foreign_nodes import ForeignNodes
from .nodes import NODES, Node, StreamNode, WholeNode
from .scheduler import Scheduler
from .sender import BindContext
from .states import DONE
from .step import AFTER, Ref, Step
from .subgraph import Subgraph
from .waits import check_owner

_EMPTY_BIND_CONTEXT = BindContext()
_new_tuple = tuple.__new__  # Faster than a named tuple's own `__new__`, which is written in Python.
_open_scope = OPEN_SCOPE.get  # Saves making a bound method at each bind.


class Binder:
    """Turns each `.bind` of one run of a function into a `Step` in the bind buffer, and a `Node` for the function.

    The function's code, and any task that it starts, finds the binder in the context variable `BINDER`.
    """

    __slots__ = (
        "_adopted",
        "_bind_context",
        "_count",
        "_enclosing",
        "_last_scope",
        "_may_run_again",
        "_parent",
        "_propagated",
        "_work",
        "bind_buffer",
        "scheduler",
        "scope",
    )

    def __init__(self, scheduler: Scheduler, bind_buffer: BindBuffer) -> None:
        execution = scheduler.execution
        self.scheduler = scheduler
        self.bind_buffer = bind_buffer
        self.scope = _new_tuple(ScopeName, execution.scope_name())
        """The execution's scope. It is a new object, so that `is` tells it from a scope that `open_state` has set."""
        self._last_scope: object = self.scope
        """The value of `OPEN_SCOPE` at the latest bind, which lets the next bind skip `_read_scope`.

        Inside an `open_state` block this is a sentinel that never matches, since the block may close between two binds.
        """
        enclosing = BINDER.get()
        self._enclosing = enclosing if isinstance(enclosing, Binder) else None
        """The binder of the awaiting function that started this execution, if one did."""
        ancestry = execution.inherited and execution.inherited.ancestry
        self._may_run_again = bool(ancestry and ancestry.retriers)
        """Whether the function may run again, because a node that can be retried started this execution."""
        self._work: str | None = "" if ancestry and DURABLE in ancestry.identity else None
        """Inside a durable run, where the function may run again after a crash: the digest of the latest bind."""
        self._count = 0
        self._bind_context = _EMPTY_BIND_CONTEXT
        self._propagated: Propagated | None = None
        """The propagated variables as they were last captured, or `None` if a value may have been mutated since."""
        self._parent = Parent(ancestry) if ancestry else None
        self._adopted: ForeignNodes | None = None
        """The result of `adopt` for each of Ray's nodes, so that none is bound twice."""

    def owns(self, scope: object) -> bool:
        """Return whether `scope` is the execution's, as opposed to one that the function has opened."""
        return scope is self.scope

    def is_within(self, admission: object) -> bool:
        """Return whether this execution, or a running execution that encloses it, was admitted by `admission`."""
        return any(scheduler.executor.admission is admission for scheduler in self.schedulers())

    def schedulers(self) -> Iterator[Scheduler]:
        """Yield this execution's scheduler, then those of the running executions that enclose it, innermost first."""
        binder: Binder | None = self
        while binder is not None and not binder.scheduler.over:
            yield binder.scheduler
            binder = binder._enclosing

    def as_parent(self) -> Parent | None:
        """Return the source of ids for the work that the function starts, or `None` if it needs no stable ids."""
        if self.scheduler.over:
            # A task has outlived the execution. If a retry may start the task again, its work needs the same ids.
            return self._parent if self._parent is not None and self._parent.may_be_repeated else None
        if self._parent is None:
            self._parent = Parent(Ancestry(f"{service.PROCESS}-{self.scheduler.execution.number}"))
        return self._parent

    def close(self) -> None:
        """Drop the references that a task which outlives the execution would otherwise keep alive."""
        self._enclosing = self._propagated = None

    def bind(self, use: MethodUse, args: tuple[Any, ...], kwargs: dict[str, Any], after: tuple[object, ...]) -> Node:
        """Add a step to the bind buffer, and return its node. The constants among the arguments are pickled at once."""
        scheduler = self.scheduler
        if scheduler.over or scheduler.live_nodes >= MAX_NODES or get_ident() != scheduler.thread:
            self._refuse_bind(use)
        inputs: list[Ref] = []
        constants, form = [], ""
        for value in (*args, *kwargs.values()) if kwargs else args:
            if type(value) in NODES:
                step = value._ref[0]
                if step.subgraph is not None or step.scheduler is not scheduler:
                    self._check_usable(step)
                inputs.append(value._ref)
                form += NODE
            else:
                constants.append(value)
                form += CONSTANT
        payload = None
        if constants:
            # The pickler leaves a gap for each node that is nested in a constant, and lists those nodes here.
            gaps: list[object] = []
            try:
                payload = encode(constants[0] if len(constants) == 1 else tuple(constants), False, gaps)
            except Exception as error:
                raise CompileError(
                    f"A constant in the arguments of {use.name} cannot be pickled: {text_of(error)}"
                ) from error
            if type(payload) is BufferPayload:
                payload = hand_over(payload, to_send=True)
            if gaps:
                inputs += map(self._ref_of, gaps, itertools.repeat(use))
                form += GAP * len(gaps)
        if self._work is not None:
            self._work = digest_work(use.target and str(use.target.identity), args, kwargs, _places(inputs))
        if after:
            after_refs = self._after_refs(after, use)
            inputs += after_refs
            form += shapes.AFTER * len(after_refs)
        execution = scheduler.execution
        if not execution.is_plain or scheduler.executor.propagation.variables:
            self._read_variables()
        if (scope := _open_scope()) is not self._last_scope:
            self._read_scope(scope)
        number = self._number_of(use) if self._may_run_again or self._work is not None else self._count
        self._count += 1
        step = Step(scheduler, number, use, (form, *kwargs) if kwargs else form, inputs, payload, self._bind_context)
        self.bind_buffer.steps.append(step)
        scheduler.live_nodes += 1
        if not scheduler.scheduled:
            scheduler.schedule()
        node: WholeNode
        if use.streams:
            node = StreamNode()
            node._items = None
        else:
            node = WholeNode()
        node._ref = step, (), []
        return node

    def _number_of(self, use: MethodUse) -> int:
        """Derive a step's number from its method, and from how often that method has been bound before.

        A simple counter would not give stable step ids: when the function runs again, its tasks may bind in another
        order. Inside a durable run, only binds with the same target, arguments and key share a count.
        """
        target = use.name if use.target is None else f"{use.target.alias} {use.name}"
        if self._work is not None:
            target = f"{target}/{self._work}"
        return int(cast(Parent, self.as_parent()).name_child(f"node {target}")[:15], 16)

    def set_key(self, node: Node, key: int | OpenKey | None) -> None:
        """Give the node that has just been bound its routing key. If the key is invalid, undo the bind and raise."""
        step = node._ref[0]
        try:
            step.key = self._fetch_key(key, step.use) if isinstance(key, OpenKey) else key
        except BaseException:
            self.bind_buffer.steps.pop()
            self.scheduler.live_nodes -= 1
            raise
        if self._work is not None:
            sources = [self._ref_of(source, step.use) for source in key.sources] if isinstance(key, OpenKey) else None
            self._work = digest_work(self._work, key if sources is None else _places(sources))
            step.number = self._number_of(step.use)

    def _fetch_key(self, key: OpenKey, use: MethodUse) -> int | Subgraph | None:
        """For a key that contains nodes, return its digest if their values are here, or else a fetch for them."""
        refs = [self._ref_of(source, use) for source in key.sources]
        if streams := [step.use.name for step, _, _ in refs if step.use.streams]:
            raise TypeError(f"{streams[0]} is a stream, so it cannot be the key of {use.name}.")
        if all(cell for _, _, cell in refs):
            return digest(key.filled([cell[0] for _, _, cell in refs]))
        subgraph = self.bind_buffer.fetch(refs)
        # Leave out the key's nodes, or they would look as if the function could still use them.
        cast(Delivery, subgraph.delivery).open_key = OpenKey(key.skeleton, ())
        return subgraph

    def _refuse_bind(self, use: MethodUse) -> None:
        """Raise the error that explains why nothing can be bound."""
        if self.scheduler.over:
            raise CompileError(
                f"{use.name} was bound by a task that has outlived its execution. "
                "Have the function await that task, or call the method without .bind."
            )
        if get_ident() != self.scheduler.thread:
            raise CompileError(f"{use.name} was bound on another thread. Bind it on the execution's own loop.")
        raise CompileError(
            f"An execution may have at most {MAX_NODES:,} live nodes, which have not finished or can still be used. "
            "Await the nodes in groups and drop them, or use map()."
        )

    def _check_usable(self, step: Step) -> None:
        """Raise if a step belongs to another execution, or has been cancelled."""
        if step.scheduler is not self.scheduler:
            check_owner(step, self)
        if (subgraph := step.subgraph) is not None and subgraph.cancelled and subgraph.error is not None:
            raise subgraph.error()

    def _ref_of(self, found: object, use: MethodUse) -> Ref:
        """Return the `Ref` of a node, ours or Ray's, that was given to `use`. Raise if the node cannot be used."""
        node = found if isinstance(found, Symbolic) else self.adopt(found)
        if not isinstance(node, Node):
            raise CompileError(
                f"{use.name} was given {found!r}, which is no node of this execution. Bind it inside the function."
            )
        self._check_usable(node._ref[0])
        return node._ref

    def _after_refs(self, after: tuple[object, ...], use: MethodUse) -> list[Ref]:
        """Return the refs for the `after=` option.

        Nodes that have succeeded are left out, as it no longer matters what becomes of their values.
        """
        steps = [self._ref_of(node, use)[0] for node in after]
        return [
            (step, (), AFTER)
            for step in steps
            if step.use.streams or not (step.subgraph and step.subgraph.state is DONE)
        ]

    def _read_variables(self) -> None:
        """Capture the propagated variables.

        Steps share one `BindContext`, and so can share a subgraph, until a variable changes.
        """
        activity, before = CURRENT.get(), self._propagated
        now = self.scheduler.executor.propagation.gather(activity.propagated if activity else ())
        if before is not None and [(key, id(value)) for key, value in now] == [(key, id(old)) for key, old in before]:
            return
        execution, bind_context = self.scheduler.execution, self._bind_context
        variables = execution.capture_variables(now) if now or execution.observer else None
        self._propagated = now if all(type(value) in PLAIN for _, value in now) else None
        if variables != bind_context.variables and digest_of(variables) != digest_of(bind_context.variables):
            self._bind_context = bind_context._replace(variables=variables)

    def _read_scope(self, scope: ScopeName | None) -> None:
        """Update the bind context's scope. A task that has outlived its `open_state` block binds in the execution's."""
        is_open = (
            scope is not None and scope is not self.scope and scope.number in self.scheduler.executor.scopes.broken
        )
        if (block := scope if is_open else None) is not self._bind_context.scope:
            self._bind_context = self._bind_context._replace(scope=block)
        self._last_scope = _EMPTY_BIND_CONTEXT if is_open else scope

    # Ray's own nodes

    def adopt(self, foreign: object) -> Any:
        """Convert a node that was made by Ray's own `.bind` to a node of this execution, or to a list of values."""
        self._adopted = self._adopted or ForeignNodes()
        return self._adopted.adopt(self, foreign)


def _places(refs: list[Ref]) -> list[tuple[int, object]]:
    return [(step.number, path) for step, path, _ in refs]
