"""What `.bind` does in an awaiting function."""

from __future__ import annotations

import functools
import weakref
from threading import get_ident
from typing import Any

from ..._actor.context import CURRENT, ScopeName
from ..._codec.failures import text_of
from ..._codec.payloads import BufferPayload
from ..._codec.values import Symbolic, encode
from ..._errors import CompileError
from ..._graph import shapes
from ..._graph.foreign import ForeignGraphs
from ..._graph.placeholders import MAX_NODES, Binding, Placeholder, origin
from ..._graph.shapes import CONSTANT, GAP, NODE, Use
from ..._graph.templates import Hole, Slot, Template, fill, substitute
from ..._parts import parts
from ..._routing.keys import OpenKey, digest
from ..._transport.ownership import hand_over
from ..executions.executions import Execution
from .nodes import NODES, Node, StreamNode, WholeNode
from .pieces import Piece
from .states import DONE
from .stretches import AFTER, Ref, Step, Stretches
from .waits import check_owner


class Binder(Execution):
    """The half of an awaiting execution that its function's code finds in its context."""

    stretches: Stretches
    own_scope: ScopeName | None = None

    def owns(self, scope: object) -> bool:
        return scope is self.own_scope

    def bind(self, use: Use, args: tuple[Any, ...], kwargs: dict[str, Any], after: tuple[object, ...]) -> Node:
        stretches = self.stretches
        if stretches.over or stretches.live >= MAX_NODES or get_ident() != stretches.thread:
            self._check_room(use)
        inputs: list[Ref] = []
        constants, form = [], ""
        for value in (*args, *kwargs.values()) if kwargs else args:
            if type(value) in NODES:
                step = value._ref[0]
                if step.piece is not None or step.owner is not stretches:
                    self._check_usable(step)
                inputs.append(value._ref)
                form += NODE
            else:
                constants.append(value)
                form += CONSTANT
        payload = None
        if constants:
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
                inputs += [self._ref_of(node, use) for node in gaps]
                form += GAP * len(gaps)
        if after:
            orders = self._orders(after, use)
            inputs += orders
            form += shapes.AFTER * len(orders)
        if self.propagated or self.executor.propagation.variables:
            self._read_variables()
        step = Step(stretches, use, (form, *kwargs) if kwargs else form, inputs, payload, self.variables)
        stretches.steps.append(step)
        stretches.live += 1
        if not stretches.scheduled:
            stretches.schedule()
        node: WholeNode
        if use.streams:
            node = StreamNode()
            node._items = None
        else:
            node = WholeNode()
        node._ref = step, (), []
        return node

    def set_key(self, node: Node, key: int | OpenKey | None) -> None:
        step, self.stretches.varied = node._ref[0], True
        try:
            step.key = self._fetch_key(key, step.use) if isinstance(key, OpenKey) else key
        except BaseException:
            self.stretches.steps.pop()
            self.stretches.live -= 1
            raise

    def _fetch_key(self, key: OpenKey, use: Use) -> int | Piece | None:
        refs = [self._ref_of(source, use) for source in key.sources]
        if streams := [step.use.name for step, _, _ in refs if step.use.streams]:
            raise TypeError(f"{streams[0]} is a stream, so it cannot be the key of {use.name}.")
        if all(cell for _, _, cell in refs):
            return digest(key.filled([cell[0] for _, _, cell in refs]))
        piece = self.stretches.fetch(refs)
        piece.open_key = OpenKey(key.skeleton, ())  # which must not keep the nodes usable
        return piece

    def _check_room(self, use: Use) -> None:
        stretches = self.stretches
        if stretches.over:
            raise CompileError(
                f"{use.name} was bound by a task that has outlived its execution. "
                "Have the function await that task, or call the method without .bind."
            )
        if get_ident() != stretches.thread:
            raise CompileError(f"{use.name} was bound on another thread. Bind it on the execution's own loop.")
        raise CompileError(
            f"An execution may have at most {MAX_NODES:,} live nodes, which have not finished or can still be used. "
            "Await the nodes in groups and drop them, or use map()."
        )

    def _check_usable(self, step: Step) -> None:
        if step.owner is not self.stretches:
            check_owner(step, self)
        if (piece := step.piece) is not None and piece.cancelled and piece.error is not None:
            raise piece.error()

    def _ref_of(self, found: object, use: Use) -> Ref:
        node = found if isinstance(found, Symbolic) else self.adopt(found)
        if not isinstance(node, Node):
            raise CompileError(
                f"{use.name} was given {found!r}, which is no node of this execution. Bind it inside the function."
            )
        self._check_usable(node._ref[0])
        return node._ref

    def _orders(self, after: tuple[object, ...], use: Use) -> list[Ref]:
        """Leave out the nodes that have succeeded, as what becomes of their values no longer matters."""
        steps = [self._ref_of(node, use)[0] for node in after]
        return [
            (step, (), AFTER) for step in steps if step.use.streams or not (step.piece and step.piece.state is DONE)
        ]

    def _read_variables(self) -> None:
        activity, self.stretches.varied = CURRENT.get(), True
        now = self.executor.propagation.gather(activity.propagated if activity else ())
        if [(key, id(value)) for key, value in now] != [(key, id(value)) for key, value in self.propagated]:
            before, self.propagated = self.propagated, now
            try:
                self.capture_variables()
            except BaseException:
                self.propagated = before
                raise

    # Plain Ray actors

    @functools.cached_property
    def _adopted(self) -> weakref.WeakKeyDictionary[object, Any]:
        return weakref.WeakKeyDictionary()

    def adopt(self, foreign: object) -> Any:
        if foreign not in self._adopted:
            adopted = parts[ForeignGraphs].adopt(foreign, None, self.adopt)
            if isinstance(adopted, Placeholder) and isinstance(binding := origin(adopted)[0], Binding):
                callee = binding.callee
                args = tuple(map(_value_of, binding.args))
                kwargs = {name: _value_of(template) for name, template in binding.kwargs.items()}
                adopted = self.bind(Use(repr(callee), callee, binding.name), args, kwargs, ())
            self._adopted[foreign] = adopted
        return self._adopted[foreign]


def _value_of(template: Template) -> Any:
    """Return what a template was made from."""
    nodes: list[Any] = []

    def slot(hole: Hole) -> Slot:
        nodes.append(hole.node)
        return Slot(0, len(nodes) - 1)

    return fill(substitute(template, slot), [nodes])
