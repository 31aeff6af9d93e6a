"""Both ends of a `.remote()` call, and the executors of direct calls.

In the caller, `submit` pickles the arguments and the caller's context, and hands them to the backend. In the actor, the
backend runs `_serve`, which relays the call as a direct call to the method's own loop. So a `.remote()` call has the
same limits and context as any other call.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Awaitable, Sequence
from typing import Any, cast

from .._engine.deployments.attempt import Attempt
from .._engine.deployments.endpoint import Callee, Endpoint, Endpoints, Targets
from .._engine.execution import Execution, Inheritance
from .._engine.executor import Executor
from .._engine.fixed.driver import FixedDriver
from .._engine.recovery import RetryPolicy
from .._engine.runner import Runner
from .._engine.scopes import Scopes, SharedState
from .._interfaces import Backend, Gone, RemoteCall
from .._observe.observers import Observers
from .._parts import parts
from .._plan.plan import call_plan
from .._plan.specs import MethodSpec
from .._pool.pool import Pool
from .._runtime.context import CURRENT
from .._runtime.edges import Envelope
from .._runtime.propagation import Propagation
from .._snapshot.waits import REMOTE_CALLER, remote_caller
from .._transport import service
from .._wire.failures import Failure, unsendable
from .._wire.payloads import Payload, own
from .._wire.values import capture, restore
from .._worker.actor_process import ActorProcess
from .._worker.arguments import Parameter, split_references, with_values
from .._worker.sequencer import Ticket


def call_executor(target: Callee, method: MethodSpec, group: str | None, packed: bool) -> Executor:
    """Return the executor for direct calls of a method, which all handles to the target share.

    With `packed`, the plan's one input is `(args, kwargs)`. Otherwise that input is the method's only argument.
    """
    key = method.name, group, packed
    if key not in target.executors:
        plan = call_plan(target.spec.name, method, group, pooled=target.pooled, packed=packed)
        target.executors.setdefault(key, Executor(plan, RetryPolicy(), callee=target.alias))
    return cast(Executor, target.executors[key])


def _ordered_executor(endpoint: Endpoint, method: MethodSpec, group: str | None) -> Executor:
    """Return the executor for `.remote()` calls that must keep their order.

    Its output edge needs no credit. So each call starts as it arrives at its loop, and backpressure from large earlier
    results cannot hold it up.
    """
    key = method.name, group, "ordered"
    if key not in endpoint.executors:
        plan = call_plan(endpoint.spec.name, method, group, pooled=False, packed=True)
        outputs = (plan.outputs[0]._replace(unbounded=True),)
        plan = dataclasses.replace(plan, nodes=(plan.nodes[0]._replace(outlets=outputs),), outputs=outputs)
        endpoint.executors[key] = Executor(plan, RetryPolicy(), callee=endpoint.alias)
    return cast(Executor, endpoint.executors[key])


def submit(
    target: Callee,
    method: MethodSpec,
    group: str | None,
    key: int | None,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Awaitable[Any]:
    """Send a `.remote()` call through the backend, and return the backend's reference to its result.

    On a pool, `key` is the digest of the routing key, if there is one.
    """
    name = f"{target.spec.name}.{method.name}"
    inherited = Inheritance.here(parts[Scopes], f"{target.alias} {name}")
    activity, relay = CURRENT.get(), parts[Observers].relay
    if inherited is not None and inherited.scope is not None and not inherited.scope.via:
        # The state actor usually starts on demand, but the callee may have no link on which to ask this process for it.
        parts[SharedState].start_state_actor()
    args, kwargs, references = split_references(args, kwargs, parts[Backend].reference_type)
    try:
        payload = capture((args, kwargs))
        propagated = parts[Propagation].gather(activity.propagated if activity else ())
        inherited = inherited and inherited._replace(breaks_barriers=False)
        context = capture((inherited, propagated, relay and relay(), remote_caller(activity)))
    except Exception as error:
        raise unsendable(f"An argument of {name}, or a propagated variable,", error) from error
    is_ordered = target.spec.is_synchronous or target.spec.ranks > 0
    served = method.name, group, payload, [*references], context
    call = RemoteCall(name, _serve, served, [*references.values()], group, is_ordered)
    target.catch_up_now()
    member = target.acquire_lease(key=key) if isinstance(target, Pool) else None
    replica = member.endpoint if member else target.replicas[0]
    if member:  # A death is usually noticed by a lost link, but this process may have no link to the replica.
        service.start(replica.check_alive())
    try:
        return replica.ref.submit(call)
    except Gone as gone:
        raise Failure.died(target.spec.name, gone.reason).error() from None
    finally:
        if member:
            member.release_lease()


class _RelayedExecution(Execution):
    """An execution that takes its scope, step ids and propagated variables from the process that called `.remote()`."""

    __slots__ = ("_context",)

    def __init__(self, executor: Executor, context: Payload) -> None:
        super().__init__(executor)
        self._context = context

    def begin(self, targets: Targets, admit: bool = True) -> bool:
        inherited, propagated, observed, caller = restore(self._context)
        REMOTE_CALLER.set(caller)
        with observed() if observed else contextlib.nullcontext():
            admitted = super().begin(targets, admit)
        self.inherited, self.propagated, self.is_plain = inherited, propagated, False
        return admitted


class _RelayedRunner(Runner):
    """A runner that returns the result still pickled, for the backend to pass on."""

    __slots__ = ()

    def result(self, attempt: Attempt) -> Payload:
        return own(attempt.returned[0] if attempt.returned else attempt.values[0])


class _OrderedDriver(FixedDriver):
    """A driver that releases the caller's next `.remote()` call once this one is on the link to the method's loop."""

    __slots__ = ("_ticket",)

    def __init__(self, executor: Executor, targets: Targets, ticket: Ticket) -> None:
        super().__init__(executor, targets, ())
        self._ticket = ticket

    def inputs(self, attempt: Attempt) -> tuple[Envelope, Sequence[Payload]]:
        self._ticket.release()  # The next call's task runs only after this one has been sent.
        return super().inputs(attempt)


async def _serve(
    process: ActorProcess,
    ticket: Ticket | None,
    values: Sequence[object],
    name: str,
    group: str | None,
    payload: Payload,
    parameters: Sequence[Parameter],
    context: Payload,
) -> Payload:
    """Run a `.remote()` call inside the actor, off its loops, as a direct call to the actor itself.

    `ticket` is the call's place in its caller's order, if it has to keep one. `values` are the resolved `ObjectRef`
    arguments, and `parameters` says where each of them goes. `submit` supplies the arguments from `name` on.
    """
    endpoint = process.itself = parts[Endpoints].of(process.ref)
    method = process.spec.methods[name]
    if values:
        try:
            payload = with_values(payload, parameters, values)
        except Exception as error:
            raise unsendable(f"The value of a reference that was given to {process.spec.name}.{name}", error) from error
    if ticket is None:
        executor = call_executor(endpoint, method, group, packed=True)
        driver = FixedDriver(executor, (endpoint,), ())
    else:
        await ticket.wait(name if method.batching else None)
        executor = _ordered_executor(endpoint, method, group)
        driver = _OrderedDriver(executor, (endpoint,), ticket)
    driver.execution, driver.runner = _RelayedExecution(executor, context), _RelayedRunner(executor, (endpoint,))
    driver.feeds = [payload]
    result: Payload = await driver.run()
    return result
