"""The operations of `hcomm.Communicator`, which return when they are done.

The methods are only declared here. Their checks and logic are in `hcomm._ops`, and `forms` joins the two.
"""

# mypy: disable-error-code="empty-body"

from typing import Any

from hcomm._ops import collectives, scans
from hcomm._ops.jobs import Place
from hcomm._streams.blocking_objects import BlockingObjects
from hcomm._streams.blocking_transfers import BlockingTransfers
from hcomm._streams.blocking_uneven import BlockingUneven
from hcomm._streams.forms import blocking
from hcomm._streams.queue import CallQueue


class BlockingOperations(BlockingUneven, BlockingObjects, BlockingTransfers):
    """The base of `Communicator`. Each method runs on the default stream."""

    def __init__(self, place: Place, queue: CallQueue) -> None:
        self._place = place
        self._queue = queue

    @blocking(collectives.all_reduce)
    def all_reduce(
        self, /, x: Any, *, op: str = "sum", out: Any = None, timeout: float | None = None, label: str | None = None
    ) -> Any:
        """Reduces `x` over all ranks, element by element, and gives every rank the result.

        The result keeps the dtype, so NumPy's integers wrap round. Python's do not. Every rank gets the same bits.

        Args:
            x: This rank's array, which is overwritten unless `out` is given. It may also be a scalar.
            op: The reduction. Integers have "sum", "prod", "min", "max", "band", "bor" and "bxor"; floats have "sum",
                "prod", "min", "max" and "avg"; complex numbers have "sum" and "avg"; booleans have "min", "max",
                "band", "bor" and "bxor".
            out: Where to put the result, leaving `x` as it is.
            timeout: Seconds to wait. None is the config's `timeout`, and `math.inf` is no limit.
            label: Text that must be the same on every rank. It tells similar calls apart, and shows in errors.

        Returns:
            `out` if it was given, and otherwise `x`. For a scalar, a new scalar.

        Raises:
            InvalidArgumentError: An argument is wrong, such as an `out` of another dtype or size.
            NotSupportedError: The dtype does not have this reduction.
            HcommError: The collective failed; `Communicator` lists the causes.
        """

    @blocking(collectives.reduce)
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
        """Reduces `x` over all ranks, element by element, and gives only the root the result.

        Args:
            x: This rank's array, or a scalar. The root's is overwritten unless `out` is given.
            root: The rank that gets the result.
            op: The reduction, such as "sum" or "max".
            out: Where the root puts the result, leaving `x` as it is.
            timeout: Seconds to wait. None is the config's `timeout`, and `math.inf` is no limit.
            label: Text that must be the same on every rank. It tells similar calls apart, and shows in errors.

        Returns:
            On the root, `out` or `x`, or a new scalar for a scalar. On other ranks, None.

        Raises:
            InvalidArgumentError: An argument is wrong, such as an `out` of another dtype or size.
            NotSupportedError: The dtype does not have this reduction.
            HcommError: The collective failed; `Communicator` lists the causes.
        """

    @blocking(scans.scan)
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
        """Reduces `x` over ranks 0 to this one, element by element.

        The values are taken from left to right, as in `np.cumsum`, so every run gives the same bits.

        Args:
            x: This rank's array, which is overwritten unless `out` is given. It may also be a scalar.
            op: The reduction, such as "sum" or "max", but not "avg".
            exclusive: Whether to leave out this rank's own `x`. Rank 0 then gets the identity of `op`, such as 0 for
                "sum", and the largest value of the dtype for "min".
            out: Where to put the result, leaving `x` as it is.
            timeout: Seconds to wait. None is the config's `timeout`, and `math.inf` is no limit.
            label: Text that must be the same on every rank. It tells similar calls apart, and shows in errors.

        Returns:
            `out` if it was given, and otherwise `x`. For a scalar, a new scalar.

        Raises:
            InvalidArgumentError: An argument is wrong, such as an `out` of another dtype or size.
            NotSupportedError: The dtype does not have this reduction, or it is "avg".
            HcommError: The collective failed; `Communicator` lists the causes.
        """

    @blocking(collectives.broadcast)
    def broadcast(self, /, x: Any, *, root: int = 0, timeout: float | None = None, label: str | None = None) -> Any:
        """Copies the root's `x` to every rank.

        Args:
            x: The array to send on the root, and to overwrite on other ranks. It may also be a scalar.
            root: The rank that sends.
            timeout: Seconds to wait. None is the config's `timeout`, and `math.inf` is no limit.
            label: Text that must be the same on every rank. It tells similar calls apart, and shows in errors.

        Returns:
            `x`. For a scalar, a new scalar.

        Raises:
            InvalidArgumentError: An argument is wrong, such as an `out` of another dtype or size.
            HcommError: The collective failed; `Communicator` lists the causes.
        """

    @blocking(collectives.all_gather)
    def all_gather(self, /, x: Any, *, out: Any = None, timeout: float | None = None, label: str | None = None) -> Any:
        """Gives every rank the `x` of all ranks.

        Args:
            x: This rank's array, of the same size on every rank.
            out: Where to put the result. By default, a new array.
            timeout: Seconds to wait. None is the config's `timeout`, and `math.inf` is no limit.
            label: Text that must be the same on every rank. It tells similar calls apart, and shows in errors.

        Returns:
            `out`, or a new array of shape `(size, *x.shape)`, with the ranks' arrays in order.

        Raises:
            InvalidArgumentError: An argument is wrong, such as an `out` of another dtype or size.
            HcommError: The collective failed; `Communicator` lists the causes.
        """

    @blocking(collectives.gather)
    def gather(
        self, /, x: Any, *, root: int = 0, out: Any = None, timeout: float | None = None, label: str | None = None
    ) -> Any:
        """Gives the root the `x` of all ranks.

        Args:
            x: This rank's array, of the same size on every rank.
            root: The rank that gets the result.
            out: Where to put the result. By default, a new array.
            timeout: Seconds to wait. None is the config's `timeout`, and `math.inf` is no limit.
            label: Text that must be the same on every rank. It tells similar calls apart, and shows in errors.

        Returns:
            On the root, `out` or a new array of shape `(size, *x.shape)`. On other ranks, None.

        Raises:
            InvalidArgumentError: An argument is wrong, such as an `out` of another dtype or size.
            HcommError: The collective failed; `Communicator` lists the causes.
        """

    @blocking(collectives.scatter)
    def scatter(
        self, /, x: Any, *, root: int = 0, out: Any, timeout: float | None = None, label: str | None = None
    ) -> Any:
        """Cuts the root's `x` into equal blocks, and gives block `r` to rank `r`.

        Args:
            x: On the root, an array whose first axis divides into `size` equal blocks. Other ranks pass None.
            root: The rank that sends.
            out: Where to put this rank's block.
            timeout: Seconds to wait. None is the config's `timeout`, and `math.inf` is no limit.
            label: Text that must be the same on every rank. It tells similar calls apart, and shows in errors.

        Returns:
            `out`.

        Raises:
            InvalidArgumentError: An argument is wrong, such as an `out` of another dtype or size.
            HcommError: The collective failed; `Communicator` lists the causes.
        """

    @blocking(collectives.reduce_scatter)
    def reduce_scatter(
        self, /, x: Any, *, op: str = "sum", out: Any = None, timeout: float | None = None, label: str | None = None
    ) -> Any:
        """Reduces `x` over all ranks, and gives block `r` of the result to rank `r`.

        Args:
            x: This rank's array. Its first axis must divide into `size` equal blocks.
            op: The reduction, such as "sum" or "max".
            out: Where to put the result. By default, a new array.
            timeout: Seconds to wait. None is the config's `timeout`, and `math.inf` is no limit.
            label: Text that must be the same on every rank. It tells similar calls apart, and shows in errors.

        Returns:
            `out`, or a new array of shape `(len(x) // size, *x.shape[1:])`.

        Raises:
            InvalidArgumentError: An argument is wrong, such as an `out` of another dtype or size.
            NotSupportedError: The dtype does not have this reduction.
            HcommError: The collective failed; `Communicator` lists the causes.
        """

    @blocking(collectives.all_to_all)
    def all_to_all(self, /, x: Any, *, out: Any = None, timeout: float | None = None, label: str | None = None) -> Any:
        """Sends block `r` of `x` to rank `r`, and receives a block from every rank.

        Args:
            x: This rank's array. Its first axis must divide into `size` equal blocks.
            out: Where to put the result. By default, a new array.
            timeout: Seconds to wait. None is the config's `timeout`, and `math.inf` is no limit.
            label: Text that must be the same on every rank. It tells similar calls apart, and shows in errors.

        Returns:
            `out`, or a new array like `x`, whose block `r` came from rank `r`.

        Raises:
            InvalidArgumentError: An argument is wrong, such as an `out` of another dtype or size.
            HcommError: The collective failed; `Communicator` lists the causes.
        """

    @blocking(collectives.barrier)
    def barrier(self, /, *, timeout: float | None = None, label: str | None = None) -> None:
        """Waits until every rank has called it.

        Args:
            timeout: Seconds to wait. None is the config's `timeout`, and `math.inf` is no limit.
            label: Text that must be the same on every rank. It tells similar calls apart, and shows in errors.

        Raises:
            HcommError: The collective failed; `Communicator` lists the causes.
        """
