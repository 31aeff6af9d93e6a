"""`StorePort`: the port of a mesh's `torch.distributed` store, which is `MASTER_PORT` on rank 0.

A `TCPStore` has no authentication, and if it opens its own socket it listens on every interface, whatever host it is
given. So rank 0 wraps the `TCPStore` constructor, and passes a socket that is bound to one address to each store that
is to serve on the mesh's port. That covers the library's own store, an `env://` rendezvous, and a store that the user
makes. The constructor is wrapped only when something imports torch, so a mesh that does not use torch never loads it.
"""

from __future__ import annotations

import errno
import importlib.machinery
import ipaddress
import socket
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

_PARAMETERS = (
    *("host_name", "port", "world_size", "is_master", "timeout"),
    *("wait_for_workers", "multi_tenant", "master_listen_fd", "use_libuv"),
)
"""The names of the parameters of `TCPStore`, in order."""


class StorePort:
    """Reserves a free port on the node's address until `close`, by keeping a socket bound to it."""

    __slots__ = ("_reserved", "first_store", "near_address", "number")

    def __init__(self, ip: str) -> None:
        family, loopback = (socket.AF_INET6, "::1") if ":" in ip else (socket.AF_INET, "127.0.0.1")
        self.near_address = ip
        """The address at which the ranks on this node reach the store."""
        self.first_store: object = None
        """The library's own store, kept alive until the user makes a store on the port.

        The user's store then takes over the server, so no rank connects to a server that is closing.
        """
        self._reserved = socket.socket(family)
        # Allow a store's socket to bind to the same port.
        self._reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            self._reserved.bind((ip, 0))
        except OSError as error:
            if error.errno != errno.EADDRNOTAVAIL or ipaddress.ip_address(ip).is_loopback:
                raise
            # Behind NAT, the node's advertised address is not one of its own, so listen on every interface. The gateway
            # may not route that address back to this node either, so the local ranks use loopback.
            self._reserved.bind(("", 0))
            self.near_address = loopback
        self.number: int = self._reserved.getsockname()[1]

    def close(self) -> None:
        self.first_store = None
        self._reserved.close()

    def confine_stores(self) -> None:
        """Make each store that this process later starts on the port listen only on the reserved address."""
        if (distributed := sys.modules.get("torch.distributed")) is not None:
            self._wrap_constructor(distributed)
        else:
            sys.meta_path.insert(0, _AfterImport("torch.distributed", self._wrap_constructor))

    def _wrap_constructor(self, distributed: ModuleType) -> None:
        if not distributed.is_available():
            return
        construct = distributed.TCPStore.__init__

        def confined(store: object, /, *args: Any, **kwargs: Any) -> None:
            given = dict(zip(_PARAMETERS, args, strict=False), **kwargs)
            if given.get("is_master") and given.get("port") == self.number and given.get("master_listen_fd") is None:
                construct(store, **given | self._listen())
                self.first_store = None
            else:
                construct(store, *args, **kwargs)

        distributed.TCPStore.__init__ = confined

    def _listen(self) -> dict[str, object]:
        """Return the keyword arguments that give a `TCPStore` a listening socket on the reserved address."""
        place, family = self._reserved.getsockname(), self._reserved.family
        try:
            listening = socket.create_server(place, family=family, backlog=socket.SOMAXCONN)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
            return {}  # An earlier store is serving there, and torch shares its server if both are multi-tenant.
        # The libuv server of torch 2.7 cannot be given a socket.
        return {"master_listen_fd": listening.detach(), "use_libuv": False}


class _AfterImport:
    """An import hook that calls `function` with the module `name`, as soon as that module has been executed."""

    __slots__ = ("_function", "_name")

    def __init__(self, name: str, function: Callable[[ModuleType], None]) -> None:
        self._name = name
        self._function = function

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path, target) if name == self._name else None
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_call(module: ModuleType) -> None:
                execute(module)
                self._function(module)

            spec.loader.exec_module = execute_and_call  # type: ignore[method-assign]
        return spec
