"""On rank 0: running a mesh's calls on all of its ranks, one at a time."""

from __future__ import annotations

import asyncio
import concurrent.futures
import functools
import weakref
from collections import deque
from collections.abc import Coroutine, Sequence
from typing import Protocol, cast

from .._actor.calls import Call
from .._actor.context import CURRENT
from .._actor.edges import Heading
from .._actor.limits import Limiter
from .._actor.nodes import BoundNode, SiteContext
from .._actor.resources import ActorIdentity
from .._actor.scattering import Shares
from .._caller.deployments.attempts import Attempt
from .._caller.deployments.endpoints import Endpoint
from .._caller.executions.attempting import Attempter
from .._caller.executions.executors import Executor
from .._codec.failures import Failure, Forwarded
from .._codec.payloads import BufferPayload, Payload
from .._codec.values import is_inert
from .._graph.plans import Node, RanksCaller
from .._graph.ranks import plan_ranks, ranks_graph
from .._graph.retries import Policy
from .._protocol.messages import Failed
from .._transport import service
from .._transport.links import Link
from .dealing import Dealer

_REMEMBERED = 1024
_BLOCKED_SECONDS = 0.3
_ENCODED = frozenset([tuple, BufferPayload])
"""Any other payload is its own value."""


class Mesh(Protocol):
    endpoints: Sequence[Endpoint]
    spans_machines: bool
    ending: bool

    def lose_track(self) -> None:
        """Some ranks may have begun a call that others never will."""

    def check_in_step(self, turn: Turn, failure: Failure) -> concurrent.futures.Future[None]:
        """All ranks have left a call that failed. The future is for when the next can start, or the mesh is ending."""


class Begun:
    """The attempts that one site has begun. The older ones are known only by the highest of their ids."""

    def __init__(self, link: Link) -> None:
        self.link = link
        self.up_to = -1
        self.later: deque[int] = deque()

    def add(self, attempt_id: int) -> None:
        self.later.append(attempt_id)
        if len(self.later) > _REMEMBERED:
            self.up_to = max(self.up_to, self.later[0])
            self.later.popleft()

    def snapshot(self) -> tuple[int, list[int]]:
        """Any thread may ask."""
        later = list(self.later)
        return self.up_to, later


class Turns:
    def __init__(self, mesh: Mesh) -> None:
        self.mesh = mesh
        self.current: Turn | None = None
        self.begun: dict[int, Begun] = {}
        """By the port of the site."""
        self._limiter = Limiter(1)

    def adapt(self, node: BoundNode) -> None:
        site = node.site
        if site.port not in self.begun:
            self.begun[site.port] = Begun(site.link)
            weakref.finalize(site, self.begun.pop, site.port).atexit = False
        relay = _Relay(self, site, node.plan, self.begun[site.port])
        node.actor, node.method, node.limiter = ActorIdentity(node.plan.actor, {}, relay), "start", self._limiter
        node.decode, node.has_templates, node.interruptible = _as_it_is, False, False


def _as_it_is(payload: Payload) -> Payload:
    return payload


class _CallersGraph:
    """The ranks' sites are installed in the name of the graph that the mesh's node is in."""

    def __init__(self, site: SiteContext) -> None:
        self.id, self.owner = ranks_graph(site.graph), site.owner
        self._site = site

    @property
    def closed(self) -> bool:
        return self._site.graph_closed


class _Relay:
    """Runs in place of one node's method. Its plans are dropped with it, when the node's last call has ended."""

    def __init__(self, turns: Turns, site: SiteContext, node: Node, begun: Begun) -> None:
        self.turns = turns
        self.begun = begun
        self._site = site
        self._node = node
        self._executors: dict[bool, Executor] = {}
        self._dealer = Dealer(node, len(turns.mesh.endpoints))

    def _prepare(self, checked: bool) -> Executor:
        mesh, site = self.turns.mesh, self._site
        caller = RanksCaller(site.caller_port, site.may_be_retried, bytes(site.via))
        traits = {"checked": checked, "spans_machines": mesh.spans_machines}
        plan = plan_ranks(self._node, len(mesh.endpoints), caller, **traits)
        executor = self._executors[checked] = Executor(plan, Policy(), within=_CallersGraph(self._site))
        weakref.finalize(self, executor.close).atexit = False
        return executor

    def start(self, *payloads: Payload) -> Coroutine[None, None, object]:
        feeds = self._dealer.deal(payloads)
        call = cast(Call, CURRENT.get())
        checked = not (self._all_or_none_decode(feeds[0]) and self._all_or_none_decode(call.heading[3]))
        return Turn(self, self._executors.get(checked) or self._prepare(checked), call, feeds).run()

    def _all_or_none_decode(self, payload: Payload) -> bool:
        """Ranks on one machine have the same modules, and a payload that is no pickle needs none."""
        return is_inert(payload) and not (type(payload) is tuple and self.turns.mesh.spans_machines)


class Turn(Attempter):
    """One call of the mesh. It lasts until every rank has left it, whatever its caller does."""

    detailed = False
    attempt = None
    failed = False
    """Whether a rank is known to have raised."""
    _ended: concurrent.futures.Future[None] | None = None

    def __init__(self, relay: _Relay, executor: Executor, call: Call, feeds: list[Payload]) -> None:
        self.executor = executor
        self.targets = relay.turns.mesh.endpoints
        self.number = call.heading[0]
        self._relay = relay
        self._call = call
        self._feeds = feeds

    def is_on(self, deployment: int, attempt_id: int | None) -> bool:
        return self.attempt is not None and self.deployment.port == deployment and attempt_id in (None, self.number)

    def ended(self) -> concurrent.futures.Future[None]:
        """From any thread, once: return a future for when every rank has left."""
        self._ended = ended = concurrent.futures.Future[None]()
        if self._relay.turns.current is not self:
            service.resolve(ended, None)
        return ended

    def inputs(self, attempt: Attempt) -> tuple[Heading, Sequence[Payload]]:
        (_, _, context, variables), feeds, self._feeds = self._call.heading, self._feeds, []
        return (attempt.id, (), context, variables), feeds

    async def run(self) -> object:
        turns = self._relay.turns
        self._relay.begun.add(self.number)  # before looking at `ending`, so one of two threads sees the other
        turns.current = self
        try:
            attempt = await self._until_all_have_left()
        except BaseException:
            if self.attempt is not None and self.attempt.taken:
                turns.mesh.lose_track()
                await self._until_killed()
            raise
        finally:
            turns.current = None
            if self._ended is not None:
                service.resolve(self._ended, None)
        if attempt.failure is not None:
            self._call.node.tally.errors += self._call.cancelled  # as its caller has heard, and so it is not reported
            raise Forwarded(attempt.failure._replace(site=0))
        results, attempt.values = attempt.values, []
        return results if _ENCODED.isdisjoint(map(type, results)) else Shares(results)

    async def _until_all_have_left(self) -> Attempt:
        mesh = self._relay.turns.mesh
        while not mesh.ending:
            signal = _Signal()
            attempt = self.start_attempt(self, cast(asyncio.Future[None], signal))
            if not attempt.concluded:
                await signal.wait()
            if attempt.failure is None:
                return attempt
            if not attempt.taken and self.may_go_elsewhere(attempt):
                continue
            if attempt.in_flight and not attempt.failure.is_fault:
                signal = _Signal()
                attempt.on_drained = functools.partial(signal.set_result, None)
                await signal.wait()
            if attempt.failure.is_fault or (attempt.taken and self.deployment.damaged):
                break
            await _Signal.of(mesh.check_in_step(self, attempt.failure)).wait()
            if not mesh.ending:
                return attempt
        mesh.lose_track()
        await self._until_killed()
        raise asyncio.CancelledError

    async def _until_killed(self) -> None:
        """Send nothing, as the mesh's collapse will say more, and let no other call start."""
        closed = _Signal()
        itself = self._call.resources.hub.itself
        if itself.open:
            itself.on_lost[closed] = lambda _: closed.set_result(None)
            await closed.wait()

    def tell_caller(self, failure: Failure) -> None:
        """From any thread: send a rank's failure on, without waiting for the others to leave."""
        site = self._call.node.site
        failure = failure._replace(site=site.port)
        payload = failure.pack()
        if type(payload) is not BufferPayload:
            site.link.send_now(Failed(site.caller_port, self.number, payload))
        elif not payload.refs:  # only the link's own loop can send this kind
            site.link.send_now(Failed(site.caller_port, self.number, (b"".join(payload.chunks),)))
        else:
            service.post(site.resources.loop, site.link.send_now, Failed(site.caller_port, self.number, payload))
            assert failure.exception is not None
            text = failure.exception._replace(pickled=None, flaw="holds references that a blocked rank 0 cannot send")
            service.call_later(_BLOCKED_SECONDS, self.tell_caller, failure._replace(exception=text))


class _Signal:
    """Stands in for an attempt's future. Cancelling its waiter does nothing."""

    _done = False
    _error: BaseException | None = None
    _waiter: asyncio.Future[None] | None = None

    @classmethod
    def of(cls, future: concurrent.futures.Future[None]) -> _Signal:
        signal, loop = cls(), asyncio.get_running_loop()
        future.add_done_callback(lambda _: service.post(loop, signal.set_result, None))
        return signal

    def done(self) -> bool:
        return self._done

    def set_result(self, error: BaseException | None) -> None:
        self._done, self._error = True, error
        if self._waiter is not None:
            service.wake(self._waiter)

    set_exception = set_result

    async def wait(self) -> None:
        while not self._done:
            self._waiter = asyncio.get_running_loop().create_future()
            try:
                await self._waiter
            except asyncio.CancelledError:
                continue
        if self._error is not None:
            raise self._error
