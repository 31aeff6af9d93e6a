"""`FixedDriverBase`: the methods of `FixedDriver` that do not wait, which are apart so that Cython can compile them."""

from __future__ import annotations

from asyncio import get_running_loop
from collections.abc import Sequence
from typing import Any

from ..._plan.keys import digest
from ..._plan.placeholders import select
from ..._runtime.edges import Envelope
from ..._wire.payloads import Payload, own_all
from ..._wire.values import decode
from ..callback_waiter import SILENT
from ..deployments.attempt import Attempt
from ..deployments.deployment import InputSource
from ..deployments.endpoint import Targets
from ..execution import Execution
from ..executor import Executor
from ..runner import Runner
from ..work_ids import name_by_work


class FixedDriverBase:
    """The state of one execution of a fixed plan, and the `InputSource` of its attempts."""

    __slots__ = ("args", "execution", "feeds", "runner", "variables")

    def __init__(self, executor: Executor, targets: Targets, args: tuple[Any, ...]) -> None:
        self.execution = Execution(executor)
        self.runner = Runner(executor, targets)
        self.args = args
        self.feeds: Sequence[Payload] | None = None
        """The encoded inputs, if they have been captured in advance. Otherwise `inputs` encodes `args` as it sends."""
        self.variables: Payload = None
        """The encoded propagated variables and observer, once they have been captured."""

    def begin(self) -> bool:
        """Begin the execution, and return whether it was admitted without a wait."""
        admitted = self.execution.begin(self.runner.targets)
        if self.execution.inherited is not None:
            name_by_work(self.execution, self.runner.targets, self.work)
        return admitted

    def work(self) -> object:
        """Return the execution's arguments and routing keys."""
        keys = None if self.runner.choice is None else dict(self.runner.choice.keys)
        return self.args if self.feeds is None else [decode(feed) for feed in self.feeds], keys

    def read_keys(self) -> None:
        """Compute the digests of the plan's `key=` options from the arguments, unless `capture_early` has done so."""
        if self.runner.choice is None or not self.runner.plan.keys or self.feeds is not None:
            return
        self.runner.choice.keys = {
            position: key
            if isinstance(key, int)
            else digest(key.filled([select(path, self.args) for _, path in key.sources]))
            for position, key in self.runner.plan.keys.items()
        }

    def capture_early(self) -> None:
        """Capture the arguments before the execution begins, because their owner may be about to change them."""
        self.read_keys()
        self.feeds, self.args = own_all(self.execution.executor.pack(self.args)), ()

    def capture(self) -> None:
        """Encode and copy the inputs, so that an attempt that starts later sends them as they are at this moment."""
        execution = self.execution
        if self.feeds is None:
            self.feeds = own_all(execution.executor.pack(self.args))
        if self.variables is None and (execution.propagated or execution.observer):
            self.variables = execution.capture_variables(execution.propagated)

    def start(self, source: InputSource | None) -> Attempt:
        """Make an attempt, whose waiter is a future of the running loop."""
        loop = get_running_loop()
        return self.runner.start(source, self.execution.number, loop.create_future(), loop)

    def inputs(self, attempt: Attempt) -> tuple[Envelope, Sequence[Payload]]:
        """Return an attempt's envelope and its encoded inputs. The deployment calls this at the moment of sending."""
        execution = self.execution
        executor, context = execution.executor, None
        if executor.caches_outputs:
            self.capture()
            history = self.runner.note_sent(attempt, execution.budget)
            context = execution.context(attempt.id, history.sent - 1, execution.number, history.generation)
        elif not execution.is_plain or attempt.id != execution.number or executor.trace:
            if (execution.propagated or execution.observer) and self.variables is None:
                self.variables = execution.capture_variables(execution.propagated)
            context = execution.context(attempt.id, 0, execution.number, 0)
        feeds = executor.pack(self.args) if self.feeds is None else self.feeds
        return (attempt.id, attempt.route.replicas, context, self.variables), feeds

    def succeed(self, attempt: Attempt) -> Any:
        """End the execution, and return its result."""
        result = self.runner.result(attempt)
        self.execution.end()
        self.runner.close()
        return result

    def end(self, error: BaseException | None = None) -> None:
        """End the execution, cancelling its attempt if there is an `error`.

        This is idempotent, because a signal handler can raise in the middle of it.
        """
        try:
            if error is not None:
                self.runner.abandon()
                # Break a reference cycle: the future may hold the error, whose traceback holds the attempt.
                if self.runner.attempt is not None:
                    self.runner.attempt.waiter = SILENT
        finally:
            try:
                self.execution.end(error)
            finally:
                self.runner.close()
