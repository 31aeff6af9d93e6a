"""`.remote()`: a call of the backend's reaches the actor, which makes a direct call to itself."""

from __future__ import annotations

import contextlib
from collections.abc import Awaitable
from typing import Any, cast

from ..._actor.context import CURRENT
from ..._actor.processes import ActorProcess
from ..._actor.propagation import Propagation
from ..._codec.failures import Failure, unsendable
from ..._codec.payloads import Payload, own
from ..._codec.values import capture, restore
from ..._graph.plans import call_plan
from ..._graph.retries import Policy
from ..._graph.specs import MethodSpec
from ..._interfaces import Gone
from ..._observe.observers import Observers
from ..._parts import parts
from ..._transport import service
from ..deployments.attempts import Attempt
from ..deployments.endpoints import Callee, Endpoint, Endpoints
from ..pools.pools import Pool
from .executions import Execution
from .executors import Executor
from .scopes import Scopes, SharedState


def call_executor(target: Callee, method: MethodSpec, group: str | None, packed: bool) -> Executor:
    """Return the executor for direct calls of a method, which all handles to the target share."""
    key = method.name, group, packed
    if key not in target.executors:
        plan = call_plan(target.spec.name, method, group, pooled=target.pooled, packed=packed)
        target.executors.setdefault(key, Executor(plan, Policy(), direct=True))
    return cast(Executor, target.executors[key])


def submit(target: Callee, method: MethodSpec, group: str | None, key: int | None, arguments: object) -> Awaitable[Any]:
    name = f"{target.spec.name}.{method.name}"
    scope, activity, relay = parts[Scopes].inheritable(), CURRENT.get(), parts[Observers].relay
    if scope is not None and not scope.via:
        parts[SharedState].start_state_actor()  # the actor will have no link by which to ask for it
    try:
        payload = capture(arguments)
        propagated = parts[Propagation].gather(activity.propagated if activity else ())
        context = capture((scope, None if scope else parts[Scopes].outer(), propagated, relay and relay()))
    except Exception as error:
        raise unsendable(f"An argument of {name}, or a propagated variable,", error) from error
    target.catch_up_now()
    member = target.claim(key=key) if isinstance(target, Pool) else None
    replica = member.endpoint if member else target.replicas[0]
    if member:  # there may be no link to it, whose loss would tell of its death
        service.start(replica.check_alive())
    try:
        return replica.ref.submit(_serve, method.name, group, payload, context, name=name)
    except Gone as gone:
        raise Failure.died(target.spec.name, gone.reason).error() from None
    finally:
        if member:
            member.unclaim()


class _Relayed(Execution):
    """It passes its input and its result on as they are."""

    def __init__(self, executor: Executor, endpoint: Endpoint, payload: Payload, context: Payload) -> None:
        super().__init__(executor, (endpoint,), ())
        self.feeds, self.detailed = [payload], True
        self._context = context

    def begin(self, admit: bool = True) -> bool:
        scope, outer, propagated, observed = restore(self._context)
        with observed() if observed else contextlib.nullcontext():
            admitted = super().begin(admit)
        self.inherited, self.outer, self.covered, self.propagated = scope, outer, scope is None, propagated
        return admitted

    def result(self, attempt: Attempt) -> Payload:
        return own(attempt.returned[0] if attempt.returned else attempt.values[0])


async def _serve(process: ActorProcess, method: str, group: str | None, payload: Payload, context: Payload) -> Payload:
    endpoint = process.itself = parts[Endpoints].of(process.ref)
    executor = call_executor(endpoint, process.spec.methods[method], group, packed=True)
    result: Payload = await _Relayed(executor, endpoint, payload, context).run()
    return result
