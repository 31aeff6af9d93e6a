"""A workaround for a bug in `asyncio.TaskGroup` before Python 3.13, which can leave `Task.cancelling()` too high.

When a child task fails, its group cancels the parent task, and later withdraws that request with `uncancel`. Those
versions do not withdraw it if the parent had already reached the end of the `async with` block. `FunctionRun.drive`
needs the right count to tell its own cancellation of the function from the caller's, and so does `asyncio.timeout`.
"""

from __future__ import annotations

import asyncio
import sys
from typing import Any

from ..._observe.stacks import suspended_frames


def withdraw_group_request(task: asyncio.Task[Any], coroutine: object) -> None:
    """If the coroutine is waiting at the end of a task group that has cancelled `task`, withdraw that request.

    Call this before the `CancelledError` is thrown into the coroutine, while its frames still show where it is waiting.
    """
    if sys.version_info >= (3, 13):
        return
    for frame in suspended_frames(coroutine):
        if frame.f_globals is vars(asyncio.taskgroups):
            group, block_raised = frame.f_locals["self"], frame.f_locals["et"] is not None
            if group._parent_cancel_requested and not block_raised:
                group._parent_cancel_requested = False
                task.uncancel()
