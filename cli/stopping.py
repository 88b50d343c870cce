"""Ending a command at once on Ctrl-C, where its work survives being cut off at any moment."""

import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait

# An endless wait would hold back Ctrl-C on Windows.
_POLL_S = 0.1
# What a shell reports for a command that Ctrl-C ended.
_INTERRUPTED = 130


def stopped_at_once[T](work: Callable[[], T]) -> T:
    """Python hears a signal only on the main thread, between calls. So that thread does nothing but wait."""
    done = Future[T]()

    def run() -> None:
        try:
            done.set_result(work())
        except BaseException as error:
            done.set_exception(error)

    try:
        threading.Thread(target=run, daemon=True).start()
        while not done.done():
            wait([done], _POLL_S)
    except KeyboardInterrupt:
        os.write(sys.stderr.fileno(), b"\nStopped. Repeat the command to go on.\n")
        # An orderly exit would wait for the windows that the network is running.
        os._exit(_INTERRUPTED)
    return done.result()
