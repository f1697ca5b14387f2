"""What a lane or a mailbox needs from the session that it belongs to."""

from typing import Protocol

from hcomm_proto.errors import HcommError


class Owner(Protocol):
    @property
    def is_abandoned(self) -> bool:
        """Whether the client has stopped waiting for a daemon that may wake, and go on with the calls that it had."""

    def why_ended(self) -> HcommError:
        """The error to raise for a pipe that has closed."""

    def abort_interrupted(self, error: BaseException, call: object) -> None:
        """Aborts this rank because `error` has cut `call` short. Other ranks would wait for the rest of it."""
