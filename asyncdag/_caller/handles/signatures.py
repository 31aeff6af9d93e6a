"""What type checkers are told that the decorators make of a method. Nothing here is instantiated.

A handle has its class's type, and a placeholder has the type of the value that it stands for. That is what lets one
ParamSpec describe a call, `.remote` and `.bind`, with placeholders at any depth of the arguments.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, Protocol, Self, TypeAlias, TypeVar, overload

from ..executions.iterators import Stream

if TYPE_CHECKING:
    from ray import ObjectRef

P = ParamSpec("P")
T = TypeVar("T")
U = TypeVar("U")
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)
F_co = TypeVar("F_co", covariant=True)
M = TypeVar("M", bound="Member[Any]")

Ending: TypeAlias = Exception | type[StopAsyncIteration]
Async: TypeAlias = Coroutine[Any, Any, T]


class Member(Generic[F_co]):
    """On the class it is `F_co`, the function as it was written."""

    if TYPE_CHECKING:

        @overload
        def __get__(self, instance: None, owner: type, /) -> F_co: ...
        @overload
        def __get__(self, instance: object, owner: type | None = None, /) -> Self: ...
        def __get__(self, instance: object, owner: type | None = None, /) -> Any: ...

        def options(
            self,
            *,
            concurrency_group: str | None = ...,
            after: object = ...,
            copy: bool = ...,
            readonly: bool = ...,
            spread: bool = ...,
            key: object = ...,
        ) -> Self: ...


class Method(Member[F_co], Generic[P, R_co, F_co]):
    if TYPE_CHECKING:

        def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> Async[R_co]: ...

        def remote(self, /, *args: P.args, **kwargs: P.kwargs) -> ObjectRef[R_co]: ...

        def bind(self, /, *args: P.args, **kwargs: P.kwargs) -> R_co: ...

        def broadcast(self, /, *args: P.args, **kwargs: P.kwargs) -> Async[list[R_co]]: ...


class StreamMethod(Member[F_co], Generic[P, R_co, F_co]):
    if TYPE_CHECKING:

        def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> Stream[R_co]: ...

        def bind(self, /, *args: P.args, **kwargs: P.kwargs) -> AsyncIterator[R_co]: ...


Function: TypeAlias = Callable[Concatenate[Any, P], R]
BatchFunction: TypeAlias = Callable[[Any, list[T]], R]


class MethodDecorator(Protocol):
    @overload
    def __call__(self, function: M, /) -> M: ...
    @overload
    def __call__(  # type: ignore[overload-overlap]
        self, function: Function[P, AsyncIterator[R]], /
    ) -> StreamMethod[P, R, Function[P, AsyncIterator[R]]]: ...
    @overload
    def __call__(self, function: Function[P, Async[R]], /) -> Method[P, R, Function[P, Async[R]]]: ...
    @overload
    def __call__(self, function: Function[P, R], /) -> Method[P, R, Function[P, R]]: ...


class BatchDecorator(Protocol):
    """An exception in the returned list is raised, so it is no part of the result's type."""

    @overload
    def __call__(
        self, function: Callable[[list[T]], Async[Sequence[R | Exception]]], /
    ) -> Method[[T], R, BatchFunction[T, Async[list[R]]]]: ...  # over `method`, which has hidden `self`
    @overload
    def __call__(
        self, function: BatchFunction[T, Async[Sequence[R | Exception]]], /
    ) -> Method[[T], R, BatchFunction[T, Async[list[R]]]]: ...
    @overload
    def __call__(
        self, function: BatchFunction[T, Sequence[R | Exception]], /
    ) -> Method[[T], R, BatchFunction[T, list[R]]]: ...
    @overload
    def __call__(
        self, function: BatchFunction[T, AsyncIterator[Sequence[R | Ending]]], /
    ) -> StreamMethod[[T], R, BatchFunction[T, AsyncIterator[list[R]]]]: ...
    @overload
    def __call__(
        self, function: Callable[[Any, list[T], list[U]], Async[Sequence[R | Exception]]], /
    ) -> Method[[T, U], R, Callable[[Any, list[T], list[U]], Async[list[R]]]]: ...
    @overload
    def __call__(
        self, function: Callable[[Any, list[T], list[U]], AsyncIterator[Sequence[R | Ending]]], /
    ) -> StreamMethod[[T, U], R, Callable[[Any, list[T], list[U]], AsyncIterator[list[R]]]]: ...
    @overload
    def __call__(self, function: Callable[..., Async[Sequence[R | Exception]]], /) -> Method[..., R, Any]: ...
    @overload
    def __call__(
        self, function: Callable[..., AsyncIterator[Sequence[R | Ending]]], /
    ) -> StreamMethod[..., R, Any]: ...
    @overload
    def __call__(self, function: Callable[..., Sequence[R | Exception]], /) -> Method[..., R, Any]: ...
