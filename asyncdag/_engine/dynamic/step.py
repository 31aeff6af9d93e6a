"""`Step`, the library's record of one `.bind` in an awaiting function, and `Ref`, a reference to its value."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

from ..._plan.shapes import Form, FrozenPath, MethodUse
from ..._wire.payloads import Payload
from .scheduler import Scheduler
from .sender import BindContext
from .subgraph import Subgraph


class Step:
    """One bound node of one execution.

    The function holds a `Node`, which refers to the step, and the library holds only the step. So the node's finaliser
    runs as soon as the function drops it.
    """

    __slots__ = (
        "awaited",
        "bind_context",
        "constants",
        "form",
        "index",
        "inputs",
        "key",
        "number",
        "reader",
        "scheduler",
        "subgraph",
        "usable",
        "use",
    )

    index: int
    """The step's position in its subgraph, counted from the end: the last step has 0. It is set by the cut."""
    key: int | Subgraph | None
    """Set only for a keyed step: the digest of its routing key, or the fetch that brings the key."""

    def __init__(
        self,
        scheduler: Scheduler,
        number: int,
        use: MethodUse,
        form: Form,
        inputs: Sequence[Ref],
        constants: Payload,
        bind_context: BindContext,
    ) -> None:
        self.scheduler = scheduler
        self.number = number
        """The last part of the step id."""
        self.use = use
        """The method, with its options."""
        self.form = form
        """Which of the arguments are nodes and which are constants, and the names of the keyword arguments."""
        self.inputs = inputs
        """The nodes that the step reads or comes after. Like `constants`, it is cleared when the subgraph is built."""
        self.constants = constants
        self.bind_context = bind_context
        self.usable = True
        """Whether the function still refers to the step's node."""
        self.subgraph: Subgraph | None = None
        """`None` while the step is in the bind buffer."""
        # The rest matter only while the step is in the bind buffer.
        self.reader: object = False
        """`False` if nothing reads the step, or the `SubgraphBuilder` that alone reads it.

        It is `True` if the step has to end a subgraph of its own, as when several builders read it.
        """
        self.awaited: tuple[Ref, ...] = ()
        """The ref to deliver to, if the function is awaiting the step's whole value and keeps its node."""


Ref: TypeAlias = tuple[Step, FrozenPath, list[Any]]
"""A step, the path to a part of its value, and a *cell*: a list that is empty until the function has had that part."""

AFTER: list[Any] = []
"""Takes the place of the cell in a `Ref` that comes from `after=`, whose value is not wanted."""
