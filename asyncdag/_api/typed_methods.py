"""The types that `@method` and `@batch` return, as far as type checkers know. Nothing here is ever instantiated.

To a type checker, a handle has its class's type, and a placeholder has the type of the value that it stands for. Those
two rules let one ParamSpec describe a direct call, `.remote` and `.bind`, with placeholders at any depth of the
arguments. At run time, `BoundMethod` implements all of these methods.

In the generic classes, `P` is the method's parameters without `self`, `R_co` is its result or the type of its stream's
items, and `F_co` is the function as it was written.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Coroutine, Generator, Iterator, Sequence
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Generic,
    Literal,
    ParamSpec,
    Protocol,
    Self,
    TypeAlias,
    TypeVar,
    overload,
)

from .._engine.stream import Stream

if TYPE_CHECKING:
    from ray import ObjectRef

    Reference: TypeAlias = ObjectRef[Any]

P = ParamSpec("P")
T = TypeVar("T")
U = TypeVar("U")
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)
F_co = TypeVar("F_co", covariant=True)
M = TypeVar("M", bound="MethodDescriptor[Any]")

StreamEnding: TypeAlias = Exception | type[StopAsyncIteration]
"""What a streaming batch method may yield in a caller's place, to end that caller's stream."""
Async: TypeAlias = Coroutine[Any, Any, T]


class MethodDescriptor(Generic[F_co]):
    """A decorated method. Read from an instance or a handle it is this object, and from the class it is `F_co`."""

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
            sticky: bool = ...,
        ) -> Self: ...


class Method(MethodDescriptor[F_co], Generic[P, R_co, F_co]):
    """A method that returns one result."""

    if TYPE_CHECKING:

        def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> Async[R_co]: ...

        # No type can say "each parameter, or a reference to it". So a call with a reference as its first or second
        # argument matches an overload that checks nothing.
        @overload
        def remote(self, /, *args: P.args, **kwargs: P.kwargs) -> ObjectRef[R_co]: ...
        @overload
        def remote(self, first: Reference, /, *args: Any, **kwargs: Any) -> ObjectRef[R_co]: ...
        @overload
        def remote(self, first: Any, second: Reference, /, *args: Any, **kwargs: Any) -> ObjectRef[R_co]: ...
        def remote(self, /, *args: Any, **kwargs: Any) -> Any: ...

        def bind(self, /, *args: P.args, **kwargs: P.kwargs) -> R_co: ...

        def broadcast(self, /, *args: P.args, **kwargs: P.kwargs) -> Async[list[R_co]]: ...


class StreamMethod(MethodDescriptor[F_co], Generic[P, R_co, F_co]):
    """A method that yields a stream. It has no `remote` and no `broadcast`."""

    if TYPE_CHECKING:

        def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> Stream[R_co]: ...

        def bind(self, /, *args: P.args, **kwargs: P.kwargs) -> AsyncIterator[R_co]: ...


class GeneratorMethod(StreamMethod[P, R_co, F_co]):
    """A plain `def` generator, which is a stream unless it is bound with `copy=False`."""

    if TYPE_CHECKING:

        @overload
        def options(  # type: ignore[overload-overlap]
            self,
            *,
            copy: Literal[False],
            concurrency_group: str | None = ...,
            after: object = ...,
            readonly: bool = ...,
            spread: bool = ...,
            key: object = ...,
            sticky: bool = ...,
        ) -> UncopiedGenerator[P, R_co]: ...
        @overload
        def options(
            self,
            *,
            concurrency_group: str | None = ...,
            after: object = ...,
            copy: bool = ...,
            readonly: bool = ...,
            spread: bool = ...,
            key: object = ...,
            sticky: bool = ...,
        ) -> Self: ...
        def options(self, **options: Any) -> Any: ...


class UncopiedGenerator(MethodDescriptor[None], Generic[P, R_co]):
    """A plain `def` generator with `copy=False`, whose node stands for the generator object itself."""

    if TYPE_CHECKING:

        def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> Stream[R_co]: ...

        def bind(self, /, *args: P.args, **kwargs: P.kwargs) -> Generator[R_co, Any, Any]: ...


Function: TypeAlias = Callable[Concatenate[Any, P], R]
BatchFunction: TypeAlias = Callable[[Any, list[T]], R]


class MethodDecorator(Protocol):
    """The type of `method(...)` when it is called with options."""

    @overload
    def __call__(self, function: M, /) -> M: ...
    @overload
    def __call__(  # type: ignore[overload-overlap]
        self, function: Function[P, AsyncIterator[R]], /
    ) -> StreamMethod[P, R, Function[P, AsyncIterator[R]]]: ...
    @overload
    def __call__(  # type: ignore[overload-overlap]
        self, function: Function[P, Iterator[R]], /
    ) -> GeneratorMethod[P, R, Function[P, Iterator[R]]]: ...
    @overload
    def __call__(self, function: Function[P, Async[R]], /) -> Method[P, R, Function[P, Async[R]]]: ...
    @overload
    def __call__(self, function: Function[P, R], /) -> Method[P, R, Function[P, R]]: ...


class BatchDecorator(Protocol):
    """The type of `batch(...)`, which turns a function of lists into a method of single items.

    An exception in the returned list is raised in the caller, so it is not part of the result's type.
    """

    @overload
    def __call__(
        self, function: Callable[[list[T]], Async[Sequence[R | Exception]]], /
    ) -> Method[[T], R, BatchFunction[T, Async[list[R]]]]: ...  # For `@batch` on top of `@method`, which hides `self`.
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
        self, function: BatchFunction[T, AsyncIterator[Sequence[R | StreamEnding]]], /
    ) -> StreamMethod[[T], R, BatchFunction[T, AsyncIterator[list[R]]]]: ...
    @overload
    def __call__(
        self, function: BatchFunction[T, Iterator[Sequence[R | StreamEnding]]], /
    ) -> StreamMethod[[T], R, BatchFunction[T, Iterator[list[R]]]]: ...
    @overload
    def __call__(
        self, function: Callable[[Any, list[T], list[U]], Async[Sequence[R | Exception]]], /
    ) -> Method[[T, U], R, Callable[[Any, list[T], list[U]], Async[list[R]]]]: ...
    @overload
    def __call__(
        self, function: Callable[[Any, list[T], list[U]], AsyncIterator[Sequence[R | StreamEnding]]], /
    ) -> StreamMethod[[T, U], R, Callable[[Any, list[T], list[U]], AsyncIterator[list[R]]]]: ...
    @overload
    def __call__(self, function: Callable[..., Async[Sequence[R | Exception]]], /) -> Method[..., R, Any]: ...
    @overload
    def __call__(
        self,
        function: Callable[..., AsyncIterator[Sequence[R | StreamEnding]] | Iterator[Sequence[R | StreamEnding]]],
        /,
    ) -> StreamMethod[..., R, Any]: ...
    @overload
    def __call__(self, function: Callable[..., Sequence[R | Exception]], /) -> Method[..., R, Any]: ...
