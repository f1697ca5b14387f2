"""Telling when this process has run out of something, so that it does not blame a peer or the network."""

import errno
import os
import resource
from contextlib import ExitStack

# What dialling one peer may need.
_SPARE_DESCRIPTORS = 4


def current_shortage() -> str:
    """What this process has run out of, and the limit to raise, to follow "it has". Empty if there is no shortage."""
    with ExitStack() as opened:
        try:
            for _ in range(_SPARE_DESCRIPTORS):
                opened.callback(os.close, os.eventfd(0))
        except OSError as error:
            if error.errno == errno.EMFILE:
                limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
                return f"run out of file descriptors; raise `ulimit -n` from {limit}, or close some files"
    return ""
