"""Write the report when a scheduler sends SIGTERM, and end as promptly as Python would.

A Python handler runs only when the main thread returns from XLA, which may take minutes. So
`faulthandler`'s C handler, which needs no thread's help, wakes a second thread through a pipe.
"""

import _thread
import contextlib
import faulthandler
import os
import signal
import threading
from collections.abc import Callable, Iterator

STATUS = 128 + signal.SIGTERM


@contextlib.contextmanager
def on_sigterm(finish: Callable[[], object]) -> Iterator[Callable[[], object]]:
    """On SIGTERM, call `finish` and end the process, without running the script any further.

    Yields a function that starts the second thread, once there is XLA to be stuck in.
    """
    if signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL:
        yield lambda: None
        return
    process, once, reader, writer = os.getpid(), threading.Lock(), *os.pipe()

    def terminate() -> None:
        once.acquire()  # never released: the slower of the two threads waits here for the end
        try:
            finish()
        finally:
            os._exit(STATUS)

    def handler(*_: object) -> None:
        if is_ours():  # and not merely called by a handler that the script put in its place
            terminate()

    def is_ours() -> bool:
        return signal.getsignal(signal.SIGTERM) is handler

    def wait() -> None:
        if os.read(reader, 1):
            terminate()

    def remove() -> None:
        if is_ours():
            if has_c_handler:
                faulthandler.unregister(signal.SIGTERM)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    signal.signal(signal.SIGTERM, handler)
    if has_c_handler := hasattr(faulthandler, "register"):  # not on Windows
        os.set_blocking(writer, False)
        faulthandler.register(signal.SIGTERM, writer, all_threads=False, chain=True)
        _keep_from_children(remove)
    try:
        # Not `threading`, so that the script does not find it among its own threads.
        yield lambda: _thread.start_new_thread(wait, ())
    finally:
        if os.getpid() == process:
            remove()
            os.close(writer)


def _keep_from_children(remove: Callable[[], None]) -> None:
    """SIGTERM is blocked during a fork, so that no child gets it with the handler still on."""
    saved = threading.local()

    def before() -> None:
        saved.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

    def after() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, saved.mask)

    def in_child() -> None:
        remove()
        after()

    os.register_at_fork(before=before, after_in_parent=after, after_in_child=in_child)
