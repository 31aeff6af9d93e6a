"""The function's waits: for the values of nodes, and for the items of a stream."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from typing import Any, Self

from ..._actor.context import aside
from ..._actor.streams import read_twice
from ..._errors import CompileError, Error
from ..._graph.shapes import BINDER
from ..._transport import service
from .agendas import MakeError
from .pieces import Piece
from .states import DONE, FAILED, used_too_late
from .stretches import Ref, Step, Stretches

_binder = BINDER.get  # or each wait would make a bound method


def check_owner(step: Step, binder: object) -> None:
    """Raise unless a step is of the execution that this code is running in."""
    if step.owner.over:
        problem = "belongs to an execution that has ended. Have the function return its value"
    elif binder is None:
        problem = "was awaited outside its execution. Await it in the graph's function, or in a task that this starts"
    elif binder is not step.owner.execution:
        problem = "belongs to another execution. Await it there, and pass its value"
    else:
        return
    raise CompileError(f"The node {step.use.name} {problem}.")


class Wait:
    error: MakeError | None = None

    def __init__(self, future: asyncio.Future[None], pieces: Sequence[Piece]) -> None:
        self.future = future
        self.pieces = pieces
        self.missing = 0
        for piece in pieces:
            piece.watchers.append(self)
            if piece.fetched is None:
                self.missing += 1
                if piece.state is FAILED:
                    self.notify(piece)

    def notify(self, piece: Piece) -> bool:
        if piece.state is DONE:
            self.missing -= 1
            if self.missing:
                return False
        elif piece.fetched is not None or self.error is not None:
            return False
        else:
            self.error = piece.error
            for other in self.pieces:  # now, since the execution may end before the waiting task wakes
                other.show()
        service.wake(self.future)
        return True


async def fetch(refs: Sequence[Ref]) -> Any:
    """Fill the cells of some different refs, and return the value of the last."""
    binder: object = _binder()
    for step, _, _ in refs:
        if step.owner.over or binder is not step.owner.execution:
            check_owner(step, binder)
    owner = step.owner
    if pieces := _pieces_for(owner, refs):
        wait = Wait(owner.loop.create_future(), pieces)
        try:
            owner.flush()
            if wait.missing:
                await wait.future
            if wait.error is not None:
                raise wait.error()
        except BaseException:
            _give_up(owner, wait, () if wait.error else refs)
            raise
        for piece in pieces:
            piece.watchers.remove(wait)
            owner.touch(piece)
        for piece in pieces:
            piece.deliver()
    return refs[-1][2][0]


def _pieces_for(owner: Stretches, refs: Sequence[Ref]) -> list[Piece]:
    """End the stretch, and return the pieces that bring what the function has not had yet."""
    pieces, whole = [], []
    dropped: dict[Step | None, list[Ref]] = {}
    for ref in refs:
        step, path, cell = ref
        if cell:
            continue
        if step.piece is None and not step.usable:
            # While the function runs, it may catch one node's exception, and the others have to go on.
            dropped.setdefault(None if owner.returned else step, []).append(ref)
        elif step.piece is not None and step.index:
            raise used_too_late(step.use.name)
        elif path or (step.piece is not None and not step.piece.cells):
            pieces.append(owner.fetch((ref,)))
        else:  # its own piece brings it
            whole.append(step)
            if step.piece is None:
                step.awaited, step.reader = (ref,), True
    for together in dropped.values():
        pieces.append(owner.fetch(together))
    owner.cut()
    if whole:
        pieces += [step.piece for step in whole if step.piece]
    return pieces


def _give_up(owner: Stretches, wait: Wait, cancelled: Sequence[Ref]) -> None:
    """End a wait that has not got its values. If it was `cancelled`, so are its nodes, unless others need them."""
    if owner.over or asyncio._get_running_loop() is not owner.loop:
        return
    owner.cut()  # new readers may need them
    for piece in wait.pieces:
        piece.watchers.remove(wait)
        owner.touch(piece)
        piece.show()
        if not piece.holds and (cancelled or not piece.has_calls):
            piece.cancel()
    nodes = {step.piece for step, _, _ in cancelled if step.piece is not None}
    candidates = list(nodes)
    while candidates:
        if not (piece := candidates.pop()).finished:
            piece.cancel()
            if piece.finished:  # it may have been all that needed another
                candidates += [source for source in piece.sources if source in nodes]
    owner.flush()


class Items:
    """The function's iterator over a streaming node. Dropping it closes it, as leaving a loop does."""

    _piece: Piece | None = None
    _failed = False

    def __init__(self, ref: Ref) -> None:
        self._step = step = ref[0]
        check_owner(step, BINDER.get())
        self._reading = False
        self._piece = step.owner.fetch((ref,))
        self._watcher = _ItemWatcher(self._piece)
        if not step.owner.scheduled:
            step.owner.schedule()

    def __aiter__(self) -> Self:
        if self._failed:
            raise self._no_more()
        if self._piece is None:
            raise read_twice(self._step.use.name)
        return self

    async def __anext__(self) -> Any:
        step, piece, watcher = self._step, self._piece, self._watcher
        check_owner(step, BINDER.get())
        if piece is None:
            raise self._no_more() if self._failed else StopAsyncIteration
        if self._reading:
            raise RuntimeError(f"The stream of {step.use.name} is being read by another task.")
        self._reading = True
        try:
            while True:
                attempt = piece.attempt
                inbox = attempt.inbox if attempt else None
                if inbox is not None and inbox.items:
                    piece.delivered = True
                    return inbox.take()
                if piece.finished:
                    if piece.returns:
                        piece.give_result()
                    raise StopAsyncIteration if piece.error is None else piece.error()
                if step.owner.due or step.owner.fetches:
                    step.owner.flush()
                elif attempt is not None and inbox is not None and not attempt.concluded:
                    await inbox.wait()
                else:
                    watcher.waiter = step.owner.loop.create_future()
                    await aside(watcher.waiter, "a stream to begin")
        except BaseException as error:
            self._failed = not isinstance(error, StopAsyncIteration)
            self._close()
            raise
        finally:
            self._reading = False

    def _no_more(self) -> Error:
        return Error(f"The stream of {self._step.use.name} was closed, as a wait for an item failed or was cancelled.")

    async def aclose(self) -> None:
        """Read no more. The stream is closed, unless it has other readers."""
        self._close()

    def _close(self) -> None:
        if self._piece is not None:
            self._piece = None
            self._step.owner.touch_from_anywhere(self._watcher)

    __del__ = _close


class _ItemWatcher:
    """Stands for an `Items` with its piece, which must not keep that alive."""

    def __init__(self, piece: Piece) -> None:
        self._piece = piece
        self.waiter: asyncio.Future[None] | None = None
        piece.watchers.append(self)

    def notify(self, piece: Piece) -> bool:
        if self.waiter is not None:
            service.wake(self.waiter)
        return False

    def advance(self) -> None:
        """Leave the stream."""
        piece = self._piece
        if self not in piece.watchers:
            return
        piece.watchers.remove(self)
        piece.show()
        if piece.returns:
            piece.give_result()
        sources = [] if piece.has_calls else list(piece.sources)
        for ended in (piece, *sources):
            ended.cancel()
        piece.agenda.touch(piece)
        self.notify(piece)


def close_streams(owner: Stretches, but: object) -> None:
    """Leave the streams that the function was reading. One that it returned gives its items before any failure."""
    if isinstance(but, Items):
        owner.cut()
    pieces: list[Any] = list(owner.pieces)
    for piece in pieces:
        for watcher in piece.watchers:
            if isinstance(but, Items) and but._watcher is watcher:
                piece.show()
            elif type(watcher) is _ItemWatcher:
                owner.touch(watcher)
