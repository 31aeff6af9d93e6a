"""Machines that differ from the usual one, or from each other."""

import errno
import os

import numpy as np
import pytest
import ray
from support import Worker

import asyncdag
from asyncdag import _parts
from asyncdag._interfaces import Backend
from asyncdag._transport import listener as listener_module
from asyncdag._transport.shm import mappings

from .nodes import address_of, link_kinds, on

ELSEWHERE = "192.0.2.7"
"""Reserved for documentation, so no machine has it. It is only ever bound, never dialled."""


@pytest.mark.parametrize("lacking", ["dialler", "listener"])
async def test_a_link_is_made_when_only_one_end_has_shared_memory(cluster, lacking):
    class Peer(Worker):
        def __init__(self, lacks):
            super().__init__()
            mappings.AVAILABLE = mappings.AVAILABLE and not lacks

    async def double_there(other):
        return (await other.add(np.ones(1 << 18), np.ones(1 << 18))).sum()

    async with (
        on("head", Peer).remote(lacking == "dialler") as dialler,
        on("head", Peer).remote(lacking == "listener") as listener,
    ):
        assert await dialler.apply(double_there, listener) == 1 << 19
        assert await listener.apply(link_kinds) == {"AF_UNIX"}


async def test_an_actor_whose_socket_file_is_gone_is_reached_by_tcp(cluster):
    async with on("head").remote() as worker:
        os.unlink((await address_of(worker)).path)
        assert await worker.apply(link_kinds) == {"AF_INET"}


async def test_an_actor_listens_though_its_nodes_address_cannot_be_bound(cluster):
    def hide_behind_nat():
        _parts.parts[Backend].ip = ELSEWHERE

    class BehindNat:
        def __reduce__(self):
            return hide_behind_nat, ()

    # Ray unpickles a reference's value before the actor is made, and so before it listens.
    async with on("head").remote(ray.put(BehindNat())) as worker:
        address = await address_of(worker)
        assert (address.host, address.translated) == (ELSEWHERE, True)
        os.unlink(address.path)
        assert await worker.apply(link_kinds) == {"AF_INET"}  # by loopback, from its own node


def test_an_address_that_can_be_bound_is_the_only_one():
    with listener_module._listen_on_tcp("127.0.0.1") as listening:
        assert listening.getsockname()[0] == "127.0.0.1"


def test_loopback_is_never_widened_to_every_interface(monkeypatch):
    tried = []

    def refuse(address, **options):
        tried.append(address[0])
        raise OSError(errno.EADDRNOTAVAIL, "Cannot assign requested address")

    monkeypatch.setattr(listener_module.socket, "create_server", refuse)
    with pytest.raises(OSError, match="Cannot assign"):
        listener_module._listen_on_tcp("127.0.0.1")
    assert tried == ["127.0.0.1"]


async def test_an_error_names_the_socket_file_that_was_tried(cluster, monkeypatch):
    monkeypatch.setenv("ASYNCDAG_SILENCE_S", "3")
    async with on("head").remote() as worker:
        address = await address_of(worker)
        worker._target.address = address._replace(secret=bytes(32))
        with pytest.raises(asyncdag.LinkLostError, match=address.path):
            await worker.echo()
