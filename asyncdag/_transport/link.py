"""`Link`, the base class of connections between two loops, and `Receiver`, to which a link delivers messages.

`LoopbackLink` joins a loop to itself. The link between different loops is in `sockets/socket_link.py`.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from typing import cast

from .._wire.addresses import Address
from .._wire.messages import KINDS, TYPES, Collapsing, Fields, Message
from .._wire.payloads import BufferPayload
from .shm.ownership import hand_over

UNREAD_SECONDS = 0.001
"""How long a loop may run calls back to back without reading its links. The next call then reads first.

That read is how a call learns of its cancellation before it starts.
"""

logger = logging.getLogger("asyncdag")


class Receiver:
    """Base class of the objects that are registered at a port of a hub, and handle the messages sent there."""

    __slots__ = ()

    handlers = cast(Mapping[type, Callable[..., None]], {})
    """Maps each type of message to a method, which is called as `handler(self, link, message)`.

    A handler must not call `asyncio.get_running_loop`. On a link of the guest loop, the handler may run on a host's
    thread, where the running loop is the host's.
    """

    def on_error(self, link: Link, message: Message, error: BaseException) -> None:
        """Fail whoever is waiting for a message whose handler raised.

        The default closes the link, so that everything which depends on the link is told of its loss.
        """
        link.close()


class Link:
    """Base class of ordered connections between two loops.

    Users of a link call `send`, `flush` and `close`. Subclasses implement `send_fields`, and also `flush` and
    `catch_up` if they buffer.
    """

    def __init__(self, ports: Mapping[int, Receiver], peer: str, address: Address | None = None) -> None:
        self.peer = peer
        """The name of the loop at the other end."""
        self.address = address
        """The address that this end dialled, or `None` if this end did not dial."""
        self.open = True
        self.on_lost: dict[object, Callable[[Link], None]] = {}
        """Callbacks that run once, when the link closes. Each owner chooses a key by which it can remove its own."""
        self.collapsing: Collapsing | None = None
        """The notice that a mesh at the other end sent just before it killed its ranks, if it has sent one."""
        self._ports = ports

    def send(self, message: Message) -> None:
        """Queue a whole message, or raise and queue nothing.

        The caller must then call `flush`, or `settle` on the loop's `WriteScheduler`.
        """
        self.send_fields(KINDS[type(message)], message[:])

    def send_fields(self, kind: int, fields: Fields, small: bool = False) -> None:
        """Queue a message that is given as its kind and a plain tuple, which is quicker than `send`.

        With `small`, the caller promises that no field is a `BufferPayload`, so the link need not check.
        """
        raise NotImplementedError

    def flush(self) -> None:
        """Write the queued messages. This method is thread-safe."""

    def send_now(self, message: Message) -> None:
        self.send(message)
        self.flush()

    def catch_up(self) -> None:
        """Deliver the messages that have arrived, without waiting for the loop's next iteration.

        Does nothing if the link has already caught up within the last `UNREAD_SECONDS`.
        """

    def deliver(self, message: Message) -> None:
        """Pass a message to the receiver at its port. A message for a port with no receiver is dropped."""
        receiver = self._ports.get(message.port)
        if receiver is not None:
            receiver.handlers[type(message)](receiver, self, message)

    def report(self, message: Message, error: BaseException) -> None:
        """Log that a message's handler raised, and pass the error to the receiver's `on_error`.

        The delivery of other messages continues, unless the receiver closes the link or `on_error` raises too.
        """
        if isinstance(error, Exception):
            logger.error("A %s message could not be handled.", type(message).__name__, exc_info=error)
        try:
            if receiver := self._ports.get(message.port):
                receiver.on_error(self, message, error)
        except Exception:
            logger.exception("Nor could that be reported, so the link is closed.")
            self.close()

    def close(self) -> None:
        """Mark the link as closed, and run its `on_lost` callbacks, newest first."""
        self.open = False
        while self.on_lost:
            try:
                self.on_lost.popitem()[1](self)
            except Exception:
                logger.exception("The loss of a link could not be handled.")


class LoopbackLink(Link):
    """The link from a loop to itself. Sending a message calls its handler at once."""

    def send_fields(self, kind: int, fields: Fields, small: bool = False) -> None:
        message = TYPES[kind]._make(
            (*fields[:-1], hand_over(fields[-1])) if type(fields[-1]) is BufferPayload else fields
        )
        try:
            self.deliver(message)
        except Exception as error:
            self.report(message, error)
