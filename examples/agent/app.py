"""The HTTP routes. They hold nothing: each one reads or writes the store."""

from collections.abc import AsyncIterator
from pathlib import Path
from typing import Annotated, Any

from fastapi import Body, Depends, FastAPI, Header, HTTPException, Request, Response
from fastapi import Path as InPath
from fastapi.responses import FileResponse, JSONResponse
from fastapi.sse import EventSourceResponse, ServerSentEvent

import asyncdag

from .agent import Memory
from .model import Messages

ChatId = Annotated[str, InPath(pattern=r"^[\w-]{1,64}$")]
Text = Annotated[str, Body(embed=True, min_length=1, max_length=500)]


def make_app(graph: asyncdag.DurableGraph, memories: asyncdag.KeyedActors[Memory]) -> FastAPI:
    app = FastAPI(title="asyncdag agent")

    async def existing(id: ChatId) -> asyncdag.Run:
        try:
            await (run := graph.run(id)).status()
        except KeyError:
            raise HTTPException(404, f"There is no chat {id}.") from None
        return run

    Chat = Annotated[Any, Depends(existing)]

    @app.exception_handler(asyncdag.Error)
    async def refuse(request: Request, error: asyncdag.Error) -> Response:
        return JSONResponse({"detail": str(error)}, 409)

    @app.get("/")
    async def page() -> Response:
        return FileResponse(Path(__file__).with_name("page.html"))

    @app.put("/chats/{id}", status_code=204)
    async def start(id: ChatId, text: Text) -> None:
        """Begin a chat. A client that gets no answer can safely send this again."""
        try:
            await graph.start(id, id, text)
        except ValueError as error:
            raise HTTPException(409, str(error)) from None

    @app.post("/chats/{id}/text", status_code=204)
    async def go_on(chat: Chat, text: Text) -> None:
        await chat.send("text", text)

    @app.post("/chats/{id}/approval", status_code=204)
    async def approve(chat: Chat, approved: Annotated[bool, Body(embed=True)]) -> None:
        """In a real service, only a manager would be allowed to call this."""
        await chat.send("approval", approved)

    @app.get("/chats/{id}/memory")
    async def memory(chat: Chat) -> Messages:
        """The earlier messages that the model is shown."""
        return await memories[chat.id].recall()

    @app.delete("/chats/{id}/memory", status_code=204)
    async def forget(chat: Chat) -> None:
        await memories.delete(chat.id)

    @app.get("/chats/{id}/events", response_class=EventSourceResponse)
    async def events(
        chat: Chat, last_event_id: Annotated[int, Header(ge=0, lt=2**31)] = 0
    ) -> AsyncIterator[ServerSentEvent]:
        """An event's id counts the events so far. A browser that reconnects sends the last id that it has had."""
        count = last_event_id
        async for item in chat.stream(start=count):
            count += 1
            yield ServerSentEvent(id=str(count), **item)

    return app
