"""What a call over gRPC does when it is interrupted, as by Ctrl-C or an exception from a signal handler."""

from collections.abc import Callable

from hcomm_proto.errors import HcommError


def run_or_abort(run: Callable[[], None], call: object, abort: Callable[[str], None]) -> None:
    """Calls `run`, and aborts this rank if it raises anything but an `HcommError`. The exception is raised again.

    The daemon is then still in the call, and other ranks would wait for data that this one will never send. `call`
    names the call in the reason that they are given.
    """
    try:
        run()
    except HcommError:
        raise
    except BaseException as error:
        abort(f"it was interrupted in {call} by {error!r}")
        raise
