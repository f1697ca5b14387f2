"""Locks that belong to the whole process, and so outlive a fork."""

import os
import threading


def process_lock() -> "threading.RLock":
    """A reentrant lock that is free in a forked child, where the thread that held it does not exist.

    It is never collected, so make one only as a module is imported.
    """
    lock = threading.RLock()
    # The standard library frees its own locks with this method.
    os.register_at_fork(after_in_child=lock._at_fork_reinit)  # type: ignore[attr-defined]  # noqa: SLF001
    return lock
