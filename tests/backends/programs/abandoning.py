"""Makes a call that waits behind one whose reference is never ready, and waits to be killed."""

import asyncio

import asyncdag


class Idler(asyncdag.Actor):
    async def idle(self):
        await asyncio.Event().wait()


asyncdag.init()
idler, notebook = Idler.remote(), asyncdag.get_actor("notebook")
notebook.note.remote(idler.idle.remote())
notebook.note.remote("too early")
print("called")
input()
