"""The `_v` collectives that return a `Work` at once. `queued_operations` says how they are declared."""

# mypy: disable-error-code="empty-body"

from collections.abc import Sequence
from typing import Any

from hcomm._ops import uneven
from hcomm._streams.forms import queued
from hcomm._streams.work import Work


class QueuedUneven:
    """A base of `QueuedOperations`."""

    @queued(uneven.all_gather_v)
    def all_gather_v(
        self,
        /,
        x: Any,
        *,
        counts: Sequence[int] | None = None,
        out: Any = None,
        timeout: float | None = None,
        label: str | None = None,
    ) -> Work[list[Any]]:
        """Queues `Communicator.all_gather_v`, and returns at once.

        Gives every rank the `x` of all ranks, which may differ in the length of their first axis.

        Args:
            x: This rank's array. It may have no rows.
            counts: How many rows each rank has. They are checked if given, and found out if not.
            out: A list with an array for each rank, or one packed array, of which the result then holds views. By
                default, new arrays.
            timeout: Seconds to wait. None is the config's `timeout`, and `math.inf` is no limit.
            label: Text that must be the same on every rank. It tells similar calls apart, and shows in errors.

        Returns:
            A `Work`. Its result: a list with each rank's `x`.
        """

    @queued(uneven.all_to_all_v)
    def all_to_all_v(
        self,
        /,
        parts: Sequence[Any],
        *,
        recv_counts: Sequence[int] | None = None,
        out: Any = None,
        timeout: float | None = None,
        label: str | None = None,
    ) -> Work[list[Any]]:
        """Queues `Communicator.all_to_all_v`, and returns at once.

        Sends `parts[r]` to rank `r`, and receives an array from every rank.

        Args:
            parts: An array for each rank. They may differ only in the length of their first axis.
            recv_counts: How many rows each rank sends here. They are checked if given, and found out if not.
            out: A list with an array for each rank, or one packed array, of which the result then holds views. By
                default, new arrays.
            timeout: Seconds to wait. None is the config's `timeout`, and `math.inf` is no limit.
            label: Text that must be the same on every rank. It tells similar calls apart, and shows in errors.

        Returns:
            A `Work`. Its result: a list with what each rank sent here.
        """

    @queued(uneven.reduce_scatter_v)
    def reduce_scatter_v(
        self,
        /,
        x: Any,
        counts: Sequence[int],
        *,
        op: str = "sum",
        out: Any = None,
        timeout: float | None = None,
        label: str | None = None,
    ) -> Work[Any]:
        """Queues `Communicator.reduce_scatter_v`, and returns at once.

        Reduces `x` over all ranks, and gives rank `r` the next `counts[r]` rows of the result.

        Args:
            x: This rank's array.
            counts: How many rows each rank gets. They must add up to `len(x)`.
            op: The reduction, such as "sum" or "max".
            out: Where to put the result. By default, a new array.
            timeout: Seconds to wait. None is the config's `timeout`, and `math.inf` is no limit.
            label: Text that must be the same on every rank. It tells similar calls apart, and shows in errors.

        Returns:
            A `Work`. Its result: `out`, or a new array of `counts[rank]` rows.
        """

    @queued(uneven.gather_v)
    def gather_v(
        self, /, x: Any, *, root: int = 0, out: Any = None, timeout: float | None = None, label: str | None = None
    ) -> Work[Any]:
        """Queues `Communicator.gather_v`, and returns at once.

        Gives the root the `x` of all ranks, which may differ in the length of their first axis.

        Args:
            x: This rank's array. It may have no rows.
            root: The rank that gets the result.
            out: On the root, a list with an array for each rank, or one packed array, of which the result then holds
                views. By default, new arrays.
            timeout: Seconds to wait. None is the config's `timeout`, and `math.inf` is no limit.
            label: Text that must be the same on every rank. It tells similar calls apart, and shows in errors.

        Returns:
            A `Work`. Its result: on the root, a list with each rank's `x`. On other ranks, None.
        """

    @queued(uneven.scatter_v)
    def scatter_v(
        self,
        /,
        parts: Sequence[Any] | None,
        *,
        root: int = 0,
        out: Any = None,
        timeout: float | None = None,
        label: str | None = None,
    ) -> Work[Any]:
        """Queues `Communicator.scatter_v`, and returns at once.

        Gives rank `r` the root's `parts[r]`. The other ranks need not know its shape or dtype.

        Args:
            parts: On the root, an array for each rank. They may differ only in the length of their first axis. Other
                ranks pass None.
            root: The rank that sends.
            out: Where to put this rank's part. By default, a new array.
            timeout: Seconds to wait. None is the config's `timeout`, and `math.inf` is no limit.
            label: Text that must be the same on every rank. It tells similar calls apart, and shows in errors.

        Returns:
            A `Work`. Its result: `out`, or a new array with this rank's part.
        """
