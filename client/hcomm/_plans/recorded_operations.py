"""The operations of `hcomm.Plan`, which are recorded and not run.

The methods are only declared here. Their checks and logic are in `hcomm._ops`, and `recorded` joins the two.
"""

# mypy: disable-error-code="empty-body"

from collections.abc import Callable, Sequence
from typing import Any

from hcomm._ops import collectives, scans, uneven
from hcomm._ops.arrays import SCALAR_TYPES
from hcomm._ops.jobs import Job, Place
from hcomm._streams.forms import F, implemented_by
from hcomm_proto.errors import InvalidArgumentError


def recorded(prepare: Callable[..., Job[Any]]) -> Callable[[F], F]:
    """Supplies the body of a method that records its collective. `hcomm._streams.forms` has the other forms."""

    def method(self: "RecordedOperations", /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(kwargs.get("x", args[0] if args else None), SCALAR_TYPES) or kwargs.get("timeout") is not None:
            raise InvalidArgumentError("a plan records arrays, not scalars, and takes its timeout in `run`")
        return self._record(prepare(self._place, *args, **kwargs))

    return implemented_by(method)


class RecordedOperations:
    """The base of `Plan`. Each method checks its arguments, and passes the job to `_record`."""

    _place: Place

    def _record(self, job: Job[Any]) -> Any:
        raise NotImplementedError

    @recorded(collectives.all_reduce)
    def all_reduce(
        self, /, x: Any, *, op: str = "sum", out: Any = None, timeout: float | None = None, label: str | None = None
    ) -> Any:
        """Records a `Communicator.all_reduce`, for `run` to replay.

        Args:
            x: This rank's array, which is overwritten unless `out` is given.
            op: The reduction, such as "sum" or "max".
            out: Where to put the result, leaving `x` as it is.
            timeout: Must be None: give the timeout to `run`.
            label: Text that must be the same on every rank.

        Returns:
            `out` if it was given, and otherwise `x`. The data is there after `run`.
        """

    @recorded(collectives.reduce)
    def reduce(
        self,
        /,
        x: Any,
        *,
        root: int = 0,
        op: str = "sum",
        out: Any = None,
        timeout: float | None = None,
        label: str | None = None,
    ) -> Any:
        """Records a `Communicator.reduce`, for `run` to replay.

        Args:
            x: This rank's array. The root's is overwritten unless `out` is given.
            root: The rank that gets the result.
            op: The reduction, such as "sum" or "max".
            out: Where the root puts the result, leaving `x` as it is.
            timeout: Must be None: give the timeout to `run`.
            label: Text that must be the same on every rank.

        Returns:
            On the root, `out` or `x`. On other ranks, None. The data is there after `run`.
        """

    @recorded(scans.scan)
    def scan(
        self,
        /,
        x: Any,
        *,
        op: str = "sum",
        exclusive: bool = False,
        out: Any = None,
        timeout: float | None = None,
        label: str | None = None,
    ) -> Any:
        """Records a `Communicator.scan`, for `run` to replay.

        Args:
            x: This rank's array, which is overwritten unless `out` is given.
            op: The reduction, such as "sum" or "max", but not "avg".
            exclusive: Whether to leave out this rank's own `x`. Rank 0 then gets the identity of `op`, such as 0 for
                "sum", and the largest value of the dtype for "min".
            out: Where to put the result, leaving `x` as it is.
            timeout: Must be None: give the timeout to `run`.
            label: Text that must be the same on every rank.

        Returns:
            `out` if it was given, and otherwise `x`. The data is there after `run`.
        """

    @recorded(collectives.broadcast)
    def broadcast(self, /, x: Any, *, root: int = 0, timeout: float | None = None, label: str | None = None) -> Any:
        """Records a `Communicator.broadcast`, for `run` to replay.

        Args:
            x: The array to send on the root, and to overwrite on other ranks.
            root: The rank that sends.
            timeout: Must be None: give the timeout to `run`.
            label: Text that must be the same on every rank.

        Returns:
            `x`. The data is there after `run`.
        """

    @recorded(collectives.all_gather)
    def all_gather(self, /, x: Any, *, out: Any = None, timeout: float | None = None, label: str | None = None) -> Any:
        """Records a `Communicator.all_gather`, for `run` to replay.

        Args:
            x: This rank's array, of the same size on every rank.
            out: Where to put the result. By default, a new array.
            timeout: Must be None: give the timeout to `run`.
            label: Text that must be the same on every rank.

        Returns:
            `out`, or a new array of shape `(size, *x.shape)`, with the ranks' arrays in order. The data is there after
            `run`.
        """

    @recorded(collectives.gather)
    def gather(
        self, /, x: Any, *, root: int = 0, out: Any = None, timeout: float | None = None, label: str | None = None
    ) -> Any:
        """Records a `Communicator.gather`, for `run` to replay.

        Args:
            x: This rank's array, of the same size on every rank.
            root: The rank that gets the result.
            out: Where to put the result. By default, a new array.
            timeout: Must be None: give the timeout to `run`.
            label: Text that must be the same on every rank.

        Returns:
            On the root, `out` or a new array of shape `(size, *x.shape)`. On other ranks, None. The data is there after
            `run`.
        """

    @recorded(collectives.scatter)
    def scatter(
        self, /, x: Any, *, root: int = 0, out: Any, timeout: float | None = None, label: str | None = None
    ) -> Any:
        """Records a `Communicator.scatter`, for `run` to replay.

        Args:
            x: On the root, an array whose first axis divides into `size` equal blocks. Other ranks pass None.
            root: The rank that sends.
            out: Where to put this rank's block.
            timeout: Must be None: give the timeout to `run`.
            label: Text that must be the same on every rank.

        Returns:
            `out`. The data is there after `run`.
        """

    @recorded(collectives.reduce_scatter)
    def reduce_scatter(
        self, /, x: Any, *, op: str = "sum", out: Any = None, timeout: float | None = None, label: str | None = None
    ) -> Any:
        """Records a `Communicator.reduce_scatter`, for `run` to replay.

        Args:
            x: This rank's array. Its first axis must divide into `size` equal blocks.
            op: The reduction, such as "sum" or "max".
            out: Where to put the result. By default, a new array.
            timeout: Must be None: give the timeout to `run`.
            label: Text that must be the same on every rank.

        Returns:
            `out`, or a new array of shape `(len(x) // size, *x.shape[1:])`. The data is there after `run`.
        """

    @recorded(collectives.all_to_all)
    def all_to_all(self, /, x: Any, *, out: Any = None, timeout: float | None = None, label: str | None = None) -> Any:
        """Records a `Communicator.all_to_all`, for `run` to replay.

        Args:
            x: This rank's array. Its first axis must divide into `size` equal blocks.
            out: Where to put the result. By default, a new array.
            timeout: Must be None: give the timeout to `run`.
            label: Text that must be the same on every rank.

        Returns:
            `out`, or a new array like `x`, whose block `r` came from rank `r`. The data is there after `run`.
        """

    @recorded(collectives.barrier)
    def barrier(self, /, *, timeout: float | None = None, label: str | None = None) -> None:
        """Records a `Communicator.barrier`, for `run` to replay.

        Args:
            timeout: Must be None: give the timeout to `run`.
            label: Text that must be the same on every rank.
        """

    @recorded(uneven.all_gather_v)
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
        """Records a `Communicator.all_gather_v`, for `run` to replay.

        Args:
            x: This rank's array. It may have no rows.
            counts: How many rows each rank has. A plan needs them.
            out: A list with an array for each rank, or one packed array, of which the result then holds views. By
                default, new arrays.
            timeout: Must be None: give the timeout to `run`.
            label: Text that must be the same on every rank.

        Returns:
            A list with each rank's `x`. The data is there after `run`.
        """

    @recorded(uneven.all_to_all_v)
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
        """Records a `Communicator.all_to_all_v`, for `run` to replay.

        Args:
            parts: An array for each rank. They may differ only in the length of their first axis.
            recv_counts: How many rows each rank sends here. A plan needs them.
            out: A list with an array for each rank, or one packed array, of which the result then holds views. By
                default, new arrays.
            timeout: Must be None: give the timeout to `run`.
            label: Text that must be the same on every rank.

        Returns:
            A list with what each rank sent here. The data is there after `run`.
        """

    @recorded(uneven.reduce_scatter_v)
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
        """Records a `Communicator.reduce_scatter_v`, for `run` to replay.

        Args:
            x: This rank's array.
            counts: How many rows each rank gets. They must add up to `len(x)`.
            op: The reduction, such as "sum" or "max".
            out: Where to put the result. By default, a new array.
            timeout: Must be None: give the timeout to `run`.
            label: Text that must be the same on every rank.

        Returns:
            `out`, or a new array of `counts[rank]` rows. The data is there after `run`.
        """

    @recorded(uneven.gather_v)
    def gather_v(
        self, /, x: Any, *, root: int = 0, out: Any = None, timeout: float | None = None, label: str | None = None
    ) -> Any:
        """Records a `Communicator.gather_v`, for `run` to replay.

        Args:
            x: This rank's array. It may have no rows.
            root: The rank that gets the result.
            out: On the root, a list with an array for each rank. A plan needs it, and takes the counts from it.
            timeout: Must be None: give the timeout to `run`.
            label: Text that must be the same on every rank.

        Returns:
            On the root, a list with each rank's `x`. On other ranks, None. The data is there after `run`.
        """

    @recorded(uneven.scatter_v)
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
        """Records a `Communicator.scatter_v`, for `run` to replay.

        Args:
            parts: On the root, an array for each rank. They may differ only in the length of their first axis. Other
                ranks pass None.
            root: The rank that sends.
            out: Where to put this rank's part. Off the root a plan needs it, with the part's shape and dtype.
            timeout: Must be None: give the timeout to `run`.
            label: Text that must be the same on every rank.

        Returns:
            `out`, or a new array with this rank's part. The data is there after `run`.
        """
