"""The static type of a mesh's handle. Nothing here is instantiated: at run time the handle is an ordinary one.

Python's type system cannot express "this class, with each result wrapped in a list". So a type checker knows only that
`mesh.step` gives a list, whereas for `mesh[Trainer.step]` it also knows the parameters and the type of the items.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar, overload

from .._api.typed_methods import Async, Function, Method, P, R

A_co = TypeVar("A_co", covariant=True)


class Mesh(Generic[A_co]):
    """A handle to a mesh. It is used like an actor's handle, but each call gives the list of the ranks' results.

    `handle[Trainer.step]` is the same as `handle.step`, with a more exact static type.
    """

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Method[..., list[Any], Any]: ...

        @overload
        def __getitem__(self, function: Function[P, Async[R]], /) -> Method[P, list[R], Any]: ...
        @overload
        def __getitem__(self, function: Function[P, R], /) -> Method[P, list[R], Any]: ...
        def __getitem__(self, function: Any, /) -> Any: ...

        async def __aenter__(self) -> Self: ...

        async def __aexit__(self, *exc_info: object) -> None: ...
