"""The caller's side of making a call take effect once, when a retry may repeat the call.

A node's call gets an idempotency key, derived from the node's step id. A batch has no stable step id, because a retry
may group its items differently. So a batch registers a nonce under the step id of each retryable item, and the state
actor refuses any other batch that contains one of those items.
"""

from __future__ import annotations

import asyncio

from .._runtime.context import CURRENT
from .._runtime.steps import Parent
from .._transport.hub import current_hub
from .._wire.contexts import BatchItem, Effect, ScopeName
from .._wire.failures import Failure
from .._wire.messages import Reply
from .._wire.values import encode
from .client import Clients
from .ledgers import NoRetrierLeft
from .request import REGISTER_BATCH, Invocation


async def call_once(parent: Parent, scope: ScopeName, call: Invocation) -> Reply:
    """Send a call on behalf of `parent`, which is work that a retry may repeat, and return the reply.

    If a batch cannot be registered, the call is not sent, and the reply is that of the failed registration.
    """
    number, name, method, _ = call
    is_lookup, effect = not number and method == "get", None
    # Make the key before any `await`, so that keys are numbered in the order in which the calls were made.
    if parent.retriers:
        key = parent.name_call((scope.owner, scope.number, bool(number), name, method))
        effect = Effect(key, parent.id, parent.retriers)
    if parent.batch_items and not is_lookup and scope.identity not in parent.checked_scopes:
        for reply in await asyncio.gather(*[_register_batch(scope, item) for item in parent.batch_items]):
            if reply is not None and not reply.succeeded:
                return reply
        parent.checked_scopes += (scope.identity,)
    if effect is not None:
        if (reply := await _send(scope, effect, call)) is not None:
            return reply
        # Every retrier has ended, so this call and later ones go without a key.
        parent.retriers = ()
    return await current_hub().resident(Clients)[scope.owner].request(scope, None, call, CURRENT.get())


async def _register_batch(scope: ScopeName, item: BatchItem) -> Reply | None:
    """Record a batch's nonce as the argument of a call whose key is the step id of one `BatchItem`.

    Another batch with that item repeats the key with a different nonce, and the state actor refuses a repeat whose
    arguments differ.
    """
    effect = Effect((item.step, REGISTER_BATCH), item.step, item.retriers)
    return await _send(scope, effect, (0, "", REGISTER_BATCH, encode(item.nonce, True)))


async def _send(scope: ScopeName, effect: Effect, call: Invocation) -> Reply | None:
    """Send a call with an idempotency key. Return `None` if it was not run because its retriers have all ended."""
    reply = await current_hub().resident(Clients)[scope.owner].request(scope, effect.pack(), call, CURRENT.get())
    return None if not reply.succeeded and type(Failure.unpack(reply.payload).error()) is NoRetrierLeft else reply
