"""A link: ordered messages between two loops."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from typing import ClassVar

from .._codec.payloads import BufferPayload
from .._protocol.addresses import Address
from .._protocol.messages import KINDS, TYPES, Collapsing, Fields, Message
from .ownership import hand_over

UNREAD_SECONDS = 0.001
"""How long calls may run, one after another, before the next one looks for its cancellation."""

logger = logging.getLogger("asyncdag")


class Receiver:
    """What listens at a port."""

    __slots__ = ()

    handlers: ClassVar[Mapping[type, Callable[..., None]]] = {}
    """For each type of message, a method that takes the link and the message."""

    def on_error(self, link: Link, message: Message, error: BaseException) -> None:
        """Fail whoever waits on a message that could not be handled. Those who wait on a link hear of its loss."""
        link.close()


class Link:
    """Its users send, flush and close. Others derive from it, and say how."""

    collapsing: Collapsing | None = None

    def __init__(self, ports: Mapping[int, Receiver], peer: str, address: Address | None = None) -> None:
        self.peer = peer
        """Names the loop at the other end."""
        self.address = address
        """Where it was dialled to, if this end dialled."""
        self.open = True
        self.on_lost: dict[object, Callable[[Link], None]] = {}
        self._ports = ports

    def send(self, message: Message) -> None:
        """Queue a message, whole, or raise and queue nothing. The caller then flushes, or has its writer settle."""
        self.send_fields(KINDS[type(message)], message[:])

    def send_fields(self, kind: int, fields: Fields, small: bool = False) -> None:
        """`small` is the sender's word that no field is a `BufferPayload`."""
        raise NotImplementedError

    def flush(self) -> None:
        """Write what is queued. Any thread may."""

    def send_now(self, message: Message) -> None:
        self.send(message)
        self.flush()

    def catch_up(self) -> None:
        """Deliver what has arrived, without waiting for the loop to turn, unless that has only just been done."""

    def deliver(self, message: Message) -> None:
        receiver = self._ports.get(message[0])
        if receiver is not None:
            receiver.handlers[type(message)](receiver, self, message)

    def report(self, message: Message, error: BaseException) -> None:
        """Tell a message's receiver that its delivery raised. Other messages go on."""
        if isinstance(error, Exception):
            logger.error("A %s message could not be handled.", type(message).__name__, exc_info=error)
        try:
            if receiver := self._ports.get(message[0]):
                receiver.on_error(self, message, error)
        except Exception:
            logger.exception("Nor could that be reported, so the link is closed.")
            self.close()

    def close(self) -> None:
        self.open = False
        while self.on_lost:
            try:
                self.on_lost.popitem()[1](self)
            except Exception:
                logger.exception("The loss of a link could not be handled.")


class LoopbackLink(Link):
    """From a loop to itself. It delivers at once."""

    def send_fields(self, kind: int, fields: Fields, small: bool = False) -> None:
        message = TYPES[kind]._make(
            (*fields[:-1], hand_over(fields[-1])) if type(fields[-1]) is BufferPayload else fields
        )
        try:
            self.deliver(message)
        except Exception as error:
            self.report(message, error)
