"""`KeyedCall`, which sends one call to its key's host, and sends it again until it has an outcome."""

from __future__ import annotations

import asyncio
import contextlib
import functools
from collections.abc import AsyncGenerator, Awaitable, Sequence
from typing import Any, cast

from .._api.remote_calls import call_executor
from .._durable.step_parent import StepParent
from .._engine.deployments.attempt import Attempt
from .._engine.deployments.endpoint import Endpoint
from .._engine.execution import Inheritance, current_parent
from .._engine.fixed.driver import FixedDriver
from .._engine.scopes import Scopes
from .._errors import ActorDiedError, Error, RecoveryFailed, Return
from .._interfaces import Gone
from .._parts import parts
from .._plan.digests import digest_work
from .._plan.specs import MethodSpec
from .._runtime.context import CURRENT, KEYED_ACTOR, KEYED_STREAMS, wait_without_slot
from .._runtime.edges import Envelope
from .._runtime.steps import Parent
from .._transport import service
from .._wire.addresses import Address, LoopAddress
from .._wire.contexts import IN_A_BATCH, Ancestry, KeyHolder, Retrier
from .._wire.failures import Cause, unsendable
from .._wire.payloads import Payload
from .._wire.values import capture
from .._worker.call import Call
from .directory import Directory, control
from .protocol import Ending, Moved, Request, Terms
from .suspects import Suspicion
from .turns import MARK, READ, Turn
from .waits import Reading, open_streams, reporting

_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.01, 0.25
"""A call is sent again at once the first time. Each further time it waits this much longer, up to the limit."""
_NO_ITEM = object()


class KeyedCall:
    """One call. Use one of `run` and `stream`, once.

    The call is a retrier: it has an execution number, which is open for as long as the call may be sent again.
    """

    __slots__ = (
        "_ancestry",
        "_args",
        "_attempt",
        "_callers",
        "_directory",
        "_form",
        "_is_node",
        "_is_step",
        "_key",
        "_kwargs",
        "_method",
        "_number",
        "_place",
        "_request",
        "_resends",
        "_suspicion",
        "_terms",
        "_turn",
        "_variables",
    )

    def __init__(
        self,
        directory: Directory,
        method: MethodSpec,
        key: object,
        form: bytes,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        is_node: bool = False,
        is_step: bool = False,
    ) -> None:
        """`is_step` says that the call is one of a durable run's own steps."""
        self._directory, self._method, self._key, self._form = directory, method, key, form
        self._args, self._kwargs, self._is_node, self._is_step = args, kwargs, is_node, is_step
        self._attempt = self._resends = self._number = 0
        """How many sends may have run the method, how many have failed in all, and the call's execution number."""
        self._terms: Terms | None = None
        self._request: Payload = None
        """The `Request`, with the arguments as they were when the call began."""
        self._variables: Payload = None
        """The propagated variables, as the first send captured them."""
        self._callers: tuple[KeyHolder, ...] = ()
        self._turn: Turn | None = None
        """The turn whose code makes this call, if there is one."""
        self._suspicion: Suspicion | None = None
        self._place = "" if is_node else self._take_place()

    @property
    def _name(self) -> str:
        return f"{self._directory.identity.describe(self._key)}.{self._method.name}"

    async def run(self) -> Any:
        try:
            self._begin()
            while True:
                send = self._send_at_once() or await self._send()
                try:
                    # A caller that kept its slot could fill its host with calls that wait for calls on the same host.
                    result = await (self._wait_for(send.run()) if self._callers else send.run())
                except Exception as error:
                    if not await self._recover(send, error):
                        send.break_barriers()
                        raise
                else:
                    if self._is_node and send.has_returned:
                        raise Return(result)
                    return result
        finally:
            self._end()

    def _wait_for(self, waited: Awaitable[Any], is_item: bool = False) -> Awaitable[Any]:
        """Have the calls that wait for this one give up their slots, and let hosts see the waits of readers."""
        if self._turn is not None:
            waited = waited if is_item else wait_without_slot(waited, self._name)
            if len(self._callers) == 1:
                return waited
        lenders = () if self._turn else tuple([one for one in self._callers if MARK + READ not in one[2]])
        return reporting(waited, self._ancestry.identity, lenders)

    async def stream(self, reading: Reading | None = None) -> AsyncGenerator[Any, None]:
        """Yield the items. Unless the call is a node, first yield `None` once the call has been sent.

        There is no `reading` if a graph or a durable run takes the items, which it does ahead of their reader.
        """
        has_started, has_items = self._is_node, False
        try:
            self._begin()
            while True:
                send = await self._send()
                if reading is not None:
                    reading.holder = *send.holder[:2], send.holder[2] + MARK + READ
                try:
                    async with contextlib.aclosing(send.stream(None)) as items:
                        await anext(items)
                        if not has_started:
                            has_started = True
                            yield None
                            self._note_task(reading)
                        while (item := await self._next(items)) is not _NO_ITEM:
                            if type(item) is Ending:
                                await self._take_end(send, reading)
                                continue
                            if self._is_node and send.has_returned and send.has_ended:
                                raise Return(item)
                            has_items = True
                            yield item
                            self._note_task(reading)
                    return
                except Exception as error:
                    if has_items or not await self._recover(send, error):
                        send.break_barriers()
                        if isinstance(error, Moved):
                            raise Error(
                                f"The stream {self._name} was cut, as its key has left its host. Call it again."
                            ) from None
                        raise
        finally:
            if reading is not None:
                reading.end()
            self._end()

    def _next(self, items: AsyncGenerator[Any, None]) -> Awaitable[Any]:
        return self._wait_for(anext(items, _NO_ITEM), True) if self._callers else anext(items, _NO_ITEM)

    async def _take_end(self, send: _Send, reading: Reading | None) -> None:
        """Tell the host that the reader has asked for the item after the last, so that the state may be stored."""
        if reading is None:
            raise Error(
                f"The stream {self._name} has changed its state, and the change has been undone: a graph or a durable "
                "run reads a stream ahead, so there is no telling whether the reader gets every item. Call the stream "
                "directly in an actor's method, or make the change in a method that is no stream."
            )
        with contextlib.suppress(Gone):  # The stream then fails too.
            await cast(Endpoint, send.runner.targets[0]).ref.ask(control, "take_end", *send.holder[1:], patient=True)

    def _take_place(self) -> str:
        """If the call's id will depend on its arguments, return an id for its place among its caller's calls.

        Tasks may race, and call in another order after a crash. So only the caller's own task takes places, by which a
        repeat with other arguments is found out. It takes each as it makes the call, as another task may await that.
        """
        if (parent := current_parent()) is None or not parent.names_by_work or not asyncio._get_running_loop():
            return ""
        caller = parent if isinstance(parent, StepParent) else CURRENT.get()
        if caller is None or caller.task is not asyncio.current_task():
            return ""
        return parent.name_child(digest_work(self._directory.identity.name, self._form, self._method.name))

    def _begin(self) -> None:
        """Give the call its id, note what may repeat it and what may be waiting for it, and capture its arguments."""
        self._number = parts[Scopes].open()
        if (parent := current_parent()) is None or not (parent.may_be_repeated or parent.run):
            self._ancestry = Ancestry(f"{service.PROCESS}-{self._number}")
        else:
            self._inherit(parent)
        if parent is not None and (activity := CURRENT.get()) is not None and activity.task is not None:
            self._callers = parent.key_holders
        if (turn := cast("Turn | None", KEYED_ACTOR.get())) is not None:
            self._turn, self._callers = (turn, (turn.as_holder(),)) if turn.is_open else (None, ())
            self._note_task()
        self._callers += open_streams()
        self._capture()

    def _capture(self) -> None:
        ancestry = self._ancestry
        is_repeat = bool(ancestry.run or (ancestry.retriers and ancestry.is_repeat))
        request: Request = self._key, self._form, self._args, self._kwargs, self._terms, is_repeat, self._callers
        try:
            self._request = capture(request)
        except Exception as error:
            raise unsendable(
                f"An argument of {self._directory.identity.spec.name}.{self._method.name}", error
            ) from error
        self._args, self._kwargs = (), {}

    def _inherit(self, parent: Parent) -> None:
        work = self._directory.identity.name, self._form, self._method.name
        digest, retry = digest_work(*work, self._args, self._kwargs), 0
        if self._is_node:
            # A node makes one call, whatever its key. So a retry of the node that has another key is found out.
            self._ancestry = parent.start_child("keyed")
            retry = parent.retriers[-1].attempt if cast(Call, CURRENT.get()).node.partition.may_be_retried else 0
        else:
            self._ancestry = parent.start_child(digest if parent.names_by_work else digest_work(*work))
        if parent.run == IN_A_BATCH:
            raise Error(
                f"{self._name} was called by a batch that serves a durable run. A batch has no step id, so the call "
                "could take effect twice after a crash. Make the call from the run, or from a method that is no batch."
            )
        if self._ancestry._replace(retriers=()).is_repeat:
            raise RecoveryFailed(
                f"{self._name} was called by a batch that is being retried. A batch has no step id, so there is no "
                "telling whether the call has taken effect already. Make the call from a method that is no batch."
            )
        if parent.retriers or parent.run:
            self._terms = Terms(digest, not self._is_step, retry, self._place)

    def _note_task(self, reading: Reading | None = None) -> None:
        if reading is not None:
            reading.note_reader()
        if self._turn is not None and (task := asyncio.current_task()) is not None:
            self._turn.children[self._ancestry.identity] = task

    def _end(self) -> None:
        parts[Scopes].close(self._number)
        if self._turn is not None:
            self._turn.children.pop(self._ancestry.identity, None)

    def _send_at_once(self) -> _Send | None:
        number = self._directory.layout.host_of(self._form)
        endpoint = self._directory.hosts.get(number)
        if endpoint is None or endpoint.death is not None or self._suspicion is not None:
            return None
        return self._send_to(number, endpoint)

    async def _send(self) -> _Send:
        """Find the key's host, and wait for its admission if this call is a suspect."""
        number, endpoint = await self._directory.find(self._form)
        if (suspicion := self._suspicion) is not None and suspicion.needs_admission:
            admission = self._ancestry.identity, suspicion.goes_alone, suspicion.seconds
            is_isolated = False
            with contextlib.suppress(Gone):  # The send then fails without having run.
                is_isolated = await endpoint.ref.ask(control, "admit", *admission, patient=True)
            suspicion.note_admitted(is_isolated)
        return self._send_to(number, endpoint)

    def _send_to(self, number: int, endpoint: Endpoint) -> _Send:
        ancestry = self._ancestry
        executor = call_executor(endpoint, self._method, None, self._method.readonly, False)
        send = _Send(executor, (endpoint,), ())
        send.feeds, send.variables = [self._request], self._variables
        send.ancestry, send.number, send.count = ancestry, self._number, self._attempt
        send.holder = self._directory.identity.host_name(number), self._form, ancestry.identity
        return send

    async def _recover(self, send: _Send, error: Exception) -> bool:
        """After a send has raised: return `False` if that is the call's outcome, or else wait until it can go again."""
        attempt, directory = send.runner.attempt, self._directory
        if attempt is None or attempt.failure is None:
            return False
        cause, has_run, layout = attempt.failure.cause, attempt.may_have_run, directory.layout
        if cause is Cause.RAISED and isinstance(error, Moved):
            directory.learn(error.layout)
            has_run = error.has_run
        elif cause in (Cause.LINK_LOST, Cause.UNREACHABLE):
            if not directory.keepers:
                await directory.refresh()
            host = directory.hosts.get(directory.layout.host_of(self._form))
            if cause is Cause.UNREACHABLE and host is send.runner.targets[0]:
                return False
        elif cause is not Cause.DIED:
            return False
        elif has_run:
            self._suspicion = self._suspicion or Suspicion()
            if self._suspicion.note_death():
                raise ActorDiedError(
                    f"{self._name} has been given up, as its host has died {self._suspicion.deaths} times while it "
                    "was in flight. The call has taken effect once or not at all."
                ) from error
        self._variables = send.variables
        if has_run:
            self._attempt += 1
            parts[Scopes].note_retry(self._number, self._attempt)
        if directory.layout == layout:
            await asyncio.sleep(min(self._resends * _PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS))
        self._resends += 1
        return True


class _Send(FixedDriver):
    """A direct call to a host, which makes one attempt, under the id of its `KeyedCall`."""

    __slots__ = ("_inherited", "ancestry", "count", "holder", "number")

    ancestry: Ancestry
    number: int
    count: int
    holder: KeyHolder

    def begin(self) -> bool:
        token = KEYED_STREAMS.set(())  # The request names them, so the execution need not.
        try:
            admitted = self.execution.begin(self.runner.targets)
        finally:
            KEYED_STREAMS.reset(token)
        self._inherited, self.execution.is_plain = self.execution.inherited, False
        if self._inherited is not None:  # A failure that is followed by another send breaks no barriers.
            self.execution.inherited = self._inherited._replace(breaks_barriers=False)
        return admitted

    def inputs(self, attempt: Attempt) -> tuple[Envelope, Sequence[Payload]]:
        identity, retriers, batch_items, run, _ = self.ancestry
        via, inherited = _loop_at(attempt.route.placements[0].address), self._inherited
        if retriers:  # The retrier of a node on this process's own loop has named no loop to be reached through.
            retriers = tuple([one if one.via else one._replace(via=via) for one in retriers])
        own = Retrier(service.PROCESS, self.number, self.count, via)
        ancestry = Ancestry(identity, (*retriers, own), batch_items, run, (self.holder,))
        self.execution.inherited = Inheritance(inherited and inherited.scope, inherited and inherited.outer, ancestry)
        return super().inputs(attempt)

    async def _recover(self, attempt: Attempt, delivered: bool = False) -> bool:
        return False

    @property
    def has_returned(self) -> bool:
        """Whether the method has raised `Return`."""
        return self.runner.attempt is not None and self.runner.attempt.returned is not None

    @property
    def has_ended(self) -> bool:
        return not self.execution.admitted

    def break_barriers(self) -> None:
        self.execution.inherited = self._inherited
        self.execution.break_barriers()


@functools.lru_cache(256)
def _loop_at(address: Address) -> bytes:
    return bytes(LoopAddress.pack(address._replace(actor=b""), None))
