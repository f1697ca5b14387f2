"""The `_v` collectives that return when they are done. `blocking_operations` says how they are declared."""

# mypy: disable-error-code="empty-body"

from collections.abc import Sequence
from typing import Any

from hcomm._ops import uneven
from hcomm._streams import uneven_shortcuts
from hcomm._streams.forms import blocking, implemented_by


class BlockingUneven:
    """A base of `BlockingOperations`."""

    @blocking(uneven.all_gather_v)
    def all_gather_v(
        self,
        /,
        x: Any,
        *,
        counts: Sequence[int] | None = None,
        out: Any = None,
        timeout: float | None = None,
        label: str | None = None,
    ) -> list[Any]:
        """Gives every rank the `x` of all ranks, which may differ in the length of their first axis.

        Args:
            x: This rank's array. It may have no rows.
            counts: How many rows each rank has. They are checked if given, and found out if not.
            out: A list with an array for each rank, or one packed array, of which the result then holds views. By
                default, new arrays.
            timeout: Seconds to wait. None is the config's `timeout`, and `math.inf` is no limit.
            label: Text that must be the same on every rank. It tells similar calls apart, and shows in errors.

        Returns:
            A list with each rank's `x`.

        Raises:
            InvalidArgumentError: An argument is wrong, such as an `out` of another dtype or size.
            HcommError: The collective failed; `Communicator` lists the causes.
        """

    @blocking(uneven.all_to_all_v)
    def all_to_all_v(
        self,
        /,
        parts: Sequence[Any],
        *,
        recv_counts: Sequence[int] | None = None,
        out: Any = None,
        timeout: float | None = None,
        label: str | None = None,
    ) -> list[Any]:
        """Sends `parts[r]` to rank `r`, and receives an array from every rank.

        Args:
            parts: An array for each rank. They may differ only in the length of their first axis.
            recv_counts: How many rows each rank sends here. They are checked if given, and found out if not.
            out: A list with an array for each rank, or one packed array, of which the result then holds views. By
                default, new arrays.
            timeout: Seconds to wait. None is the config's `timeout`, and `math.inf` is no limit.
            label: Text that must be the same on every rank. It tells similar calls apart, and shows in errors.

        Returns:
            A list with what each rank sent here.

        Raises:
            InvalidArgumentError: An argument is wrong, such as an `out` of another dtype or size.
            HcommError: The collective failed; `Communicator` lists the causes.
        """

    @blocking(uneven.reduce_scatter_v)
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
    ) -> Any:
        """Reduces `x` over all ranks, and gives rank `r` the next `counts[r]` rows of the result.

        Args:
            x: This rank's array.
            counts: How many rows each rank gets. They must add up to `len(x)`.
            op: The reduction, such as "sum" or "max".
            out: Where to put the result. By default, a new array.
            timeout: Seconds to wait. None is the config's `timeout`, and `math.inf` is no limit.
            label: Text that must be the same on every rank. It tells similar calls apart, and shows in errors.

        Returns:
            `out`, or a new array of `counts[rank]` rows.

        Raises:
            InvalidArgumentError: An argument is wrong, such as an `out` of another dtype or size.
            NotSupportedError: The dtype does not have this reduction.
            HcommError: The collective failed; `Communicator` lists the causes.
        """

    @implemented_by(uneven_shortcuts.blocking(uneven.gather_v))
    def gather_v(
        self, /, x: Any, *, root: int = 0, out: Any = None, timeout: float | None = None, label: str | None = None
    ) -> Any:
        """Gives the root the `x` of all ranks, which may differ in the length of their first axis.

        Args:
            x: This rank's array. It may have no rows.
            root: The rank that gets the result.
            out: On the root, a list with an array for each rank, or one packed array, of which the result then holds
                views. By default, new arrays.
            timeout: Seconds to wait. None is the config's `timeout`, and `math.inf` is no limit.
            label: Text that must be the same on every rank. It tells similar calls apart, and shows in errors.

        Returns:
            On the root, a list with each rank's `x`. On other ranks, None.

        Raises:
            InvalidArgumentError: An argument is wrong, such as an `out` of another dtype or size.
            HcommError: The collective failed; `Communicator` lists the causes.
        """

    @implemented_by(uneven_shortcuts.blocking(uneven.scatter_v))
    def scatter_v(
        self,
        /,
        parts: Sequence[Any] | None,
        *,
        root: int = 0,
        out: Any = None,
        timeout: float | None = None,
        label: str | None = None,
    ) -> Any:
        """Gives rank `r` the root's `parts[r]`. The other ranks need not know its shape or dtype.

        Args:
            parts: On the root, an array for each rank. They may differ only in the length of their first axis. Other
                ranks pass None.
            root: The rank that sends.
            out: Where to put this rank's part. By default, a new array.
            timeout: Seconds to wait. None is the config's `timeout`, and `math.inf` is no limit.
            label: Text that must be the same on every rank. It tells similar calls apart, and shows in errors.

        Returns:
            `out`, or a new array with this rank's part.

        Raises:
            InvalidArgumentError: An argument is wrong, such as an `out` of another dtype or size.
            HcommError: The collective failed; `Communicator` lists the causes.
        """
