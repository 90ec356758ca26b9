"""The steps after training that a user may give up on, and still get the model."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from sparkdl.logs import log

#: A shorter wait is not announced.
_SILENT_S = 2.0


@contextmanager
def skippable_wait(what: str) -> Iterator[None]:
    """Says what a slow block is waiting for. An interrupt ends only the block."""
    notice = threading.Timer(_SILENT_S, log.info, ["Waiting for %s. Interrupt to skip it.", what])
    try:
        # No other thread gets interrupts.
        if threading.current_thread() is threading.main_thread():
            notice.start()
        yield
    except KeyboardInterrupt:
        log.warning("the fit was interrupted while it waited for %s, and ends without that.", what)
    finally:
        notice.cancel()
