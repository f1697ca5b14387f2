"""The asyncio face of a communicator."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from types import TracebackType
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from hcomm import _communicator
from hcomm._one_sided.service import OneSided
from hcomm._plans.plan import Plan
from hcomm._state import process, sub_communicators
from hcomm._state.state import DEFAULT_STREAM
from hcomm._streams.queued_operations import QueuedOperations
from hcomm._streams.stream import Stream
from hcomm._streams.work import Work, in_thread
from hcomm.aio._joining import Joining
from hcomm.aio._patience import Patience
from hcomm_proto.config.settings import Config
from hcomm_proto.dtypes import Array
from hcomm_proto.errors import HcommError
from hcomm_proto.root_info import RootInfo
from hcomm_proto.session import Explanation, Reach
from hcomm_proto.topology.graph import Topology
from hcomm_proto.topology.table import RankTable


class Communicator(QueuedOperations):
    """`hcomm.Communicator` for asyncio: whatever waits for other ranks is awaited. Get one from `hcomm.aio.init`.

    An operation is queued on the default stream when it is called, not when it is awaited. The end of an `async with`
    block destroys the communicator, or aborts it if an exception leaves the block.
    """

    def __init__(self, blocking: _communicator.Communicator) -> None:
        self._state = _communicator.state_of(blocking)
        super().__init__(self._state.place, self._state.queue)
        self._blocking = blocking
        self._latest_joins: dict[str, Work[Any]] = {}
        self._patience = Patience(is_embedded=self._state.session.reach is Reach.EVERYTHING)
        self._read_status = lambda: blocking.status
        self._read_root_info = lambda: blocking.root_info
        self._ask_ahead()

    @property
    def rank(self) -> int:
        """This rank's number, from 0 to `size - 1`."""
        return self._blocking.rank

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self._blocking.size

    @property
    def name(self) -> str:
        """The communicator's name, which is the same on every rank."""
        return self._blocking.name

    @property
    def is_world(self) -> bool:
        """True, unless this is a sub-communicator from `create_sub_comm` or `split`."""
        return self._blocking.is_world

    @property
    def rank_in_parent(self) -> int | None:
        """This rank's number in the communicator that this one was made from. None for a world."""
        return self._blocking.rank_in_parent

    @property
    def rank_table(self) -> RankTable:
        """Where each rank runs: the table that it was joined from, or else one of what the ranks reported."""
        return self._blocking.rank_table

    @property
    def topology(self) -> Topology:
        """How the ranks are connected, as seen from this rank."""
        return self._blocking.topology

    @property
    def local_rank(self) -> int:
        """This rank's index among the ranks on its server."""
        return self._blocking.local_rank

    @property
    def local_size(self) -> int:
        """The number of ranks on this rank's server."""
        return self._blocking.local_size

    def stream(self, name: str = DEFAULT_STREAM) -> Stream:
        """Gives a stream, whose operations can be awaited too.

        See `hcomm.Communicator.stream`.

        Args:
            name: The stream's name.

        Returns:
            The stream.
        """
        return self._blocking.stream(name)

    def empty(self, shape: int | Sequence[int], dtype: DTypeLike = np.float64) -> Array:
        """Allocates an array in shared memory.

        See `hcomm.Communicator.empty`.

        Args:
            shape: The array's shape.
            dtype: The type of its elements.

        Returns:
            A NumPy array.
        """
        return self._blocking.empty(shape, dtype)

    @property
    def one_sided(self) -> OneSided:
        """Access to other ranks' arrays. Its calls block, so make them in a thread."""
        return self._blocking.one_sided

    def plan(self, tag: str, *, scratch: Any = None, streams: Iterable[Stream] = ()) -> Plan:
        """Starts a plan. Run it with `await plan.run(comm.stream())`.

        See `hcomm.Communicator.plan`.

        Args:
            tag: The plan's name.
            scratch: An array in which to stage small calls.
            streams: Helper streams for large all-reduces.

        Returns:
            An empty plan.
        """
        return self._blocking.plan(tag, scratch=scratch, streams=streams)

    def workspace(self, tag: str, nbytes: int) -> tuple[Array, bool]:
        """Gives this rank's named block of shared memory.

        See `hcomm.Communicator.workspace`.

        Args:
            tag: The block's name.
            nbytes: Its size in bytes.

        Returns:
            The bytes as an array, and whether this call made them.
        """
        return self._blocking.workspace(tag, nbytes)

    def explain(self, op: str, nbytes: int, dtype: DTypeLike = np.float32) -> Explanation:
        """Says how a collective would run on this rank.

        See `hcomm.Communicator.explain`.

        Args:
            op: The collective's name.
            nbytes: The size of one rank's part, in bytes.
            dtype: The type of its elements.

        Returns:
            The algorithm and its cost.
        """
        return self._blocking.explain(op, nbytes, dtype)

    def describe(self) -> dict[str, Any]:
        """Reports the communicator's state, for people and logs.

        While a separate daemon is silent, this gives its last report. See `hcomm.Communicator.describe`.

        Returns:
            A dictionary.
        """
        self._queue.check_open()
        return self._patience.latest(self._blocking.describe)

    def fetch_description(self) -> Work[dict[str, Any]]:
        """Does what `describe` does, but waits for the daemon's answer however long it takes.

        Returns:
            A `Work` to await, which gives the dictionary.
        """
        return Work(self._patience.after_overdue(lambda: self._patience.ask(self._blocking.describe)))

    def create_sub_comm(
        self, ranks: Iterable[int], *, name: str | None = None, config: Config | None = None
    ) -> "Joining[Communicator]":
        """Makes a communicator of some of the ranks. Only those ranks call it.

        See `hcomm.Communicator.create_sub_comm`.

        Args:
            ranks: The members, in their new order.
            name: Its name.
            config: The settings in which it differs from this communicator.

        Returns:
            A join that has begun. Await it, or use it in `async with`, to get the sub-communicator.
        """
        members = list(ranks) if isinstance(ranks, Iterable) else ranks
        return self._in_order(
            repr((members, name)), lambda: self._blocking.create_sub_comm(members, name=name, config=config)
        )

    def split(
        self, color: int | None, *, key: int | None = None, config: Config | None = None
    ) -> "Joining[Communicator | None]":
        """Divides the ranks into sub-communicators. Every rank calls it.

        See `hcomm.Communicator.split`.

        Args:
            color: Ranks that give the same integer end up together. None joins none.
            key: Orders the new ranks.
            config: The settings in which it differs from this communicator.

        Returns:
            A join that has begun. Await it, or use it in `async with`, to get the sub-communicator, or None.
        """
        choices = self._queue.submit(sub_communicators.gather_split_choices(self._state, color, key, config))

        def join_own_color() -> _communicator.Communicator | None:
            members = sub_communicators.split_members(choices.result(), self.rank)
            return self._blocking.create_sub_comm(members, config=config) if members else None

        return self._in_order("split", join_own_color)

    @property
    def status(self) -> str:
        """One of "ready", "suspended", "cleaned", "broken" and "closed". A silent daemon's is the last one known."""
        if self._queue.closed:
            return "closed"
        status = self._patience.latest(self._read_status)
        is_suspending = status == "ready" and self._state.is_asked_to_suspend and self._patience.is_daemon_silent
        return "suspended" if is_suspending else status

    def fetch_status(self) -> Work[str]:
        """Reads `status`, but waits for the daemon's answer however long it takes.

        Returns:
            A `Work` to await, which gives the status.
        """
        return Work(self._patience.after_overdue(lambda: self._patience.ask(self._read_status)))

    @property
    def root_info(self) -> RootInfo:
        """What a new process passes to `hcomm.join`. It holds the job's secret."""
        self._queue.check_open()
        return self._patience.latest(self._read_root_info)

    @property
    def previous_ranks(self) -> list[int | None]:
        """Each rank's number before the last shrink, grow, resume or recover; None for one that is new."""
        return self._blocking.previous_ranks

    @property
    def previous_completed(self) -> list[dict[str, int] | None]:
        """How many collectives each rank had finished, by stream, before the last shrink, grow, resume or recover."""
        return self._blocking.previous_completed

    def snapshot(self, step: int) -> bytes:
        """Saves what `recover` needs to rebuild this rank.

        It holds the event loop until the daemon answers, so prefer `fetch_snapshot`. See `hcomm.Communicator.snapshot`.

        Args:
            step: A number that `recover` gives back.

        Returns:
            Bytes to store.
        """
        return self._blocking.snapshot(step)

    def fetch_snapshot(self, step: int) -> Work[bytes]:
        """Does what `snapshot` does, without holding the event loop. Await it before you queue more collectives.

        Args:
            step: A number that `recover` gives back.

        Returns:
            A `Work` to await, which gives the bytes to store.
        """
        return Work(in_thread(lambda: self._blocking.snapshot(step)))

    def suspend(self) -> None:
        """Ends calls in flight on every rank, and refuses new ones. It is not awaited.

        See `hcomm.Communicator.suspend`.
        """
        self._patience.start(self._blocking.suspend)

    def clean(self) -> Work[None]:
        """Frees the links of a suspended communicator.

        See `hcomm.Communicator.clean`.

        Returns:
            A `Work` to await.
        """
        return Work(self._patience.after_overdue(self._blocking.clean))

    def resume(self, *, timeout: float | None = None) -> Work[None]:
        """Makes this communicator work again. Every rank calls it.

        See `hcomm.Communicator.resume`.

        Args:
            timeout: Seconds to wait for the other ranks.

        Returns:
            A `Work` to await.
        """

        def resume() -> None:
            self._blocking.resume(timeout=timeout)
            self._ask_ahead()

        return Work(self._patience.after_overdue(resume))

    def shrink(self, *, exclude: Iterable[int] = (), timeout: float | None = None) -> "Work[Communicator]":
        """Goes on without the ranks that were lost. Every survivor calls it.

        See `hcomm.Communicator.shrink`.

        Args:
            exclude: Ranks to leave out.
            timeout: Seconds to wait for a live rank.

        Returns:
            A `Work` to await, which gives the survivors' communicator.
        """
        return Work(in_thread(lambda: Communicator(self._blocking.shrink(exclude=exclude, timeout=timeout))))

    def grow(self, count: int | None = None, *, timeout: float | None = None) -> "Work[Communicator]":
        """Admits processes that are waiting in `join`. Every rank calls it.

        Await it before you queue more on the default stream. See `hcomm.Communicator.grow`.

        Args:
            count: How many to wait for. None admits whoever is waiting.
            timeout: Seconds to wait for them.

        Returns:
            A `Work` to await, which gives the larger communicator, or this one if nobody was waiting.
        """

        def grow() -> Communicator:
            grown = self._blocking.grow(count, timeout=timeout)
            return self if grown is self._blocking else Communicator(grown)

        return Work(in_thread(grow))

    def destroy(self) -> Work[None]:
        """Finishes queued work, and leaves.

        See `hcomm.Communicator.destroy`.

        Returns:
            A `Work` to await.
        """
        return Work(self._patience.after_overdue(self._blocking.destroy))

    def abort(self, reason: str = "") -> None:
        """Leaves at once. It is not awaited.

        See `hcomm.Communicator.abort`.

        Args:
            reason: Text for the errors that calls in flight raise.
        """
        self._patience.start(lambda: self._blocking.abort(reason))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        await Work(self._patience.after_overdue(lambda: process.end(self._state, error)))

    def __repr__(self) -> str:
        return repr(self._blocking).replace("hcomm.", "hcomm.aio.", 1)

    def _ask_ahead(self) -> None:
        """Gets from a separate daemon what plain calls would otherwise wait for. It runs off the event loop."""
        if self._state.session.reach is not Reach.EVERYTHING:
            with suppress(HcommError):  # The call that needs the answer will meet the same error.
                for question in (self._read_status, self._read_root_info, self._blocking.describe):
                    self._patience.ask(question)
                self._state.session.mailbox()  # The first send or receive would open it.
                _ = self._state.rank_table

    def _in_order(self, kind: str, join: Callable[[], _communicator.Communicator | None]) -> "Joining[Any]":
        """Starts `join` after the last one of its `kind`: only their order tells groups of the same ranks apart."""
        self._latest_joins = {key: work for key, work in self._latest_joins.items() if not work.done()}
        earlier = self._latest_joins.get(kind)

        def join_after_earlier() -> _communicator.Communicator | None:
            if earlier:
                with suppress(Exception):
                    earlier.wait()
            return join()

        work = self._latest_joins[kind] = _start_join(join_after_earlier)
        return Joining(work)


def _start_join(join: Callable[[], _communicator.Communicator | None]) -> Work[Any]:
    """Runs a blocking join in a thread. The result is its communicator, wrapped for asyncio."""

    def join_and_wrap() -> Communicator | None:
        blocking = join()
        return Communicator(blocking) if blocking else None

    return Work(in_thread(join_and_wrap))


def joining(join: Callable[[], _communicator.Communicator]) -> Joining[Communicator]:
    return Joining(_start_join(join))
