"""Log lines that carry the id of the request that they belong to, in whichever process they are written."""

import contextvars
import logging

REQUEST_ID = contextvars.ContextVar("REQUEST_ID", default="-")


def _add_request_id(record: logging.LogRecord) -> bool:
    if not hasattr(record, "request_id"):
        record.request_id = REQUEST_ID.get()
    return True


def open_log(name: str) -> logging.Logger:
    """Call it once in a process. Ray forwards what an actor writes to the terminal of the service."""
    handler = logging.StreamHandler()
    handler.addFilter(_add_request_id)
    handler.setFormatter(logging.Formatter("[%(request_id)s] %(name)s[%(process)d]: %(message)s"))
    log = logging.getLogger(name)
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    return log
