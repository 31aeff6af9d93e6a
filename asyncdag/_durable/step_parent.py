"""`StepParent`, which ties the work that a step starts to that step."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, Self

from .._engine.admission import Admission
from .._errors import CompileError
from .._runtime.steps import DURABLE, Parent
from .._store.committer import Committer
from .._wire.contexts import Ancestry
from .steps import RunStep


class StepParent(Parent):
    """What the engine finds in `BINDER` while a step runs: the source of the ids for the step's work.

    A run that the step starts is *nested*. It must stay in the store for as long as the step might run again.
    """

    __slots__ = (
        "_forgetters",
        "_is_record",
        "_on_wait",
        "admission",
        "committer",
        "idlers",
        "is_abandoned",
        "origin",
        "task",
    )

    def __init__(
        self, key: str, step: RunStep, committer: Committer, admission: Admission, on_wait: Callable[[], object]
    ) -> None:
        """`key` is that of the step's run. `on_wait` is called when the step begins `idling`."""
        # The name and the digest are included so that changed code can never reuse an id for other work.
        name = f"{key}/{step.number}/{step.name}/{step.digest}"
        super().__init__(Ancestry(hashlib.sha256(name.encode()).hexdigest()[:32] + DURABLE))
        self._is_record = step.name.startswith("record(")
        self.origin = key, step.number
        self.task: asyncio.Task[Any] | None = None
        """The task that runs the step, while it does."""
        self.committer = committer
        self.admission = admission
        """Where the step's run has its place."""
        self.is_abandoned = False
        """Whether the step is being cancelled only because its run leaves this process."""
        self.idlers = 0
        """How many of the step's tasks are inside `idling`."""
        self._on_wait: Callable[[], object] | None = on_wait
        """It is `None` once the step has ended."""
        self._forgetters: list[Callable[[], object]] | None = []
        """It is `None` once the step can never run again."""

    @property
    def has_ended(self) -> bool:
        return self._on_wait is None

    @property
    def names_by_work(self) -> bool:
        """Any step but a `record` starts one thing, which the step's own id names already."""
        return self._is_record

    def end(self) -> None:
        self._on_wait = self.task = None

    def name_run(self, graph: str, digest: str) -> str:
        """Return the id of the next nested run. It does not depend on the step's runs with other arguments."""
        return self.name_child(f"{graph.encode().hex()}/{digest}").removesuffix(DURABLE)

    @contextlib.contextmanager
    def idling(self) -> Iterator[None]:
        """Mark a wait that a drain must not wait for, such as one for a nested run, which keeps its own history."""
        self.idlers += 1
        if self._on_wait is not None:
            self._on_wait()
        try:
            yield
        finally:
            self.idlers -= 1

    def forget_later(self, forget: Callable[[], object]) -> None:
        """Call `forget`, which forgets a nested run, once the step can never run again."""
        if self._forgetters is None:
            forget()
        else:
            self._forgetters.append(forget)

    def settle(self) -> None:
        """Learn that the step can never run again."""
        forgetters, self._forgetters = self._forgetters, None
        for forget in forgetters or ():
            forget()

    def as_parent(self) -> Self:
        return self

    def owns(self, scope: object) -> bool:
        return False

    def is_within(self, admission: object) -> bool:
        return admission is self.admission

    def bind(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise CompileError("A function that is given to asyncdag.record cannot bind nodes. Call the method instead.")

    set_key = adopt = bind
