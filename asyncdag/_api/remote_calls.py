"""Both ends of a `.remote()` call, and the executors of direct calls.

In the caller, `submit` pickles the arguments and the caller's context, and hands them to the backend. In the actor, the
backend runs `_serve`, which relays the call as a direct call to the method's own loop. So a `.remote()` call has the
same limits and context as any other call. If a pool has no replica to give the call to, the pool's directory actor
takes the call, and relays it once the autoscaler has started one.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Awaitable, Sequence
from typing import Any, NamedTuple, cast

from .._engine.deployments.attempt import Attempt
from .._engine.deployments.endpoint import Callee, Endpoints, Targets
from .._engine.execution import Execution, Inheritance, current_parent
from .._engine.executor import Executor
from .._engine.fixed.driver import FixedDriver
from .._engine.recovery import RetryPolicy
from .._engine.replicas import NoReplica
from .._engine.runner import Runner
from .._engine.scopes import Scopes, SharedState
from .._interfaces import Backend, Gone, RemoteCall
from .._observe.observers import Observers
from .._parts import parts
from .._plan.digests import digest_work
from .._plan.plan import call_plan
from .._plan.specs import MethodSpec
from .._pool.directory import Directories
from .._pool.gate import StickyGate
from .._pool.pool import Pool
from .._pool.registry import Pools, SharedPool, share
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


class _Request(NamedTuple):
    """A `.remote()` call, as the actor that serves it gets it."""

    method: str
    group: str | None
    readonly: bool
    arguments: Payload
    parameters: Sequence[Parameter]
    """Where the value of each `ObjectRef` argument goes."""
    context: Payload


def call_executor(target: Callee, method: MethodSpec, group: str | None, readonly: bool, packed: bool) -> Executor:
    """Return the executor for direct calls of a method, which all handles to the target share.

    With `packed`, the plan's one input is `(args, kwargs)`. Otherwise that input is the method's only argument.
    """
    key = method.name, group, readonly, packed
    if key not in target.executors:
        plan = call_plan(target.spec.name, method, group, pooled=target.pooled, packed=packed, readonly=readonly)
        target.executors.setdefault(key, Executor(plan, RetryPolicy(), callee=target.alias))
    return cast(Executor, target.executors[key])


def _ordered_executor(target: Callee, method: MethodSpec, group: str | None, readonly: bool) -> Executor:
    """Return the executor for `.remote()` calls that must keep their order.

    Its output edge needs no credit. So each call starts as it arrives at its loop, and backpressure from large earlier
    results cannot hold it up.
    """
    key = method.name, group, readonly, "ordered"
    if key not in target.executors:
        plan = call_plan(target.spec.name, method, group, pooled=target.pooled, packed=True, readonly=readonly)
        outputs = (plan.outputs[0]._replace(unbounded=True),)
        nodes = (plan.nodes[0]._replace(outlets=outputs),)
        # On a pool, the plan counts as keyed, so that a call which has been sent does not move and lose its order.
        plan = dataclasses.replace(plan, nodes=nodes, outputs=outputs, keys={0: 0} if target.pooled else {})
        target.executors[key] = Executor(plan, RetryPolicy(), callee=target.alias)
    return cast(Executor, target.executors[key])


def submit(
    target: Callee,
    method: MethodSpec,
    group: str | None,
    readonly: bool,
    key: int | None,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Awaitable[Any]:
    """Send a `.remote()` call through the backend, and return the backend's reference to its result.

    On a pool, `key` is the digest of the routing key, if there is one.
    """
    name = f"{target.spec.name}.{method.name}"
    parent = current_parent()
    work = f"/{digest_work(str(target.identity), key, args, kwargs)}" if parent and parent.names_by_work else ""
    inherited = Inheritance.here(parts[Scopes], f"{target.alias} {name}{work}")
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
    request = _Request(method.name, group, readonly, payload, [*references], context)
    is_ordered = target.spec.is_synchronous or target.spec.ranks > 0
    call = RemoteCall(name, _serve, (request, None), [*references.values()], group, is_ordered)
    try:
        return _submit_to_pool(target, key, call) if isinstance(target, Pool) else target.replicas[0].ref.submit(call)
    except Gone as gone:
        raise Failure.died(target.spec.name, gone.reason).error() from None


def _submit_to_pool(pool: Pool, key: int | None, call: RemoteCall) -> Awaitable[Any]:
    request, _ = call.args
    pool.catch_up_now()
    if call.is_ordered and pool.relaying is not None and not pool.relaying.done():
        return _submit_to_directory(pool, key, call)  # The call must not overtake the ones that went that way.
    try:
        member = pool.acquire_lease(key=key)
    except NoReplica:
        return _submit_to_directory(pool, key, call)
    try:
        # A death is usually noticed by a lost link, but this process may have no link to the replica.
        service.start(member.endpoint.check_alive())
        return member.endpoint.ref.submit(call._replace(args=(request, member.gate)))
    finally:
        member.release_lease()


def _submit_to_directory(pool: Pool, key: int | None, call: RemoteCall) -> Awaitable[Any]:
    (request, _), shared = call.args, share(pool)
    directory = shared.directory or parts[Directories].own()
    reference = directory.submit(call._replace(function=_relay, args=(request, shared, key)))
    if call.is_ordered:
        earlier, pool.relaying = pool.relaying, service.start(directory.finish_submitted())
        if earlier is not None:
            earlier.cancel()
    return reference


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


class RelayedRunner(Runner):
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
    process: ActorProcess, ticket: Ticket | None, values: Sequence[object], request: _Request, gate: StickyGate | None
) -> Payload:
    """Run a `.remote()` call inside the actor, off its loops, as a direct call to the actor itself.

    `ticket` is the call's place in its caller's order, if it has to keep one, and `values` are the resolved `ObjectRef`
    arguments. A call through a pool that has sticky broadcasts has a `gate` to wait at.
    """
    endpoint = process.itself = parts[Endpoints].of(process.ref)
    if gate is not None:
        await gate.hold(process)
    return await _run(endpoint, ticket, values, request)


async def _relay(
    process: ActorProcess,
    ticket: Ticket | None,
    values: Sequence[object],
    request: _Request,
    shared: SharedPool,
    key: int | None,
) -> Payload:
    """Run a `.remote()` call inside a pool's directory, as a direct call to the pool, which waits for a replica."""
    return await _run(parts[Pools].revive(shared), ticket, values, request, key)


async def _run(
    target: Callee, ticket: Ticket | None, values: Sequence[object], request: _Request, key: int | None = None
) -> Payload:
    """Make the direct call for a request, in its turn and in its caller's context. Return the result still pickled."""
    method, targets, payload = target.spec.methods[request.method], (target,), request.arguments
    if ticket is None:
        executor = call_executor(target, method, request.group, request.readonly, packed=True)
        driver = FixedDriver(executor, targets, ())
    else:
        await ticket.wait(method.name if method.batching else None)
        executor = _ordered_executor(target, method, request.group, request.readonly)
        driver = _OrderedDriver(executor, targets, ticket)
    if values:
        try:
            payload = with_values(payload, request.parameters, values)
        except Exception as error:
            raise unsendable(f"The value of a reference that was given to {executor.plan.name}", error) from error
    driver.execution, driver.runner = _RelayedExecution(executor, request.context), RelayedRunner(executor, targets)
    driver.feeds = [payload]
    if key is not None and driver.runner.choice is not None:
        driver.runner.choice.keys = {0: key}
    result: Payload = await driver.run()
    return result
