"""The interface of a link. tests/test_links.py holds every kind to it."""

from abc import ABC, abstractmethod
from typing import ClassVar, Final

from hcomm_proto.dtypes import Array, DType

# How a link may treat a payload. Flags, as plain numbers because they are tested for every frame.
CAPTURE: Final = 0  # The caller may change it as soon as `try_send` returns.
LEND: Final = 1  # It stays as it is until `flush` has returned True.
REPEAT: Final = 2  # It is also the payload of the lane's last frame over this kind of link.


class LinkClosedError(Exception):
    """The link to `peer` has ended, or could not be made. Why is for the control plane to find out."""

    def __init__(self, peer: int, reason: str) -> None:
        super().__init__(reason)
        self.peer = peer


class Link(ABC):
    """An ordered, two-way stream of frames to one peer, for one thread at a time. No method blocks.

    Arrays are contiguous and have one dimension. A link takes at least `LINK_WINDOW_FRAMES` frames that the peer has
    not read. Frames that were sent before it ended can still be received.
    """

    kind: ClassVar[str]

    def __init__(self, peer: int, backlog: set["Link"]) -> None:
        self.peer = peer
        # Why frames can no longer be sent, or why some were lost.
        self.broken = ""
        self._backlog = backlog

    @abstractmethod
    def try_send(self, header: bytes, payload: Array | None, mode: int) -> bool:
        """False if the window is full. If the frame still needs `flush`, the link adds itself to the backlog."""

    @abstractmethod
    def flush(self) -> bool:
        """Moves sent frames along. True once they need nothing more from us, or are lost: it leaves the backlog."""

    @abstractmethod
    def peek(self, expected_payload_bytes: int = 0) -> bytes | None:
        """The next frame's header, if it has come. After a frame smaller than expected, the link is of no more use."""

    @abstractmethod
    def view(self, dtype: DType, size_bytes: int) -> Array | None:
        """The peeked frame's payload, if all of it has come. Valid until `release`."""

    @abstractmethod
    def release(self) -> None:
        """Moves on to the next frame. Raises if the sender withdrew the payload while it was being read."""

    def read_into(self, target: Array) -> bool:
        """Copies the peeked frame's payload and releases it. On False, call again with the same target."""
        payload = self.view(target.dtype, target.nbytes)
        if payload is None:
            return False
        target[...] = payload
        self.release()
        return True

    @abstractmethod
    def arm(self, *, reading: bool) -> tuple[int, int]:
        """Announces sleep. Gives a descriptor and the poll events that tell of progress; none if the lane is woken."""

    def woken(self) -> None:  # noqa: B027
        """The descriptor had an event."""

    def disarm(self) -> None:  # noqa: B027
        """The sleep is over."""

    @abstractmethod
    def poison(self) -> None:
        """Ends the link at once, and withdraws lent payloads. From any thread."""

    @abstractmethod
    def finish(self) -> bool:
        """Says that no more will be sent. True once closing would lose nothing; call again until then."""

    @abstractmethod
    def close(self) -> None: ...
