"""`.remote()`: a call of the backend's reaches the actor, which makes a direct call to itself."""

from __future__ import annotations

import contextlib
from typing import Any

from ..._actor.context import CURRENT, ScopeName, gather_request
from ..._actor.processes import Runtime
from ..._codec import values as codec
from ..._codec.failures import unsendable
from ..._codec.payloads import own
from ..._graph.plans import call_plan
from ..._graph.retries import Policy
from ..._graph.specs import MethodSpec
from ..._interfaces import Gone, Payload
from ..._transport import service
from ..deployments import problems
from ..deployments.attempts import Attempt
from ..deployments.endpoints import Endpoint, endpoint_for
from ..handles.pools import Pool
from . import scopes
from .executions import Execution, Observers
from .executors import Runner


def call_runner(target: Endpoint | Pool, method: MethodSpec, group: str | None, spread: bool) -> Runner:
    key = method.name, group, spread
    if key not in target.runners:
        plan = call_plan(target.spec.name, method, group, spread=spread)
        target.runners.setdefault(key, Runner(plan, direct=True, pooled=target.pooled, policy=Policy()))
    return target.runners[key]


def submit(target: Endpoint | Pool, method: MethodSpec, group: str | None, arguments: Any) -> Any:
    name = f"{target.spec.name}.{method.name}"
    scope = scopes.ambient()
    if scope is not None and not scope.via:
        scopes.Hooks.start_state_actor()  # the actor will have no link by which to ask for it
    try:
        payload = codec.capture(arguments)
        context = codec.capture((scope, gather_request(CURRENT.get()), Observers.relay and Observers.relay()))
    except Exception as error:
        raise unsendable(f"An argument of {name}, or a propagated variable,", error) from error
    replica = target.pick(None)
    if target.pooled:  # there may be no link to it, whose loss would tell of its death
        service.spawn(replica.check_alive())
    try:
        return replica.ref.submit(_serve, method.name, group, payload, context, name=name)
    except Gone as gone:
        raise problems.died(target.spec.name, gone.reason).error() from None


class _Relayed(Execution):
    """It passes its input and its result on as they are."""

    def result(self, attempt: Attempt) -> Any:
        return own(attempt.returned[0] if attempt.returned else attempt.values[0])


async def _serve(runtime: Runtime, method: str, group: str | None, payload: Payload, context: Payload) -> Payload:
    endpoint = runtime.itself = endpoint_for(runtime.ref)
    runner = call_runner(endpoint, runtime.spec.methods[method], group, spread=True)
    scope: ScopeName | None
    scope, request, observed = codec.restore(context)
    with observed() if observed else contextlib.nullcontext():
        execution = _Relayed(runner, (endpoint,), ())
    execution.feeds = [payload]
    execution.inherit(scope, request, covered=False)
    return await runner.run(execution)
