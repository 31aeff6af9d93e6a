"""A stretch is what a function binds between two waits. At its end it is cut into pieces, and those are sent."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeAlias

from ..._codec.failures import Failure
from ..._codec.payloads import Payload
from ..._graph.shapes import FrozenPath, Source, Use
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
        "keywords",
        "owner",
        "piece",
        "reader",
        "usable",
        "use",
        "variables",
    )

    def __init__(
        self,
        owner: Stretches,
        use: Use,
        form: str,
        keywords: tuple[str, ...],
        inputs: Sequence[Ref],
        constants: Payload,
        variables: Payload,
    ) -> None:
        self.owner = owner
        self.use = use
        self.form = form
        self.keywords = keywords
        self.inputs = inputs
        self.constants = constants
        self.variables = variables
        self.usable = True
        self.piece: Piece | None = None
        self.index = 0
        # Until it is cut:
        self.reader: Cone | bool = False
        """The one piece that reads it, or else whether others do."""
        self.awaited: Ref | None = None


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

    def read(self, refs: Sequence[Ref], apart: bool) -> None:
        """With retries, nodes that run side by side are kept `apart`, so that one's failure leaves the rest alone."""
        apart = apart and any(ref[0] is not refs[0][0] for ref in refs)
        for step, _, _ in refs:
            if step.piece is None:
                step.reader = self if not apart and (step.reader is False or step.reader is self) else True

    def describe(self) -> None:
        piece, calls, uses, constants = self.piece, [], [], []
        for step in self.steps:
            sources = tuple([self._source(ref) for ref in step.inputs]) if step.inputs else ()
            calls.append((step.use.key, step.form, step.keywords, sources))
            uses.append(step.use)
            constants.append(step.constants)
            step.inputs, step.constants = (), None
        if self.wanted:
            piece.outputs = tuple([self._source(ref) for ref in self.wanted])
            piece.cells = [ref[2] for ref in self.wanted]
        for source in reversed(piece.sources):
            uses.append(source.uses[-1])
            source.readers[piece] = None
            piece.error = source.error or piece.error
        uses.reverse()
        constants.reverse()
        piece.calls, piece.uses, piece.constants, piece.size = tuple(calls), uses, constants, len(calls)

    def _source(self, ref: Ref) -> Source:
        step, path, _ = ref
        source, sources = step.piece, self.piece.sources
        if source is self.piece:
            return step.index, path
        assert source is not None
        if (recall := sources.get(source)) is None:
            recall = sources[source] = Recall(len(sources), [], early=source.attempt is None)
        if step.use.streams or ref[2] is AFTER:
            return ~recall.index, ()
        if not (recall.paths and recall.paths[-1] == path):
            recall.paths.append(path)
        return ~recall.index, ((False, len(recall.paths) - 1),)


AFTER: list[Any] = []
"""In place of its cell, it marks a `Ref` whose value is not wanted."""


class Stretches(Agenda):
    idle: asyncio.Future[None] | None = None
    """Is done when no piece is running."""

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

    def cut(self) -> None:
        steps, fetches, apart = self.steps, self.fetches, self.executor.keeps
        self.steps, self.fetches = [], []
        cones = []
        for step in reversed(steps):
            cone, step.reader = step.reader, False
            if type(cone) is not Cone or step.usable or step.awaited or not _can_join(step, cone):
                if cone is False and step.use.streams and not step.usable:  # like a generator that is never read
                    self.live -= 1
                    continue
                step.piece = piece = Piece(self)
                piece.usable = step.usable
                piece.holds = piece.usable or cone is not False
                cones.append(cone := Cone(piece, (step.awaited,) if step.awaited else ()))
                step.awaited = None
            step.piece, step.index = cone.piece, len(cone.steps)
            cone.piece.variables = step.variables
            cone.steps.append(step)
            if step.inputs:
                cone.read(step.inputs, apart)
        cones.reverse()
        streams: dict[Piece, None] = {}
        for cone in cones + fetches:
            cone.describe()
            self.due.append(cone.piece)
            for source in cone.piece.sources:
                if source.streams:
                    streams[source] = None
        for stream in streams:  # all at once, or the first reader could shut out the second
            stream.name_readers()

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
            if self.unshown:
                self.fail(next(iter(self.unshown.values())))
            elif not self.running and self.idle is not None:
                service.wake(self.idle)

    def fail(self, error: MakeError) -> None:
        self.interrupt(functools.partial(_raise, error))

    def close(self) -> None:
        """Cancel what is left, and have the actors let go of what they hold."""
        self.over = True
        pieces: list[Any] = list(self.pieces)
        for piece in reversed(pieces):  # readers first
            piece.dispose()
        self.unpin()
        if self.writer is not None and not self.loop.is_closed():
            self.writer.settle()
        tables: tuple[Any, ...] = self.pieces, self.due, self.unshown, self.steps, self.fetches
        for table in tables:
            table.clear()


def _can_join(step: Step, cone: Cone) -> bool:
    """Return whether a step's propagated variables are the piece's."""
    return not cone.steps or step.variables is cone.piece.variables


def _raise(error: MakeError) -> NoReturn:
    raise error()
