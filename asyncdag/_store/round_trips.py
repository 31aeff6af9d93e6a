"""`Connection`, which sends several statements to PostgreSQL in one round trip. Importing this module needs psycopg.

It uses libpq's pipeline mode through `psycopg.pq`. psycopg's own `Pipeline` spends as much time in Python as it saves.
"""

from __future__ import annotations

import select
from collections.abc import Sequence

import psycopg
from psycopg import errors, pq
from psycopg.adapt import PyFormat, Transformer

from .database import Row

_MAX_PREPARED = 500
_MAX_PREPARED_PARAMETERS = 100
"""A statement with more parameters has many rows, and is unlikely to come again with the same number and types."""


class Connection:
    """Queues statements, and sends them together. After an error, it can only be closed."""

    def __init__(self, connection: psycopg.Connection[Row]) -> None:
        self.close = connection.close
        self._libpq = connection.pgconn
        self._libpq.enter_pipeline_mode()
        self._encoding = connection.info.encoding
        self._transformer = Transformer(connection)
        self._prepared: dict[tuple[bytes, Sequence[int] | None], bytes] = {}
        """The names of the prepared statements, by their text and the types of their parameters."""

    def queue(self, statement: bytes, parameters: Sequence[object]) -> None:
        """Add a statement to the next round trip."""
        libpq, transformer = self._libpq, self._transformer
        values = transformer.dump_sequence(parameters, [PyFormat.AUTO] * len(parameters))
        types, formats = transformer.types, transformer.formats
        if len(parameters) > _MAX_PREPARED_PARAMETERS:
            libpq.send_query_params(statement, values, types, formats)
            return
        if (name := self._prepared.get((statement, types))) is None:
            name = self._prepared[statement, types] = b"asyncdag_%d" % len(self._prepared)
            libpq.send_prepare(name, statement, types)
        libpq.send_query_prepared(name, values, formats)

    def exchange(self) -> list[Row]:
        """Run the queued statements, and return the rows of the last. If one fails, the rest are not run."""
        rows = self._run_queued()
        if len(self._prepared) > _MAX_PREPARED:  # Not in `queue`, since nothing may precede `BEGIN` in a round trip.
            self._prepared.clear()
            self._libpq.send_query_params(b"DEALLOCATE ALL", None)
            self._run_queued()
        return rows

    def _run_queued(self) -> list[Row]:
        libpq, last = self._libpq, None
        libpq.pipeline_sync()
        while libpq.flush():
            self._wait(select.POLLIN | select.POLLOUT)
        while True:
            while libpq.is_busy():
                self._wait(select.POLLIN)
            if (result := libpq.get_result()) is None:  # This ends each statement's results.
                if libpq.status != pq.ConnStatus.OK:
                    raise psycopg.OperationalError("the connection is lost")
            elif result.status == pq.ExecStatus.PIPELINE_SYNC:
                break
            elif result.status == pq.ExecStatus.FATAL_ERROR:
                error = errors.error_from_result(result, self._encoding)
                raise error if error.sqlstate else psycopg.OperationalError(*error.args)  # The latter is libpq's own.
            else:
                last = result
        if last is None or not last.ntuples:
            return []
        self._transformer.set_pgresult(last)
        return self._transformer.load_rows(0, last.ntuples, tuple)

    def _wait(self, events: int) -> None:
        poll = select.poll()
        poll.register(self._libpq.socket, events)
        poll.poll()
        self._libpq.consume_input()
