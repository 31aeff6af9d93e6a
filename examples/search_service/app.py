"""The HTTP routes."""

import re
import uuid
from collections.abc import AsyncIterator
from typing import Annotated, Any

from fastapi import Depends, FastAPI, HTTPException, Query
from fastapi.sse import EventSourceResponse, ServerSentEvent
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

import asyncdag

from .graphs import CANDIDATES, Graphs
from .logs import REQUEST_ID

# A token is at least a byte, so a query and its continuation fit in the language model's 1,024 positions.
MAX_QUERY_BYTES = 512
MAX_TOKENS = 512


def with_request_id(app: ASGIApp) -> ASGIApp:
    """Take the client's X-Request-ID if it is fit for a log line, or make one, and send it back with the response."""

    async def middleware(scope: Scope, receive: Receive, send: Send) -> None:
        given = Headers(raw=scope.get("headers", [])).get("x-request-id", "")
        request_id = given if re.fullmatch(r"[\w.:-]{1,64}", given, re.ASCII) else uuid.uuid4().hex[:12]

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)["x-request-id"] = request_id
            await send(message)

        REQUEST_ID.set(request_id)
        await app(scope, receive, send_with_id)

    return middleware


async def checked_query(q: str = "") -> str:
    if not q.strip():
        raise HTTPException(422, "The query is empty. Give some text, as in ?q=hello.")
    if (size := len(q.encode())) > MAX_QUERY_BYTES:
        raise HTTPException(422, f"The query has {size} bytes, but the limit is {MAX_QUERY_BYTES}.")
    return q.strip()


Text = Annotated[str, Depends(checked_query)]
Limit = Annotated[int, Query(ge=1, le=CANDIDATES)]
MaxTokens = Annotated[int, Query(ge=1, le=MAX_TOKENS)]


def event(item: dict[str, Any] | str) -> ServerSentEvent:
    return ServerSentEvent(event="token" if isinstance(item, str) else "sources", data=item)


def make_app(graphs: Graphs) -> FastAPI:
    app = FastAPI(title="asyncdag search")
    app.add_middleware(with_request_id)

    @app.get("/answer", response_class=EventSourceResponse)
    async def answer(question: Text, limit: Limit = 3, max_tokens: MaxTokens = 40) -> AsyncIterator[ServerSentEvent]:
        """Give a `sources` event, a `token` event for each piece of the answer, and then `done` or `error`."""
        try:
            # When the client disconnects, this is cancelled, and leaving the block stops whatever nodes are running.
            async with graphs.answer.stream(question, limit, max_tokens) as items:
                async for item in items:
                    yield event(item)
        except asyncdag.Error as error:
            yield ServerSentEvent(event="error", data=str(error))
        else:
            yield ServerSentEvent(event="done", data="")

    @app.get("/search")
    async def search(query: Text, limit: Limit = 3) -> dict[str, Any]:
        """Give only the sources."""
        try:
            return await graphs.search.execute(query, limit)
        except asyncdag.Error as error:
            raise HTTPException(503, str(error)) from error

    @app.get("/generate", response_class=EventSourceResponse)
    async def generate(prompt: Text, max_tokens: MaxTokens = 40) -> AsyncIterator[ServerSentEvent]:
        """Continue the text, with no sources."""
        try:
            async with graphs.generate.stream(prompt, max_tokens) as tokens:
                async for token in tokens:
                    yield event(token)
        except asyncdag.Error as error:
            yield ServerSentEvent(event="error", data=str(error))
        else:
            yield ServerSentEvent(event="done", data="")

    return app
