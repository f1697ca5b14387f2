"""What happens when an exception, such as Ctrl-C, stops a call half way.

The other ranks are waiting for the rest of the call, and a link may hold half a message. Neither can be repaired, so
the communicator is aborted, which tells the other ranks at once. Every place where a call can be cut short catches the
exception, passes it to `abort_interrupted`, and raises it again.
"""

from typing import Protocol

from hcomm_proto.errors import HcommError
from hcomm_proto.interrupts import interruption_reason


class Abort(Protocol):
    """Aborts a communicator. `cause` is the exception that made that necessary, if there was one."""

    def __call__(self, reason: str, /, *, cause: BaseException | None = None) -> None: ...


def abort_interrupted(
    abort: Abort, error: BaseException, during: str = "", *, unless: type[BaseException] | None = None
) -> None:
    """Aborts the communicator because `error` has interrupted a call.

    Args:
        abort: Aborts the communicator.
        error: The exception that was caught.
        during: What was interrupted, for the message, such as "while leaving".
        unless: The kind of exception that leaves no rank waiting at this place, and so needs no abort.
    """
    if unless is None or not isinstance(error, unless):
        abort(interruption_reason(error, during), cause=error)


def hcomm_error_behind(error: BaseException | None) -> HcommError | None:
    """`error` if it is an HcommError, or else the first one among the exceptions that led to it."""
    seen: set[int] = set()
    while error is not None and id(error) not in seen:
        if isinstance(error, HcommError):
            return error
        seen.add(id(error))
        error = error.__context__ if error.__cause__ is None else error.__cause__
    return None
