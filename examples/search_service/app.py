"""The HTTP routes."""

import re
import uuid
from collections.abc import AsyncIterator
from typing import Annotated, Any

from fastapi import Depends, FastAPI, HTTPException, Query, Request, Response
from fastapi.responses import JSONResponse
from fastapi.sse import EventSourceResponse, ServerSentEvent
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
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


async def events(items: AsyncIterator[dict[str, Any] | str]) -> AsyncIterator[ServerSentEvent]:
    """When the client disconnects, this is cancelled, and that stops whatever nodes are running."""
    try:
        async for item in items:
            yield ServerSentEvent(event="token" if isinstance(item, str) else "sources", data=item)
    except asyncdag.Error as error:
        yield ServerSentEvent(event="error", data=str(error))
    else:
        yield ServerSentEvent(event="done", data="")


def make_app(graphs: Graphs) -> FastAPI:
    app = FastAPI(title="asyncdag search")
    app.add_middleware(with_request_id)

    @app.exception_handler(asyncdag.Error)
    async def refuse(request: Request, error: asyncdag.Error) -> Response:
        if isinstance(error, asyncdag.OverloadedError):
            return JSONResponse({"detail": str(error)}, 429, {"retry-after": "1"})
        return JSONResponse({"detail": str(error)}, 503)

    # A stream is entered before the response begins, so that a refusal can still set the status.

    async def answering(question: Text, limit: Limit = 3, max_tokens: MaxTokens = 40) -> AsyncIterator[Any]:
        async with graphs.answer.stream(question, limit, max_tokens) as items:
            yield items

    async def generating(prompt: Text, max_tokens: MaxTokens = 40) -> AsyncIterator[Any]:
        async with graphs.generate.stream(prompt, max_tokens) as tokens:
            yield tokens

    @app.get("/answer", response_class=EventSourceResponse)
    async def answer(items: Annotated[Any, Depends(answering)]) -> AsyncIterator[ServerSentEvent]:
        """Give a `sources` event, a `token` event for each piece of the answer, and then `done` or `error`."""
        async for event in events(items):
            yield event

    @app.get("/search")
    async def search(query: Text, limit: Limit = 3) -> dict[str, Any]:
        """Give only the sources."""
        return await graphs.search.execute(query, limit)

    @app.get("/generate", response_class=EventSourceResponse)
    async def generate(tokens: Annotated[Any, Depends(generating)]) -> AsyncIterator[ServerSentEvent]:
        """Continue the text, with no sources."""
        async for event in events(tokens):
            yield event

    @app.get("/health")
    async def health() -> Response:
        """Give each replica's state. The status is 503 if some pool has none that is ready."""
        pools = {name: await asyncdag.replicas(pool).statistics() for name, pool in graphs.pools.items()}
        states = {name: [row.state for row in rows] for name, rows in pools.items()}
        return JSONResponse(states, 200 if all("ready" in some for some in states.values()) else 503)

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(), media_type=CONTENT_TYPE_LATEST)

    @app.post("/roll", status_code=204)
    async def roll() -> None:
        """Load the reranking model again, one replica at a time, while the service answers."""
        await graphs.roll()

    return app
