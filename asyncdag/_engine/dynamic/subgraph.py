"""`Subgraph`, a group of nodes that are sent together, and its life cycle.

Only a subgraph's last node can be used from outside it, so one attempt with one outcome serves all its nodes. A fetch
is a subgraph too, which ends in the values that the function awaits, and may have no calls at all.

A subgraph ends in three stages:

- It is *finished* when its state is `DONE` or `FAILED`.
- It *settles* when its attempt is over for good. It then stops counting as running, and as a reader of its sources.
- It is *retired* when nothing can use its value, or could need it for a retry. The scheduler then forgets it.

A retry can reset a subgraph that is done, even after it has settled.
"""

from __future__ import annotations

import asyncio
import functools
from typing import Protocol, cast

from ..._wire.failures import Failure
from ..._wire.payloads import Payload
from ..._wire.values import decode
from ..deployments.attempt import Attempt
from ..runner import Runner
from .delivery import Delivery
from .failures import MakeError, was_cancelled
from .held_value import HeldValue, Recall
from .scheduler import Scheduler
from .sender import Sender
from .states import DONE, FAIL, FAILED, FORCE_DONE, RECOVER, RECOVERING, RESET, SEND, SUCCEED, WAITING, SubgraphState


class Watcher(Protocol):
    """Something that waits for a subgraph's delivery: an await, a stream's iterator, or another subgraph's key.

    A subgraph that has a watcher is neither cancelled as unwanted, nor retired.
    """

    def notify(self, subgraph: Subgraph) -> bool:
        """Called when the subgraph has finished, or its stream has begun.

        Return `True` if the watcher is about to enqueue the subgraph, which then need not enqueue itself.
        """

    def withdraw(self, subgraph: Subgraph) -> None:
        """Called when a retry has made the values that the subgraph brought out of date. It will bring new ones."""


class PendingKeys(Protocol):
    """What a subgraph needs of its `KeyWatcher`, which cannot be imported here without a cycle."""

    def subgraphs(self) -> list[Subgraph]:
        """Return the fetches that bring the keys."""

    def take(self) -> bool:
        """Give the subgraph's sender the keys if all have arrived, and return whether they have."""

    def leave(self) -> None:
        """Stop waiting for the keys."""


class RetryHandlerLike(Protocol):
    """What a subgraph needs of the `RetryHandler`, which cannot be imported here without a cycle."""

    def recover(self, subgraph: Subgraph) -> None:
        """Decide what follows for a subgraph that is `RECOVERING`."""

    def replace(self, source: Subgraph, reader: Subgraph) -> bool:
        """Restore a value that `reader` needs. Return whether it is held again, or else enqueue the reader later."""

    def accept(self, subgraph: Subgraph) -> bool:
        """With retries: check the result of a successful attempt, and return whether the subgraph may settle."""


class Subgraph:
    """The state machine of one group of nodes. Events enqueue it in the scheduler, which then calls `advance`."""

    __slots__ = (
        "_retry_handler",
        "blocker",
        "builder",
        "cancelled",
        "delivery",
        "error",
        "handled",
        "has_calls",
        "held",
        "keys",
        "reader_cancelled",
        "scheduler",
        "sender",
        "settled",
        "size",
        "sources",
        "state",
        "watchers",
    )

    def __init__(self, scheduler: Scheduler, retry_handler: RetryHandlerLike, number: int) -> None:
        self.scheduler = scheduler
        self._retry_handler = retry_handler
        self.sender = Sender(scheduler, number)
        self.held: HeldValue[Subgraph] | None = None
        """The last node's value, if other subgraphs read it or may come to."""
        self.delivery: Delivery | None = None
        """Set if the subgraph brings something to the function."""
        self.sources: dict[Subgraph, Recall] = {}
        """The subgraphs whose held values this one reads, with what it reads from each."""
        self.keys: PendingKeys | None = None
        """Set while the subgraph is waiting for routing keys."""
        self.watchers: list[Watcher] = []
        self.state: SubgraphState = WAITING
        self.blocker: Subgraph | asyncio.Task[None] | None = None
        """What keeps the subgraph from being sent: a source, or the task that pauses before a retry."""
        self.error: MakeError | None = None
        """Why the subgraph has failed. A failed source sets this in advance, and `advance` then fails the subgraph."""
        self.settled = self.cancelled = self.handled = self.reader_cancelled = False
        """`cancelled` says that `cancel` has failed the subgraph, and `handled` that `mark_handled` has reached it.

        `reader_cancelled` says that one of its readers was cancelled, so that it is cancelled too once nothing else
        needs it.
        """
        self.size = 0
        """How much the subgraph contributes to `Scheduler.live_nodes`."""
        self.has_calls = False
        """Whether it runs any methods, as opposed to only bringing held values to the function."""
        self.builder: object = None
        """The builder of a subgraph with several calls, kept so that it can be split if it fails before any has run."""
        scheduler.subgraphs[self] = None
        scheduler.running += 1

    @property
    def finished(self) -> bool:
        return self.state is DONE or self.state is FAILED

    @property
    def attempt(self) -> Attempt | None:
        """The latest attempt, if there has been one."""
        return self.sender.runner.attempt if self.sender.runner else None

    def advance(self) -> None:
        """Do whatever has become possible: settle or recover, clean up if nothing needs the subgraph, or send it."""
        held = self.held
        if not self.settled:
            if self.state is DONE:
                if held is None or not self.scheduler.executor.caches_outputs or self._retry_handler.accept(self):
                    self._settle()
            elif self.state is FAILED:
                self._settle_unless_siblings_run()
            elif self.error is not None:  # A source has failed.
                self.fail(self.error)
            elif self.state is RECOVERING:
                self._retry_handler.recover(self)
        if not (self.watchers or (self.state is DONE and self.scheduler.executor.keeps_all)):
            if held is not None and self.settled and self.state is DONE and self.sender.spec is not None:
                self._truncate_lineage(held)
            if held is None or not held.readers:
                self._clean_up_if_unused()
        if self.state is WAITING and (not (self.sources or self.keys or self.blocker) or self._can_be_sent()):
            self.state = SEND[self.state]
            try:
                self.sender.send(self, held)
            except Exception as error:
                self.on_attempt_update(error)

    # Starting

    def _can_be_sent(self) -> bool:
        """Return whether any pause is over, every source's value is held, and the keys have arrived.

        Along the way this sets `blocker`, starts the recovery of lost values, and fails the subgraph if a source has
        failed.
        """
        if type(self.blocker) is asyncio.Task and not self.blocker.done():
            return False
        self.blocker = None
        for source, recall in reversed(self.sources.items()):
            # The newest source comes first, as it is the likeliest not to be ready.
            if recall.held.is_held():
                continue
            if source.error is not None:
                self.fail(source.error)
                return False
            if not source.settled:
                self.blocker = source
                return False
            if not self._retry_handler.replace(source, self):
                if self.state is not WAITING:
                    return False
                self.blocker = source
        return self.blocker is None and (self.keys is None or self.keys.take())

    def unblock_readers(self) -> None:
        """Enqueue the readers that are waiting for this subgraph."""
        for reader in self.held.readers if self.held else ():
            if reader.blocker is self:
                self.scheduler.enqueue(reader)

    # News of the attempt

    def on_attempt_update(self, error: BaseException | None) -> None:
        """Record that the attempt has concluded or begun its stream, or that sending it has raised `error`."""
        sender, enqueued = self.sender, False
        attempt = sender.runner.attempt if sender.runner else None
        if error is not None or attempt is None or attempt.failure is not None or attempt.returned is not None:
            self.state, sender.raised = RECOVER[self.state], error
        elif not attempt.concluded:
            self._notify()
            return
        else:
            self.state = SUCCEED[self.state]
            if (held := self.held) is not None:
                self._note_end(held, attempt)
            if (delivery := self.delivery) is not None and delivery.fetched is None:
                # If `fetched` was set already, this attempt only remade a value that had been delivered.
                delivery.fetched = attempt
                for watcher in self.watchers:
                    enqueued |= watcher.notify(self)
        sender.stop_listening()
        if not enqueued:
            self.scheduler.enqueue(self)

    def _note_end(self, held: HeldValue[Subgraph], attempt: Attempt) -> None:
        """Update the held value after a successful attempt."""
        if held.holder is not None:
            held.holder.is_final = True
        runner = self.sender.runner
        if held.use.streams and runner is not None and (partition := runner.result(attempt)):
            # The attempt at a held stream succeeds even if the stream fails, as the stream's readers raise that. Its
            # result is then the partition that failed, which a reader's retry needs to know.
            attempt.blamed = runner.deployment.link_to(partition)

    def deliver(self) -> None:
        """Give the function the values that the subgraph has brought."""
        delivery, runner = self.delivery, self.sender.runner
        assert delivery is not None and runner is not None
        if delivery.whole is not None and self.held is None:
            for source in self.sources:
                # The source is about to get a backup, and can then release its own sources.
                self.scheduler.enqueue(source)
        delivery.fill_cells(runner)

    def _notify(self) -> None:
        for watcher in self.watchers:
            watcher.notify(self)

    def failed_too(self, failure: Failure) -> None:
        """Note that another node of the failed attempt has failed, so that its failure is logged."""
        if not failure.is_fault:
            self.scheduler.failure_state.failures.add(failure)

    def returned_late(self, payload: Payload) -> None:
        """End the execution, as another node of the failed attempt has raised `Return`."""
        self.scheduler.run.interrupt(functools.partial(decode, payload))

    def ran_out(self) -> None:
        """Let a failed subgraph settle, now that none of its attempt's nodes is running."""
        if self.state is FAILED and not self.scheduler.over:
            self.scheduler.enqueue_threadsafe(self)

    # Failing

    def end_with_return(self) -> None:
        """End the execution with the value that one of the subgraph's nodes has given to `Return`."""
        runner = cast(Runner, self.sender.runner)
        self.scheduler.run.interrupt(functools.partial(runner.result, cast(Attempt, runner.attempt)))

    def fail(self, error: MakeError, *, let_siblings_finish: bool = False) -> None:
        """Fail the subgraph for good, pass the error on to its readers, and notify its watchers.

        With `let_siblings_finish`, the attempt is not cancelled, so its nodes that do not depend on the failure still
        run.
        """
        was_done, attempt = self.state is DONE or bool(self.held and self.held.retry_info.verifying), self.attempt
        self.state, self.error = FAIL[self.state], error
        builder, self.builder = self.builder, None
        if builder is not None and not (
            self.cancelled or self.scheduler.returned or (attempt and attempt.may_have_run)
        ):
            self.scheduler.bind_buffer.split_failed(builder)
        self._end_pause()
        self.sender.stop_listening()
        if not let_siblings_finish:
            self.cancel_attempt()
        if (held := self.held) is not None:
            for reader in held.readers:
                if reader.state is FAILED:
                    reader.cancel_attempt()
                elif reader.state is WAITING or not was_done:
                    # If the value had been made, readers that are already sent may have read it, and so are spared.
                    reader.error = reader.error or error
                    self.scheduler.enqueue(reader)
            self._release(held)
        self._notify()
        if self.settled:
            # The subgraph had succeeded, and its value was lost afterwards.
            self._release_sources()
        else:
            self._settle_unless_siblings_run()
        self.scheduler.enqueue(self)

    def cancel_attempt(self) -> None:
        """Cancel the attempt, if there is one. The stream items that have arrived so far can still be read."""
        if (runner := self.sender.runner) is not None:
            runner.abandon(keep_items=True)

    def cancel(self) -> None:
        """Cancel the subgraph, unless it has finished or has a watcher or a reader. A later use of its node raises."""
        if not (self.finished or self.watchers or (self.held and self.held.readers)):
            self.cancelled = True
            use = self.sender.last_use
            self.fail(functools.partial(was_cancelled, use.name, use.streams))

    def abort(self) -> None:
        """Cancel the subgraph even if something needs it. Its waits raise `CancelledError`."""
        self.builder = None
        if not self.finished:
            self.fail(asyncio.CancelledError)
        elif not self.settled:
            self.cancel_attempt()

    # Running again

    def stop(self) -> None:
        """Cancel the attempt and any pause, and release the held value. The state does not change."""
        self._end_pause()
        self.sender.stop_listening()
        if (runner := self.sender.runner) is not None:
            if runner.attempt is not None and runner.attempt.may_have_run:
                self.builder = None
            runner.abandon()
        if self.held is not None:
            self._release(self.held)

    def _release(self, held: HeldValue[Subgraph]) -> None:
        """Release the held value, but only once the attempts of its readers have drained too.

        A reader that is still running may not have recalled the value yet, and would wait for it for ever.
        """
        held.release(self.scheduler, [self.attempt, *[reader.attempt for reader in held.readers]])

    def _end_pause(self) -> None:
        if isinstance(self.blocker, asyncio.Task) and not self.scheduler.loop.is_closed():
            self.blocker.cancel()

    def reset(self) -> None:
        """Go back to `WAITING`, to be sent again. A settled subgraph becomes a reader of its sources once more."""
        self.stop()
        if self.settled:
            self.settled = False
            self.scheduler.running += 1
            for recall in self.sources.values():
                recall.held.readers[self] = recall.held.dependants.pop(self)
        self.state = RESET[self.state]
        self.scheduler.enqueue(self)

    def force_done(self) -> None:
        """Stop the subgraph and count it as done, although its attempt has not succeeded."""
        self.stop()
        self.state = FORCE_DONE[self.state]
        self._settle()

    # Ending

    def _settle_unless_siblings_run(self) -> None:
        """Settle a failed subgraph, unless its other nodes are being left to finish. `ran_out` tells when they have."""
        if (attempt := self.attempt) is None or attempt.late_listener is None:
            self._settle()

    def _settle(self) -> None:
        """Stop counting as running, and as a reader. Enqueue the sources, which may no longer be needed."""
        scheduler, sender, succeeded = self.scheduler, self.sender, self.state is DONE
        may_run_again = succeeded and scheduler.executor.caches_outputs
        self.settled, self.blocker, self.builder = True, None, None
        scheduler.running -= 1
        sender.finish(may_run_again)
        if self.keys is not None:
            self.keys.leave()
        if self.held is not None and self.held.readers:
            self.unblock_readers()
        for source, recall in self.sources.items():
            recall.held.remove_reader(self, succeeded=succeeded, may_run_again=may_run_again)
            source.reader_cancelled |= self.cancelled and self.has_calls
            scheduler.enqueue(source)
        if succeeded and not may_run_again:
            self.sources = {}

    def _truncate_lineage(self, held: HeldValue[Subgraph]) -> None:
        """Release the sources if the subgraph will never run again: its value has a backup, or its lineage is cut."""
        if self.delivery is not None:
            self.delivery.back_up(retries=True)
        if held.retry_info.backup is not None or held.retry_info.lineage_cut:
            self._release_sources()

    def _clean_up_if_unused(self) -> None:
        """Retire or cancel a subgraph that has no watchers or readers, unless it is still needed.

        An unfinished subgraph is normally left to run, for its side effects. It is stopped only if it is a stream that
        nothing will read, or if one of its readers was cancelled.
        """
        held = self.held
        usable = held is not None and held.usable
        if self.settled:
            if not usable:
                self.scheduler.live_nodes -= self.size
                self.size = 0
                if held is None or not held.dependants:
                    self._retire()
                elif held.retry_info.mutated:
                    # A reader that runs again needs a new object, so there is no point in holding this one.
                    held.release(self.scheduler)
        elif not self.finished and (not usable or self.scheduler.returned):
            use = self.sender.last_use
            if use.streams and held is not None and held.dependants and not usable:
                self.force_done()  # Unlike cancelling, this leaves the stream able to run again for a dependant.
            elif self.reader_cancelled or (use.streams and not use.eager):
                self.cancel()

    def _retire(self) -> None:
        """Leave the scheduler, and release the held value and all that was kept for retries. This is idempotent."""
        if self.scheduler.subgraphs.pop(self, self) is None:
            if self.held is not None:
                self.held.release(self.scheduler, (self.attempt,))
            self.sender.close()
            if self.sources and self.state is DONE:
                self._release_sources()

    def _release_sources(self) -> None:
        """Give up the ability to run again, and stop being a dependant of the sources.

        The values that the subgraph has read count as exposed from here on, since what it made of them cannot be
        remade.
        """
        for source, recall in self.sources.items():
            if recall.held.dependants.pop(self, None) is not None:
                recall.held.far.pop(self, None)
                recall.held.retry_info.exposed |= recall.brings_data
                self.scheduler.enqueue(source)
        self.sources, self.sender.spec = {}, None

    def dispose(self) -> None:
        """Cancel the subgraph and drop all its references, because the run of the function is over."""
        if not self.finished:
            self.state, self.error = FAIL[self.state], asyncio.CancelledError
            self._notify()
        self.stop()
        self.sender.finish(may_run_again=False)
        self.sender.close()
        if (held := self.held) is not None:
            held.readers, held.dependants, held.far = {}, {}, {}
        for subgraph in self.keys.subgraphs() if self.keys else ():
            subgraph.watchers.clear()  # Break the reference cycle.
        self.sources, self.watchers, self.blocker, self.builder, self.keys = {}, [], None, None, None
