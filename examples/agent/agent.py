"""The agent: a loop that calls a model and tools, in plain asyncio. With a store, it outlives its server."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

import asyncdag

from .model import Messages

APPROVAL_SECONDS = 3 * 86400
CHAT_SECONDS = 30 * 86400
REMEMBERED_EXCHANGES = 4

TOOLS = ["refund", "track", "reply"]
EXAMPLES = {
    "My cup arrived broken. I want my money back.": "refund",
    "Where is my parcel?": "track",
    "Hello, who are you?": "reply",
    "When will my order arrive?": "track",
    "Please refund my order.": "refund",
    "Thank you, goodbye!": "reply",
}


class Shop(asyncdag.Actor, max_restarts=-1):
    """The tools. A real shop would call its carrier and its payment provider here."""

    async def track(self) -> str:
        return "The parcel has been shipped, and will arrive tomorrow."

    async def refund(self) -> str:
        # A step that was in flight at a crash runs again, with the same id. So the id is the payment's idempotency key.
        print(f"refunding, with the idempotency key {asyncdag.current().step}", flush=True)
        return "The refund has been approved, and the money has been sent."


class Memory(asyncdag.Actor):
    """What has been said in one chat. It is a keyed actor, so each chat has its own, and the store keeps it."""

    def __init__(self) -> None:
        self.messages: Messages = []

    async def recall(self) -> Messages:
        return self.messages

    async def remember(self, text: str, reply: str) -> None:
        # Unlike the refund, this needs no idempotency key: a keyed actor's call takes effect once.
        self.messages += [{"role": "user", "content": text}, {"role": "assistant", "content": reply}]
        del self.messages[: -2 * REMEMBERED_EXCHANGES]


def asking_for_a_tool(text: str) -> Messages:
    messages = [{"role": "system", "content": "Choose a tool for the customer's message: refund, track or reply."}]
    for example, tool in EXAMPLES.items():
        messages += [{"role": "user", "content": example}, {"role": "assistant", "content": tool}]
    return [*messages, {"role": "user", "content": text}]


def make_agent(model: Any, shop: Any, memories: asyncdag.KeyedActors[Memory]):
    async def say(chat: str, text: str, facts: str) -> AsyncIterator[dict[str, Any]]:
        """Stream a reply. If a crash cuts the model's stream, ask the model to go on from the stored tokens."""
        system = f"You are a polite support agent of a shop. Answer the customer briefly. {facts}"
        earlier = await memories[chat].recall()
        messages = [{"role": "system", "content": system}, *earlier, {"role": "user", "content": text}]
        written, reply = [], ""
        for tries_left in (2, 1, 0):
            try:
                async for token, piece in model.write.bind(messages, written):
                    written.append(token)
                    reply += piece
                    yield {"event": "text", "data": piece}
                break
            except asyncdag.Error:
                if not tries_left:
                    raise
        await memories[chat].remember(text, reply)

    async def is_approved() -> bool:
        try:
            async with asyncio.timeout(APPROVAL_SECONDS):
                return await asyncdag.receive("approval")
        except TimeoutError:
            return False

    async def agent(chat: str, text: str) -> AsyncIterator[dict[str, Any]]:
        while True:
            tool = await model.choose.bind(asking_for_a_tool(text), TOOLS)
            yield {"event": "tool", "data": tool}
            if tool == "refund":
                async for event in say(chat, text, "Apologise, and say that a manager has to approve the refund."):
                    yield event
                yield {"event": "approval", "data": "May this customer have a refund?"}
                outcome = await shop.refund.bind() if await is_approved() else "The refund has been declined."
                yield {"event": "outcome", "data": outcome}
            else:
                async for event in say(chat, text, await shop.track.bind() if tool == "track" else ""):
                    yield event
            yield {"event": "turn", "data": ""}
            try:
                text = await asyncio.wait_for(asyncdag.receive("text"), CHAT_SECONDS)
            except TimeoutError:
                return

    return agent
