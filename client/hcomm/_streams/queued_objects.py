"""The `_object` collectives that return a `Work` at once. `queued_operations` says how they are declared."""

# mypy: disable-error-code="empty-body"

from collections.abc import Sequence
from typing import Any

from hcomm._ops import objects
from hcomm._streams.forms import queued
from hcomm._streams.work import Work


class QueuedObjects:
    """A base of `QueuedOperations`. Each sends its objects as they are when it is called."""

    @queued(objects.detaching(objects.broadcast_object))
    def broadcast_object(
        self, /, obj: Any, *, root: int = 0, timeout: float | None = None, label: str | None = None
    ) -> Work[Any]:
        """Queues `Communicator.broadcast_object`, and returns at once.

        Gives every rank the root's Python object.

        Args:
            obj: The object to send. It is ignored on ranks other than the root.
            root: The rank that sends.
            timeout: Seconds to wait. None is the config's `timeout`, and `math.inf` is no limit.
            label: Text that must be the same on every rank. It tells similar calls apart, and shows in errors.

        Returns:
            A `Work`. Its result: the root's `obj`, or a copy of it on other ranks.
        """

    @queued(objects.detaching(objects.all_gather_object))
    def all_gather_object(
        self, /, obj: Any, *, timeout: float | None = None, label: str | None = None
    ) -> Work[list[Any]]:
        """Queues `Communicator.all_gather_object`, and returns at once.

        Gives every rank the Python objects of all ranks.

        Args:
            obj: This rank's object.
            timeout: Seconds to wait. None is the config's `timeout`, and `math.inf` is no limit.
            label: Text that must be the same on every rank. It tells similar calls apart, and shows in errors.

        Returns:
            A `Work`. Its result: a list with a copy of each rank's `obj`.
        """

    @queued(objects.detaching(objects.gather_object))
    def gather_object(
        self, /, obj: Any, *, root: int = 0, timeout: float | None = None, label: str | None = None
    ) -> Work[Any]:
        """Queues `Communicator.gather_object`, and returns at once.

        Gives the root the Python objects of all ranks.

        Args:
            obj: This rank's object.
            root: The rank that gets the result.
            timeout: Seconds to wait. None is the config's `timeout`, and `math.inf` is no limit.
            label: Text that must be the same on every rank. It tells similar calls apart, and shows in errors.

        Returns:
            A `Work`. Its result: on the root, a list with a copy of each rank's `obj`. On other ranks, None.
        """

    @queued(objects.detaching(objects.scatter_object))
    def scatter_object(
        self, /, objs: Sequence[Any] | None, *, root: int = 0, timeout: float | None = None, label: str | None = None
    ) -> Work[Any]:
        """Queues `Communicator.scatter_object`, and returns at once.

        Gives rank `r` the root's Python object `objs[r]`.

        Args:
            objs: On the root, an object for each rank. Other ranks pass None.
            root: The rank that sends.
            timeout: Seconds to wait. None is the config's `timeout`, and `math.inf` is no limit.
            label: Text that must be the same on every rank. It tells similar calls apart, and shows in errors.

        Returns:
            A `Work`. Its result: a copy of the root's `objs[rank]`.
        """

    @queued(objects.detaching(objects.all_to_all_object))
    def all_to_all_object(
        self, /, objs: Sequence[Any], *, timeout: float | None = None, label: str | None = None
    ) -> Work[list[Any]]:
        """Queues `Communicator.all_to_all_object`, and returns at once.

        Sends the Python object `objs[r]` to rank `r`, and receives one from every rank.

        Args:
            objs: An object for each rank.
            timeout: Seconds to wait. None is the config's `timeout`, and `math.inf` is no limit.
            label: Text that must be the same on every rank. It tells similar calls apart, and shows in errors.

        Returns:
            A `Work`. Its result: a list with a copy of what each rank sent here.
        """
