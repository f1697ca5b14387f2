"""Waiting for several `Work`s at once. They may be of any streams and communicators."""

import concurrent.futures
from collections.abc import Iterable
from typing import Any, TypeVar

from hcomm._streams.work import Work, future_of, wait_for_futures
from hcomm_proto.errors import CommTimeoutError, InvalidArgumentError

T = TypeVar("T")


def wait_any(works: Iterable[Work[T]], *, timeout: float | None = None) -> Work[T]:
    """Waits until one of several calls has ended. The others go on.

    Args:
        works: At least one `Work`.
        timeout: Seconds to wait. None waits until a call ends, or meets its own timeout.

    Returns:
        The first of `works` that is done. Its `wait` gives its result, or raises its error.

    Raises:
        CommTimeoutError: `timeout` passed first. The calls go on.
        InvalidArgumentError: `works` is empty, or holds something else.
    """
    if not (listed := _checked(works)):
        raise InvalidArgumentError("wait_any needs at least one Work")
    if not wait_for_futures(list(map(future_of, listed)), timeout, concurrent.futures.FIRST_COMPLETED):
        raise CommTimeoutError(f"none of {len(listed)} calls is done after {timeout:g} s of waiting; they go on")
    return next(work for work in listed if work.done())


def wait_all(works: Iterable[Work[T]], *, timeout: float | None = None) -> list[T]:
    """Waits until several calls have all ended, even if some fail.

    Args:
        works: The calls' `Work`s.
        timeout: Seconds to wait in all. None waits until each call ends, or meets its own timeout.

    Returns:
        Their results, in the order of `works`.

    Raises:
        CommTimeoutError: `timeout` passed first. The calls go on.
        HcommError: The error of the first of `works` that failed.
        InvalidArgumentError: `works` holds something else.
        concurrent.futures.CancelledError: One of them was withdrawn.
    """
    listed = _checked(works)
    if not wait_for_futures(list(map(future_of, listed)), timeout):
        count = sum(not work.done() for work in listed)
        raise CommTimeoutError(
            f"{count} of {len(listed)} calls are not done after {timeout:g} s of waiting; they go on"
        )
    return [work.wait() for work in listed]


def _checked(works: Any) -> list[Work[Any]]:
    listed: list[Any] = list(works) if isinstance(works, Iterable) else [None]
    if not all(isinstance(work, Work) for work in listed):
        raise InvalidArgumentError(f"works must be a list of hcomm.Work, as a stream's calls give, not {works!r:.200}")
    return listed
