"""Keeps plain calls, which are not awaited, from holding the event loop while a separate daemon is silent."""

import concurrent.futures
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

from hcomm._streams.work import in_thread
from hcomm_proto.errors import ResourceError

T = TypeVar("T")

# A daemon that is running answers in about a millisecond, and well within this on a busy machine.
PATIENCE_S = 0.5


class Patience:
    """Makes one communicator's calls to its daemon in a thread, and waits only briefly for them.

    An embedded daemon cannot be silent while this process runs, so its calls are simply made.
    """

    def __init__(self, *, is_embedded: bool) -> None:
        self._is_embedded = is_embedded
        self._answers: dict[Callable[[], Any], Any] = {}
        self._overdue: list[Future[Any]] = []

    @property
    def is_daemon_silent(self) -> bool:
        """Whether a call that was given up on has still had no answer."""
        self._overdue = [call for call in self._overdue if not call.done()]
        return bool(self._overdue)

    def ask(self, question: Callable[[], T]) -> T:
        """The answer to `question`, however long it takes. It is kept for `latest`."""
        answer = self._answers[question] = question()
        return answer

    def latest(self, question: Callable[[], T]) -> T:
        """The answer to `question`, or its last one if the daemon is silent."""
        if question not in self._answers:
            return self.ask(question)
        if not self.is_daemon_silent:
            self.start(lambda: self.ask(question))
        answer: T = self._answers[question]
        return answer

    def start(self, function: Callable[[], object]) -> None:
        """Calls `function`. If that takes longer than `PATIENCE_S`, it goes on in the background."""
        call = None
        with suppress(ResourceError):  # With no thread to be had, `abort` and `status` must still work.
            call = None if self._is_embedded else in_thread(function)
        if call is None:
            function()
        elif concurrent.futures.wait([call], PATIENCE_S).done:
            call.result()
        else:
            self._overdue.append(call)

    def after_overdue(self, function: Callable[[], T]) -> Future[T]:
        """Calls `function` in a thread, without overtaking a call that goes on in the background."""
        earlier = list(self._overdue)

        def call_in_turn() -> T:
            concurrent.futures.wait(earlier)
            return function()

        return in_thread(call_in_turn)
