"""A stretch is what a function binds between two waits. At its end it is cut into pieces, and those are sent."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeAlias

from ..._codec.failures import Failure
from ..._codec.payloads import Payload
from ..._graph.planning import LANES
from ..._graph.shapes import Form, FrozenPath, Source, Use
from ..._transport import service
from ..executions.executions import Execution
from .agendas import Agenda, Ending, MakeError
from .executors import AwaitingExecutor
from .pieces import Piece
from .sending import Recall


class Step:
    """One `.bind`. The function has a `Node` for it, and the library only this, so dropping that can be seen."""

    __slots__ = (
        "awaited",
        "constants",
        "form",
        "index",
        "inputs",
        "key",
        "owner",
        "piece",
        "reader",
        "usable",
        "use",
        "variables",
    )

    index: int
    """Among its piece's steps, last first."""
    key: object
    """If its use is keyed, as in `Sender.digests`."""

    def __init__(
        self, owner: Stretches, use: Use, form: Form, inputs: Sequence[Ref], constants: Payload, variables: Payload
    ) -> None:
        self.owner = owner
        self.use = use
        self.form = form
        self.inputs = inputs
        self.constants = constants
        self.variables = variables
        self.usable = True
        self.piece: Piece | None = None
        # Until it is cut:
        self.reader: Cone | bool = False
        """The one piece that reads it, or else whether others do."""
        self.awaited: tuple[Ref, ...] = ()


Ref: TypeAlias = tuple[Step, FrozenPath, list[Any]]
"""A part of a step's value, and a cell that has that part once the function has had it."""


class Cone:
    """A piece that is being cut: the steps that lead only to one step, or to one wait."""

    __slots__ = ("piece", "steps", "wanted")

    def __init__(self, piece: Piece, wanted: Sequence[Ref]) -> None:
        self.piece = piece
        self.wanted = wanted
        self.steps: list[Step] = []
        """Last first."""

    def takes(self, step: Step) -> bool:
        """A piece has one set of propagated variables, and its messages carry a choice for each key."""
        full = step.use.keyed and len(self.steps) >= LANES
        return not full and (not self.steps or step.variables is self.piece.variables)

    def read(self, refs: Sequence[Ref], apart: bool) -> None:
        """With retries, nodes that run side by side are kept `apart`, so that one's failure leaves the rest alone."""
        apart = apart and any(ref[0] is not refs[0][0] for ref in refs)
        for step, _, _ in refs:
            if step.piece is None:
                step.reader = self if not apart and (step.reader is False or step.reader is self) else True

    def describe(self) -> None:
        piece, uses, constants, cells = self.piece, [], [], []
        words: list[object] = [len(self.wanted)]
        for step, path, cell in self.wanted:
            words += (step.index, path) if step.piece is piece else self._recall(step, path, cell)
            cells.append(cell)
        for call in self.steps:
            words += call.use.key, call.form
            for step, path, cell in call.inputs:
                words += (step.index, path) if step.piece is piece else self._recall(step, path, cell)
            if call.use.keyed:
                piece.digests = {**piece.digests, call.index: call.key}
                if type(call.key) is Piece:
                    call.key.watchers.append(piece)
            uses.append(call.use)
            constants.append(call.constants)
            call.inputs, call.constants = (), None
        piece.size = len(uses)
        if piece.sources:
            uses += [source.uses[-1] for source in reversed(piece.sources)]
        piece.words, piece.uses, piece.constants, piece.cells = tuple(words), uses[::-1], constants[::-1], cells

    def _recall(self, step: Step, path: FrozenPath, cell: object) -> Source:
        piece, source = self.piece, step.piece
        assert source is not None
        if (recall := piece.sources.get(source)) is None:
            recall = piece.sources[source] = Recall(len(piece.sources), [], early=source.attempt is None)
            source.readers[piece] = None
            piece.error = piece.error or source.error
        if step.use.streams or cell is AFTER:
            return ~recall.index, ()
        if not (recall.paths and recall.paths[-1] == path):
            recall.paths.append(path)
        return ~recall.index, ((False, len(recall.paths) - 1),)


AFTER: list[Any] = []
"""In place of its cell, it marks a `Ref` whose value is not wanted."""


class Stretches(Agenda):
    idle: asyncio.Future[None] | None = None
    """Is done when no piece is running."""
    varied = False
    """Whether some step has had propagated variables or a key."""

    def __init__(self, execution: Execution, executor: AwaitingExecutor, interrupt: Callable[[Ending], None]) -> None:
        super().__init__(execution, executor, interrupt)
        self.steps: list[Step] = []
        self.fetches: list[Cone] = []

    def fetch(self, refs: Sequence[Ref]) -> Piece:
        """Return a piece that will bring these to the function."""
        cone = Cone(Piece(self), refs)
        cone.read(refs, self.executor.keeps)
        self.fetches.append(cone)
        return cone.piece

    def is_binding(self) -> bool:
        return bool(self.steps or self.fetches)

    def cut(self) -> None:
        steps, cones, apart = self.steps, self.fetches[::-1], self.executor.keeps
        self.steps, self.fetches = [], []
        for step in reversed(steps):
            cone, step.reader = step.reader, False
            if type(cone) is not Cone or step.usable or (self.varied and not cone.takes(step)):
                if cone is False and step.use.streams and not (step.usable or step.use.eager):
                    self.live -= 1  # like a generator that is never read
                    continue
                step.piece = piece = Piece(self)
                piece.usable = step.usable
                piece.holds = piece.usable or cone is not False
                cones.append(cone := Cone(piece, step.awaited))
                step.awaited = ()
            step.piece = piece = cone.piece
            step.index, piece.variables = len(cone.steps), step.variables
            cone.steps.append(step)
            if step.inputs:
                cone.read(step.inputs, apart)
        self._queue(cones)

    def _queue(self, cones: list[Cone]) -> None:
        """They come last first."""
        pieces, nothing_held = [], True
        for cone in reversed(cones):
            cone.describe()
            pieces.append(piece := cone.piece)
            if piece.sources or piece.holds:
                nothing_held = False
        if nothing_held:  # so the tidying can wait until they are at work, and need not share their write
            self.due.extendleft(reversed(pieces))
            return
        self.due += pieces
        for stream in {source: None for piece in pieces for source in piece.sources if source.streams}:
            stream.name_readers()  # all at once, or the first reader could shut out the second

    def flush(self) -> None:
        if self.over:
            return
        try:
            if self.steps or self.fetches:
                self.cut()
            due = self.due
            while due:
                due.popleft().advance()
            if self.writer is not None:
                writer, self.writer = self.writer, None
                if writer.dirty:
                    writer.settle()
        except BaseException as error:  # a signal handler's, which may have left any piece half way
            self.fail(Failure.raised(error, "asyncdag, while it sent the nodes").error)
            if not isinstance(error, Exception):
                raise
        if self.returned:
            if self.unshown and (unshown := self._first_unshown()) is not None:
                self.fail(unshown)
            elif not self.running and self.idle is not None:
                service.wake(self.idle)

    def _first_unshown(self) -> MakeError | None:
        unshown: dict[Any, MakeError] = self.unshown
        return next((error for piece, error in unshown.items() if not piece.repeats_what_was_shown()), None)

    def fail(self, error: MakeError) -> None:
        if not self.over:
            self.interrupt(functools.partial(_raise, error))

    def abort(self) -> None:
        """Cancel all nodes, and leave the function free to bind others."""
        self.cut()
        pieces: list[Any] = list(self.pieces)
        for piece in reversed(pieces):
            piece.abort()

    def close(self) -> None:
        """Cancel what is left, and have the actors let go of what they hold."""
        self.over = True
        if self.pieces:
            pieces: list[Any] = list(self.pieces)
            for piece in reversed(pieces):  # readers first
                piece.dispose()
            self.pieces, self.unshown = {}, {}
            if self.writer is not None and not self.loop.is_closed():
                self.writer.settle()
        if self.pins:
            self.unpin()
        self.due.clear()
        self.steps, self.fetches = [], []


def _raise(error: MakeError) -> NoReturn:
    raise error()
