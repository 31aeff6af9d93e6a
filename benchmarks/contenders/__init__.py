"""One module for each library, so that no process imports a rival. A row names the method that measures it."""


class Base:
    async def start(self) -> None:
        """Runs once in the process, before its first row."""

    async def stop(self) -> None:
        """Runs once in the process, after its last row."""

    async def graph_with_features(self, shape):
        """A peer runs the plain graph: no pools, retries or propagated variable."""
        return await self.graph(shape)

    async def ranks(self, shape):
        """A peer's call to several ranks is its fan-out."""
        return await self.graph(shape)
