"""The `_object` collectives that return when they are done. `blocking_operations` says how they are declared."""

# mypy: disable-error-code="empty-body"

from collections.abc import Sequence
from typing import Any

from hcomm._ops import objects
from hcomm._streams.forms import blocking


class BlockingObjects:
    """A base of `BlockingOperations`."""

    @blocking(objects.broadcast_object)
    def broadcast_object(
        self, /, obj: Any, *, root: int = 0, timeout: float | None = None, label: str | None = None
    ) -> Any:
        """Gives every rank the root's Python object.

        It uses pickle, so it trusts the other ranks to run code in this process.

        Args:
            obj: The object to send. It is ignored on ranks other than the root.
            root: The rank that sends.
            timeout: Seconds to wait. None is the config's `timeout`, and `math.inf` is no limit.
            label: Text that must be the same on every rank. It tells similar calls apart, and shows in errors.

        Returns:
            The root's `obj`, or a copy of it on other ranks.

        Raises:
            InvalidArgumentError: `obj` cannot be pickled, or `root` is out of range.
            HcommError: The collective failed; `Communicator` lists the causes.
        """

    @blocking(objects.all_gather_object)
    def all_gather_object(self, /, obj: Any, *, timeout: float | None = None, label: str | None = None) -> list[Any]:
        """Gives every rank the Python objects of all ranks.

        It uses pickle, so it trusts the other ranks to run code in this process.

        Args:
            obj: This rank's object.
            timeout: Seconds to wait. None is the config's `timeout`, and `math.inf` is no limit.
            label: Text that must be the same on every rank. It tells similar calls apart, and shows in errors.

        Returns:
            A list with a copy of each rank's `obj`.

        Raises:
            InvalidArgumentError: `obj` cannot be pickled.
            HcommError: The collective failed; `Communicator` lists the causes.
        """

    @blocking(objects.gather_object)
    def gather_object(
        self, /, obj: Any, *, root: int = 0, timeout: float | None = None, label: str | None = None
    ) -> Any:
        """Gives the root the Python objects of all ranks.

        It uses pickle, so it trusts the other ranks to run code in this process.

        Args:
            obj: This rank's object.
            root: The rank that gets the result.
            timeout: Seconds to wait. None is the config's `timeout`, and `math.inf` is no limit.
            label: Text that must be the same on every rank. It tells similar calls apart, and shows in errors.

        Returns:
            On the root, a list with a copy of each rank's `obj`. On other ranks, None.

        Raises:
            InvalidArgumentError: An object cannot be pickled or unpickled, or `root` is out of range.
            HcommError: The collective failed; `Communicator` lists the causes.
        """

    @blocking(objects.scatter_object)
    def scatter_object(
        self, /, objs: Sequence[Any] | None, *, root: int = 0, timeout: float | None = None, label: str | None = None
    ) -> Any:
        """Gives rank `r` the root's Python object `objs[r]`.

        It uses pickle, so it trusts the other ranks to run code in this process.

        Args:
            objs: On the root, an object for each rank. Other ranks pass None.
            root: The rank that sends.
            timeout: Seconds to wait. None is the config's `timeout`, and `math.inf` is no limit.
            label: Text that must be the same on every rank. It tells similar calls apart, and shows in errors.

        Returns:
            A copy of the root's `objs[rank]`.

        Raises:
            InvalidArgumentError: An object cannot be pickled or unpickled, or there is not one for each rank.
            HcommError: The collective failed; `Communicator` lists the causes.
        """

    @blocking(objects.all_to_all_object)
    def all_to_all_object(
        self, /, objs: Sequence[Any], *, timeout: float | None = None, label: str | None = None
    ) -> list[Any]:
        """Sends the Python object `objs[r]` to rank `r`, and receives one from every rank.

        It uses pickle, so it trusts the other ranks to run code in this process.

        Args:
            objs: An object for each rank.
            timeout: Seconds to wait. None is the config's `timeout`, and `math.inf` is no limit.
            label: Text that must be the same on every rank. It tells similar calls apart, and shows in errors.

        Returns:
            A list with a copy of what each rank sent here.

        Raises:
            InvalidArgumentError: An object cannot be pickled or unpickled, or there is not one for each rank.
            HcommError: The collective failed; `Communicator` lists the causes.
        """
