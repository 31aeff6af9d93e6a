"""`IncrementalIndex`, a ready-made remote object that numbers the rows of chunks which are read in parallel."""

from __future__ import annotations

import operator

from .guards import Guard, guarded


class IncrementalIndex:
    """A remote object that tells each chunk of a table how many rows come before it.

    Use it to give consecutive numbers to the rows of chunks that are read in parallel, when their lengths are not known
    in advance. Create it in a scope that the executions share, such as that of one `graph.map`, and have each chunk
    call `offset`.

    The executions that wait for each other must be able to be in flight together. It is enough to start them in the
    order of their positions.

    Example:
        ```python
        import asyncdag


        class Reader(asyncdag.Actor):
            async def read(self, position, text):
                rows = text.split()
                index = await asyncdag.current_state().create("rows", asyncdag.IncrementalIndex, exist_ok=True)
                start = await index.offset(position, len(rows))
                return dict(enumerate(rows, start))


        reader = Reader.remote()
        async with asyncdag.compile(lambda chunk: reader.read.bind(chunk[0], chunk[1])) as graph:
            async for rows in graph.map(enumerate(["a b", "", "c d e"])):
                print(rows)
        ```

        ```text
        {0: 'a', 1: 'b'}
        {}
        {2: 'c', 3: 'd', 4: 'e'}
        ```
    """

    def __init__(self) -> None:
        self._offsets = [0]
        """The offset of each position, up to and including the first position whose length is unknown."""
        self._ahead: dict[int, int] = {}
        """By position: the lengths that have been reported for chunks after that first unknown one."""

    def _record(self, position: int, length: int) -> None:
        position, length = operator.index(position), operator.index(length)
        if position < 0 or length < 0:
            raise ValueError(f"A position and a length cannot be negative, but they are {position} and {length}.")
        offsets = self._offsets
        if position + 1 < len(offsets):
            known = offsets[position + 1] - offsets[position]
        else:
            known = self._ahead.setdefault(position, length)
        if known != length:
            raise ValueError(f"The chunk at position {position} has length {known}, so it cannot have {length}.")
        while len(offsets) - 1 in self._ahead:
            offsets.append(offsets[-1] + self._ahead.pop(len(offsets) - 1))

    def _knows(self, position: int, length: int) -> bool:
        return position < len(self._offsets)

    @guarded(Guard(_knows, barrier=True, prepare="_record", rank=lambda position, length: position))
    def offset(self, position: int, length: int) -> int:
        """Record a chunk's length, and wait until the lengths of all earlier chunks are known.

        Every position must be reported, even that of an empty chunk. Repeating a call is harmless. Cancelling ends the
        wait, but a length that has been recorded stays recorded.

        Args:
            position: The chunk's position, counting from 0.
            length: The number of rows in the chunk.

        Returns:
            The sum of the lengths at positions `0` to `position - 1`.

        Raises:
            ValueError: A number is negative, or another length has been recorded for this position.
            BrokenStateError: The call would have to wait, but an execution of the scope has failed for good or been
                cancelled. The wait is a barrier; see `when`.

        Example:
            ```python
            import asyncio

            import asyncdag

            async with asyncdag.open_state() as state:
                index = await state.create("rows", asyncdag.IncrementalIndex)
                print(await asyncio.gather(index.offset(2, 1), index.offset(0, 5), index.offset(1, 3)))
            ```

            ```text
            [8, 0, 5]
            ```
        """
        self._record(position, length)
        if not self._knows(position, length):
            raise LookupError(f"The chunk at position {len(self._offsets) - 1} has not told its length yet.")
        return self._offsets[position]
