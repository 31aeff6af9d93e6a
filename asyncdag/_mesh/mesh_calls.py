"""Runs a mesh's calls on all of its ranks, one call at a time. Everything here is on rank 0.

`MeshCalls.adapt` replaces the method of each caller's node with a `_Relay`. For each call, the relay starts a
`MeshCall`, which makes an attempt at a plan with a partition on every rank (see `_plan.ranks`).
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import weakref
from collections import OrderedDict, deque
from collections.abc import Coroutine, Sequence
from typing import Protocol, cast

from .._engine.callback_waiter import CallbackWaiter
from .._engine.deployments.attempt import Attempt
from .._engine.deployments.endpoint import Endpoint
from .._engine.executor import Executor
from .._engine.recovery import RetryPolicy, RetryVerdict, decide
from .._engine.runner import Runner
from .._plan.plan import MeshCaller, Node
from .._plan.ranks import plan_ranks, ranks_graph_id
from .._runtime.context import CURRENT
from .._runtime.edges import Envelope
from .._runtime.limiter import Limiter
from .._runtime.resources import ActorIdentity
from .._transport import service
from .._transport.link import Link
from .._wire.failures import Failure, Forwarded
from .._wire.messages import SKIP, Failed
from .._wire.payloads import BufferPayload, Payload
from .._wire.values import is_inert
from .._worker.bound_node import BoundNode, PartitionContext
from .._worker.call import Call
from .._worker.scatter import Shares
from .distributor import Distributor

_MAX_RECENT_ATTEMPTS = 1024
_MAX_PARTLY_FINISHED = 10_000
_BLOCKED_SECONDS = 0.3
"""How long rank 0's loop is given to send an exception that holds references, before a text-only copy is sent."""
_ENCODED = frozenset([tuple, BufferPayload])
"""The types of the payloads that need decoding. A payload of any other type is the value itself."""


class Supervision(Protocol):
    """What mesh calls need from the `Supervisor`."""

    endpoints: Sequence[Endpoint]
    spans_machines: bool
    killing: bool

    def on_call_interrupted(self) -> None:
        """Collapse the mesh, because some ranks may have begun a call that the others will never get."""

    def check_in_sync(self, mesh_call: MeshCall, failure: Failure) -> concurrent.futures.Future[None]:
        """Check the ranks after all have left a failed call.

        The future is done when the next call can start, or when the ranks are being killed.
        """


class BegunAttempts:
    """The attempts of one caller's partition for which a mesh call has begun.

    When the mesh collapses, the caller is sent this record, and knows that its other attempts did not run here. The
    latest ids are kept exactly, in `later`. To bound memory, every id up to `up_to` counts as begun.
    """

    def __init__(self, link: Link) -> None:
        self.link = link
        self.up_to = -1
        self.later: deque[int] = deque()

    def add(self, attempt_id: int) -> None:
        self.later.append(attempt_id)
        if len(self.later) > _MAX_RECENT_ATTEMPTS:
            self.up_to = max(self.up_to, self.later[0])
            self.later.popleft()

    def snapshot(self) -> tuple[int, list[int]]:
        """Return `up_to` and a copy of `later`. Any thread may call this."""
        later = list(self.later)
        return self.up_to, later


class MeshCalls:
    """The state that all the calls of one mesh share, including the limiter that runs them one at a time."""

    def __init__(self, supervisor: Supervision) -> None:
        self.supervisor = supervisor
        self.current: MeshCall | None = None
        self.begun: dict[int, BegunAttempts] = {}
        """By the port of the caller's partition on rank 0."""
        self.partly_finished: OrderedDict[str, Failure] = OrderedDict()
        """By step id: the failures of recent calls that only some of the ranks finished.

        A retry gets the same failure without running, since the ranks that finished would apply the call twice.
        """
        self._limiter = Limiter(1)

    def adapt(self, node: BoundNode) -> None:
        """Make a caller's node run a `_Relay` in place of its method, with its inputs left encoded."""
        partition = node.partition
        if partition.port not in self.begun:
            self.begun[partition.port] = BegunAttempts(partition.link)
            weakref.finalize(partition, self.begun.pop, partition.port).atexit = False
        relay = _Relay(self, partition, node.plan, self.begun[partition.port])
        node.actor, node.method, node.limiter = ActorIdentity(node.plan.actor, {}, relay), "start", self._limiter
        node.decode, node.has_templates, node.interruptible = _undecoded, False, False


def _undecoded(payload: Payload) -> Payload:
    return payload


class _CallersGraph:
    """The caller's graph, on whose behalf the ranks' partitions are installed."""

    def __init__(self, partition: PartitionContext) -> None:
        self.id, self.owner = ranks_graph_id(partition.graph), partition.owner
        self._partition = partition

    @property
    def closed(self) -> bool:
        return self._partition.graph_closed


class _Relay:
    """Runs in place of the method of one caller's node, and starts a `MeshCall` for each of the node's calls.

    The relay's plans are closed when the relay is garbage-collected, which is after the node's last call has ended.
    """

    def __init__(self, calls: MeshCalls, partition: PartitionContext, node: Node, begun: BegunAttempts) -> None:
        self.calls = calls
        self.begun = begun
        self._partition = partition
        self._node = node
        self._executors: dict[bool, Executor] = {}
        """By whether the plan is `checked`, which means that no rank starts until all have decoded their arguments."""
        self._distributor = Distributor(node, len(calls.supervisor.endpoints))

    def _prepare(self, checked: bool) -> Executor:
        supervisor, partition = self.calls.supervisor, self._partition
        caller = MeshCaller(partition.caller_port, partition.may_be_retried, bytes(partition.via))
        traits = {"checked": checked, "spans_machines": supervisor.spans_machines}
        plan = plan_ranks(self._node, len(supervisor.endpoints), caller, **traits)
        executor = self._executors[checked] = Executor(plan, RetryPolicy(), within=_CallersGraph(self._partition))
        weakref.finalize(self, executor.close).atexit = False
        return executor

    def start(self, *payloads: Payload) -> Coroutine[None, None, object]:
        call = cast(Call, CURRENT.get())
        if self.calls.partly_finished and (failure := self.calls.partly_finished.get(call.step())):
            raise Forwarded(failure)
        feeds = self._distributor.distribute(payloads)
        checked = not (self._all_or_none_decode(feeds[0]) and self._all_or_none_decode(call.variables))
        return MeshCall(self, self._executors.get(checked) or self._prepare(checked), call, feeds).run()

    def _all_or_none_decode(self, payload: Payload) -> bool:
        """Return whether a payload will decode on all ranks or on none, so that the unchecked plan is enough.

        That needs a payload whose decoding runs none of the user's code. A pickle may still import modules, and only
        the ranks of one machine are assumed to have the same ones.
        """
        return is_inert(payload) and not (type(payload) is tuple and self.calls.supervisor.spans_machines)


class MeshCall:
    """One call, run on all the ranks. It lasts until every rank has left the method, even if its caller cancels."""

    __slots__ = ("_call", "_ended", "_feeds", "_relay", "_runner", "failed", "number")

    def __init__(self, relay: _Relay, executor: Executor, call: Call, feeds: list[Payload]) -> None:
        self.number = call.attempt_id
        """The id of the caller's attempt. The attempt on the ranks has the same id."""
        self.failed = False
        """Whether a rank is known to have raised."""
        self._runner = Runner(executor, relay.calls.supervisor.endpoints, self.number)
        self._relay = relay
        self._call = call
        self._feeds = feeds
        self._ended: concurrent.futures.Future[None] | None = None

    def matches(self, deployment: int, attempt_id: int | None) -> bool:
        """Return whether a rank's report is about this call. With `attempt_id=None`, only the deployment must match."""
        may_have_run = self._runner.attempt is not None and self._runner.attempt.may_have_run
        return may_have_run and self._runner.deployment.port == deployment and attempt_id in (None, self.number)

    def ended(self) -> concurrent.futures.Future[None]:
        """Return a future that is done when every rank has left the call. Any thread may call this, but only once."""
        self._ended = ended = concurrent.futures.Future[None]()
        if self._relay.calls.current is not self:
            service.resolve(ended, None)
        return ended

    def inputs(self, attempt: Attempt) -> tuple[Envelope, Sequence[Payload]]:
        """Give the `Runner` each rank's arguments, in an envelope with the caller's context and variables."""
        call, feeds, self._feeds = self._call, self._feeds, []
        return (attempt.id, (), call.packed_context, call.variables), feeds

    async def run(self) -> object:
        """Run the call on every rank, and return the ranks' results without decoding them."""
        calls = self._relay.calls
        # Record the attempt before reading `killing`. `collapse`, on another thread, sets `killing` before it reads
        # `begun`, so at least one of the two threads sees what the other wrote.
        self._relay.begun.add(self.number)
        calls.current = self
        try:
            attempt = await self._until_all_have_left()
        except BaseException:
            if self._runner.attempt is not None and self._runner.attempt.may_have_run:
                calls.supervisor.on_call_interrupted()
                await self._until_killed()
            raise
        finally:
            calls.current = None
            if self._ended is not None:
                service.resolve(self._ended, None)
        if attempt.failure is not None:
            # A caller that was told of the failure early has cancelled this call. A cancelled call does not report its
            # failure, so count the error here.
            self._call.node.counters.errors += self._call.cancelled
            failure = attempt.failure._replace(partition=0)
            if attempt.may_have_run and any(value is not SKIP for value in attempt.values):
                self._refuse_repeats(failure)
            raise Forwarded(failure)
        results, attempt.values = attempt.values, []
        return results if _ENCODED.isdisjoint(map(type, results)) else Shares(results)

    def _refuse_repeats(self, failure: Failure) -> None:
        """Remember the failure of a call that some ranks finished, if a retry could repeat the call."""
        if self._call.ancestry().retriers:
            partly_finished = self._relay.calls.partly_finished
            partly_finished[self._call.step()] = failure._replace(final=True)
            if len(partly_finished) > _MAX_PARTLY_FINISHED:
                partly_finished.popitem(last=False)

    async def _until_all_have_left(self) -> Attempt:
        """Make the attempt on the ranks, and return it once every rank has left the method.

        If a rank or a link is lost, the mesh collapses, and this method does not return.
        """
        supervisor, runner = self._relay.calls.supervisor, self._runner
        while not supervisor.killing:
            wait, waiter = _UncancellableWait(), CallbackWaiter()
            waiter.callback = wait.end
            attempt = runner.start(self, self.number, waiter, asyncio.get_running_loop())
            await wait.over()
            if (failure := attempt.failure) is None:
                return attempt
            verdict = decide(runner.executor.policy, runner.failure_report(attempt), 0, free=False, own_scope=False)
            if verdict is RetryVerdict.RESEND:
                # Forget this attempt, so that the next one also gets the caller's id, by which the ranks report.
                runner.attempt = None
                continue
            if attempt.in_flight and not failure.is_fault:
                attempt.when_drained((wait := _UncancellableWait()).end)
                await wait.over()
            if failure.is_fault or (attempt.may_have_run and runner.deployment.damaged):
                break
            await _UncancellableWait.of(supervisor.check_in_sync(self, failure)).over()
            if not supervisor.killing:
                return attempt
        supervisor.on_call_interrupted()
        await self._until_killed()
        raise asyncio.CancelledError

    async def _until_killed(self) -> None:
        """Wait until this rank's loop is closed.

        Meanwhile the call sends no outcome, because the collapse will give the caller a better reason. The call also
        keeps its slot, so that no other call starts.
        """
        closed = _UncancellableWait()
        itself = self._call.resources.hub.itself
        if itself.open:
            itself.on_lost[closed] = lambda _: closed.end()
            await closed.over()

    def tell_caller(self, failure: Failure) -> None:
        """Send a rank's failure to the caller, without waiting for the other ranks. Any thread may call this."""
        partition = self._call.node.partition
        failure = failure._replace(partition=partition.port, node=self._call.node.plan.id)
        payload = failure.pack()
        if type(payload) is not BufferPayload:
            partition.link.send_now(Failed(partition.caller_port, self.number, payload))
        elif not payload.refs:
            # Only the link's own loop can send a `BufferPayload`, so flatten it into a plain pickle.
            partition.link.send_now(Failed(partition.caller_port, self.number, (b"".join(payload.chunks),)))
        else:
            # References can be sent only by rank 0's loop. That may be blocked, so follow up with a text-only copy.
            service.post(
                partition.resources.loop, partition.link.send_now, Failed(partition.caller_port, self.number, payload)
            )
            assert failure.exception is not None
            text = failure.exception._replace(pickled=None, flaw="holds references that a blocked rank 0 cannot send")
            service.call_later(_BLOCKED_SECONDS, self.tell_caller, failure._replace(exception=text))


class _UncancellableWait:
    """A one-shot event whose waiter ignores cancellation."""

    __slots__ = ("_ended", "_error", "_waiter")

    def __init__(self) -> None:
        self._ended = False
        self._error: BaseException | None = None
        self._waiter: asyncio.Future[None] | None = None

    @classmethod
    def of(cls, future: concurrent.futures.Future[None]) -> _UncancellableWait:
        """Return a wait that ends when `future` is done."""
        wait, loop = cls(), asyncio.get_running_loop()
        future.add_done_callback(lambda _: service.post(loop, wait.end))
        return wait

    def end(self, error: BaseException | None = None) -> None:
        self._ended, self._error = True, self._error or error
        if self._waiter is not None:
            service.wake(self._waiter)

    async def over(self) -> None:
        """Wait until `end` has been called. If `end` was given an error, raise it."""
        while not self._ended:
            self._waiter = asyncio.get_running_loop().create_future()
            try:
                await self._waiter
            except asyncio.CancelledError:
                continue
        if self._error is not None:
            try:
                raise self._error
            finally:
                self._error = None  # Break the reference cycle through this frame.
