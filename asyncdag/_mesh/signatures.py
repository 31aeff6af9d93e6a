"""What type checkers are told of a mesh's handle. Nothing here is instantiated.

Python's types cannot say "this class, with each result in a list". So `mesh.step` knows only that it gives a list, and
`mesh[Trainer.step]` knows the parameters and the list's items too.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar, overload

from .._caller.handles.signatures import Async, Function, Method, P, R

A_co = TypeVar("A_co", covariant=True)


class Mesh(Generic[A_co]):
    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Method[..., list[Any], Any]: ...

        @overload
        def __getitem__(self, function: Function[P, Async[R]], /) -> Method[P, list[R], Any]: ...
        @overload
        def __getitem__(self, function: Function[P, R], /) -> Method[P, list[R], Any]: ...
        def __getitem__(self, function: Any, /) -> Any: ...

        async def __aenter__(self) -> Self: ...

        async def __aexit__(self, *exc_info: object) -> None: ...
