"""`KeyedCallBase`: the methods of `KeyedCall` that do not wait, which are apart so that Cython can compile them."""

from __future__ import annotations

import asyncio
from typing import Any, cast

from .._api.remote_calls import call_executor
from .._durable.step_parent import StepParent
from .._engine.deployments.endpoint import Endpoint
from .._engine.execution import current_parent
from .._engine.scopes import Scopes
from .._errors import Error, RecoveryFailed
from .._parts import parts
from .._plan.digests import digest_work
from .._plan.specs import MethodSpec
from .._runtime.context import CURRENT, KEYED_ACTOR
from .._runtime.steps import Parent
from .._transport import service
from .._wire.contexts import IN_A_BATCH, Ancestry, KeyHolder
from .._wire.failures import unsendable
from .._wire.payloads import Payload
from .._wire.values import capture
from .._worker.call import Call
from .directory import Directory
from .protocol import Request, Terms
from .sends import Send
from .suspects import Suspicion
from .turns import Turn
from .waits import Reading, open_streams

_MAX_RETRIERS = 1000
"""Each message and each stored answer of a call lists all its retriers."""


class KeyedCallBase:
    """The state of one call: its id, its request, and the calls that may be waiting for it."""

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
        "_lost_leases",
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
        self._lost_leases = 0
        """How often a host has given the call back unfinished, although the key was still that host's."""
        self._terms: Terms | None = None
        self._request: Payload = None
        """The `Request`, with the arguments as they were when the call began."""
        self._variables: Payload = None
        """The propagated variables, as the first send captured them."""
        self._callers: tuple[KeyHolder, ...] = ()
        self._turn: Turn | None = None
        """The turn whose code makes this call, if there is one. The code may be a task that has outlived that turn."""
        self._suspicion: Suspicion | None = None
        self._place = "" if is_node else self._take_place()

    @property
    def _name(self) -> str:
        return f"{self._directory.identity.describe(self._key)}.{self._method.name}"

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
        self._turn = turn = cast("Turn | None", KEYED_ACTOR.get())
        if (parent := current_parent()) is None or not (parent.may_be_repeated or parent.run):
            self._ancestry = Ancestry(f"{service.PROCESS}-{self._number}")
        else:
            self._inherit(parent)
        if turn is not None:
            self._callers = (turn.as_holder(),)
            self._note_task()
        elif parent is not None and (activity := CURRENT.get()) is not None and activity.task is not None:
            self._callers = parent.key_holders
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
        is_leftover = self._turn is not None and self._turn.is_answered
        if parent.retriers or parent.run:
            self._terms = Terms(digest, not self._is_step, retry, self._place, is_leftover)
        if is_leftover and not self._may_have_twin():
            # Otherwise a key that schedules its own next call would gather one more retrier each time.
            self._ancestry = self._ancestry._replace(retriers=())
        elif len(parent.retriers) > _MAX_RETRIERS:
            raise Error(
                f"{self._name} is nested in over {_MAX_RETRIERS:,} calls that may be repeated. If a keyed actor's "
                "method schedules the next call, have a task make that call directly, once the method has returned."
            )

    def _may_have_twin(self) -> bool:
        """Return whether an earlier run of the turn's method may have left a task that makes this call too.

        The twins of a leftover call share its answer. So only a resend of that call can run its method twice.
        """
        terms = cast(Turn, self._turn).terms
        retriers = self._ancestry.retriers[-1:] if terms and terms.is_leftover else self._ancestry.retriers
        return any(retrier.attempt for retrier in retriers)

    def _note_task(self, reading: Reading | None = None) -> None:
        if reading is not None:
            reading.note_reader()
        if self._turn is not None and (task := asyncio.current_task()) is not None:
            self._turn.home.children[self._ancestry.identity] = task

    def _end(self) -> None:
        parts[Scopes].close(self._number)
        if self._turn is not None and self._callers:  # There are no callers, and no ancestry, if `_begin` has raised.
            self._turn.home.children.pop(self._ancestry.identity, None)

    def _send_at_once(self) -> Send | None:
        number = self._directory.layout.host_of(self._form)
        endpoint = self._directory.hosts.get(number)
        if endpoint is None or endpoint.death is not None or self._suspicion is not None:
            return None
        return self._send_to(number, endpoint)

    def _send_to(self, number: int, endpoint: Endpoint) -> Send:
        ancestry = self._ancestry
        executor = call_executor(endpoint, self._method, None, self._method.readonly, False)
        send = Send(executor, (endpoint,), ())
        send.feeds, send.variables = [self._request], self._variables
        send.ancestry, send.number, send.count = ancestry, self._number, self._attempt
        send.holder = self._directory.identity.host_name(number), self._form, ancestry.identity
        return send
