"""`Communicator`, the class that users hold. It documents the API, and leaves the work to its `CommunicatorState`.

The collectives, sends and receives are inherited from `hcomm._streams.blocking_operations`.
"""

from collections.abc import Iterable, Sequence
from functools import cached_property
from types import TracebackType
from typing import Any, Self, cast

import numpy as np
from numpy.typing import DTypeLike

from hcomm._one_sided.service import OneSided
from hcomm._plans.plan import Plan
from hcomm._recovery import reconfiguration, snapshots, suspending
from hcomm._state import explanation, process, sub_communicators
from hcomm._state.origin import Origin
from hcomm._state.state import DEFAULT_STREAM, CommunicatorState
from hcomm._streams.blocking_operations import BlockingOperations
from hcomm._streams.stream import Stream
from hcomm_proto.config.settings import Config, Settings
from hcomm_proto.dtypes import Array
from hcomm_proto.errors import HcommError
from hcomm_proto.root_info import RootInfo, encode
from hcomm_proto.session import Explanation, Session
from hcomm_proto.topology.graph import Topology
from hcomm_proto.topology.table import RankTable


class Communicator(BlockingOperations):
    """One rank's handle on a group of ranks. Get one from `hcomm.init`, or another of the functions that join.

    Its operations block, and run on the stream "default". Every rank must make the same collectives in the same order.
    The end of a `with` block destroys the communicator, or aborts it if an exception leaves the block. Ctrl-C in a
    blocking call aborts it too.

    An array is a NumPy array, or anything with the buffer protocol or DLPack on the CPU, with any strides. An `out`
    needs the result's dtype and number of elements, in any shape, and may overlap the input.

    Any collective may raise:

    - `MismatchError`, if ranks differ in the operation, dtype, count, reduction, root or label.
    - `CommTimeoutError`, if ranks did not make the call in time.
    - `PeerLostError`, if ranks died, aborted, fell silent, or left while they were needed.
    - `ConnectError` or `DaemonLostError`, if a link cannot be built or this rank's separate daemon is gone.
    - `SuspendedError` or `ClosedError`, if the communicator is suspended or closed.

    A collective that fails leaves its output unspecified, and breaks the communicator on every rank: later calls raise
    the same error until `resume` or `shrink`. One that is refused for its arguments keeps its place in the order, so
    it breaks nothing if every rank's was refused.
    """

    def __init__(self, session: Session, settings: Settings, origin: Origin) -> None:
        self._state = state = CommunicatorState(self, session, settings, origin, on_end=process.unregister)
        super().__init__(state.place, state.queue)
        self._one_sided = OneSided(state.one_sided)
        process.register(state)
        state.store_origin_in_daemon()

    @property
    def rank(self) -> int:
        """This rank's number, from 0 to `size - 1`."""
        return self._place.rank

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self._place.size

    @property
    def name(self) -> str:
        """The communicator's name, which is the same on every rank."""
        return self._state.name

    @property
    def is_world(self) -> bool:
        """True, unless this is a sub-communicator from `create_sub_comm` or `split`."""
        return self._state.is_world

    @property
    def rank_in_parent(self) -> int | None:
        """This rank's number in the communicator that this one was made from. None for a world."""
        return self._state.origin.rank_in_parent

    @cached_property
    def rank_table(self) -> RankTable:
        """Where each rank runs: the table that it was joined from, or else one of what the ranks reported."""
        return self._state.rank_table

    @cached_property
    def topology(self) -> Topology:
        """How the ranks are connected, as seen from this rank."""
        return Topology(self.rank_table, self.rank)

    @property
    def local_rank(self) -> int:
        """This rank's index among the ranks on its server."""
        return self.topology.instance_ranks(0).index(self.rank)

    @property
    def local_size(self) -> int:
        """The number of ranks on this rank's server."""
        return self.topology.instance_size(0)

    def stream(self, name: str = DEFAULT_STREAM) -> Stream:
        """Gives a stream, on which operations run in the background.

        Args:
            name: The stream's name, by which it is matched across ranks.

        Returns:
            The stream. It is made on first use, and the same name gives the same object.

        Raises:
            InvalidArgumentError: The name is not valid, or there are too many streams.
        """
        return self._state.stream(name)

    def empty(self, shape: int | Sequence[int], dtype: DTypeLike = np.float64) -> Array:
        """Allocates an array in shared memory, which a separate daemon and ranks on this host read with no copy.

        Args:
            shape: The array's shape.
            dtype: The type of its elements.

        Returns:
            A NumPy array, which stays valid after the communicator ends.

        Raises:
            InvalidArgumentError: The shape or the dtype is not valid.
        """
        return self._state.empty(shape, dtype)

    @property
    def one_sided(self) -> OneSided:
        """Reads and writes other ranks' arrays while their own code takes no part."""
        return self._one_sided

    def plan(self, tag: str, *, scratch: Any = None, streams: Iterable[Stream] = ()) -> Plan:
        """Starts a plan: collectives on fixed arrays that are recorded once, and replayed many times.

        Args:
            tag: The plan's name, the same on every rank. It names one open plan at a time.
            scratch: A contiguous array in which to stage small calls, from `empty` if the daemon is on a Unix socket.
                `explain` says how much each call needs. By default the plan allocates its own.
            streams: Helper streams that each take a slice of a large all-reduce. They need the same names on every
                rank, and must be used for nothing else while the plan runs.

        Returns:
            An empty plan.

        Raises:
            InvalidArgumentError: The tag is in use, or the scratch or a stream is not suitable.
        """
        return self._state.plan(tag, scratch, streams)

    def workspace(self, tag: str, nbytes: int) -> tuple[Array, bool]:
        """Gives this rank's named block of shared memory, which successors from `shrink` and `grow` inherit.

        Args:
            tag: The block's name, which may be "".
            nbytes: Its size in bytes.

        Returns:
            The bytes as an array, and whether this call made them. New ones are zeroed.

        Raises:
            InvalidArgumentError: The tag already has another size.
        """
        return self._state.workspace(tag, nbytes)

    def create_sub_comm(
        self, ranks: Iterable[int], *, name: str | None = None, config: Config | None = None
    ) -> "Communicator":
        """Makes a communicator of some of the ranks. Only those ranks call it.

        A sub-communicator fails on its own, and may outlive its parent.

        Args:
            ranks: The members. Each one's new rank is its index here.
            name: Its name. By default one is generated.
            config: The settings in which it differs from this communicator.

        Returns:
            The sub-communicator, once all members have called.

        Raises:
            InvalidArgumentError: `ranks` is not valid, or this process already holds that rank of that name.
            CommTimeoutError: A member did not call in time.
        """
        return handle_of(sub_communicators.create(self._state, ranks, name, config, _new_state))

    def split(
        self, color: int | None, *, key: int | None = None, config: Config | None = None
    ) -> "Communicator | None":
        """Divides the ranks into sub-communicators. It is a collective: every rank calls it.

        Args:
            color: Ranks that give the same integer end up together. None joins no sub-communicator.
            key: Orders the new ranks. Ties, and the default, keep the present order.
            config: The settings in which the sub-communicator differs from this one.

        Returns:
            This rank's sub-communicator, or None if `color` is None.

        Raises:
            InvalidArgumentError: `color` or `key` is not an integer of 64 bits.
        """
        choices = self._queue.run(sub_communicators.gather_split_choices(self._state, color, key, config))
        members = sub_communicators.split_members(choices, self.rank)
        return self.create_sub_comm(members, config=config) if members else None

    def explain(self, op: str, nbytes: int, dtype: DTypeLike = np.float32) -> Explanation:
        """Says how a collective would run on this rank, without running it. The root is taken to be rank 0.

        Args:
            op: The collective's name, such as "all_reduce".
            nbytes: The size of one rank's part, in bytes.
            dtype: The type of its elements.

        Returns:
            The algorithm, its cost, and what the call would need in a plan.

        Raises:
            InvalidArgumentError: An argument is not valid.
        """
        return explanation.explain(self._state, op, nbytes, dtype)

    def describe(self) -> dict[str, Any]:
        """Reports the communicator's state, for people and logs.

        Returns:
            A dictionary. `name`, `rank`, `size` and `epoch` identify the communicator. `ranks` has each rank's
                `host_name`, `pid`, `address`, `port` and `server`, and `local_ranks` lists those on this server.
                `links` has the kind of each link built so far, by peer. `buffer_size` is a stream's staging memory,
                and `segment_bytes` the most of a part that is staged at once. `streams` counts the collectives that
                have `started` and `finished` on each. `error` says why it is broken, or is None.
                `round_trip` is the longest that a rank stated or measured, `has_long_links` says what follows from
                that, and `connections` is the most that one link has. `retries` counts the connections that were
                replaced, by kind.

        Raises:
            ClosedError: The communicator is closed.
        """
        return self._state.describe()

    @property
    def status(self) -> str:
        """One of "ready", "suspended", "cleaned", "broken" and "closed"."""
        try:
            return "closed" if self._queue.closed else self._state.session.standing().status
        except HcommError:
            return "closed" if self._queue.closed else "broken"

    @property
    def root_info(self) -> RootInfo:
        """What a new process passes to `hcomm.join`. It holds the job's secret.

        It works while any of the up to 16 members that it lists is still one, so read it again after a change.
        """
        self._queue.check_open()
        return RootInfo(encode(self._state.session.root()))

    @property
    def previous_ranks(self) -> list[int | None]:
        """Each rank's number before the last shrink, grow, resume or recover; None for one that is new."""
        return reconfiguration.previous_ranks(self._state.session)

    @property
    def previous_completed(self) -> list[dict[str, int] | None]:
        """How many collectives each rank had finished, by stream, before the last shrink, grow, resume or recover.

        A rank that is new has None. The counts show whether a step finished on some ranks only.
        """
        return reconfiguration.previous_completed(self._state.session)

    def suspend(self) -> None:
        """Ends calls in flight with `SuspendedError` on every rank, and refuses new ones until `resume`.

        One rank's call is enough. It is safe from any thread, and from a signal handler.

        Raises:
            ClosedError: The communicator is closed.
        """
        suspending.suspend(self._state)

    def clean(self) -> None:
        """Frees this rank's links. The communicator must be suspended. `resume` works with or without this step."""
        self._queue.check_open()
        self._state.session.clean()

    def resume(self, *, timeout: float | None = None) -> None:
        """Makes this communicator work again after a suspension, a mismatch, a timeout or a cut link.

        Every rank calls it. Streams, plans, windows and workspaces stay valid; messages that were not received are
        lost. If the ranks do not all come, try again, or `shrink`.

        Args:
            timeout: Seconds to wait for the other ranks. None is the config's `connect_timeout`.

        Raises:
            CommTimeoutError: A rank did not call in time.
            PeerLostError: A rank is gone.
            MismatchError: The other ranks have gone on with different members.
        """
        reconfiguration.resume(self._state, timeout)

    def shrink(self, *, exclude: Iterable[int] = (), timeout: float | None = None) -> "Communicator":
        """Goes on without the ranks that were lost. Every survivor calls it.

        It needs a majority of the members that are not excluded, so at most one side of a partition goes on. The
        successor inherits the name, the config and the workspaces. Streams, plans and windows must be made again.

        Args:
            exclude: Ranks to leave out. Half is no majority, so the survivor of two ranks must name the other. Do that
                only if it is known to be dead.
            timeout: Seconds to wait for a live rank before it is left out. None is the config's `timeout`.

        Returns:
            A communicator of the survivors, in their old order. This one is closed.

        Raises:
            PeerLostError: There is no majority, and the call may be repeated; or this rank was left out, which closes
                the communicator.
        """
        return handle_of(reconfiguration.shrink(self._state, exclude, timeout, _new_state))

    def grow(self, count: int | None = None, *, timeout: float | None = None) -> "Communicator":
        """Admits processes that are waiting in `hcomm.join`. It is a collective: every rank calls it.

        The successor inherits the name, the config and the workspaces. Streams, plans and windows must be made again.

        Args:
            count: How many to wait for and admit. None admits whoever is waiting now.
            timeout: Seconds to wait for `count` of them. None is the config's `connect_timeout`.

        Returns:
            A communicator with the new ranks last, which closes this one; or this one, if nobody was waiting.

        Raises:
            CommTimeoutError: Too few came in time. This communicator goes on as it was.
            InvalidArgumentError: `count` is out of range.
        """
        return handle_of(reconfiguration.grow(self._state, count, timeout, _new_state))

    def snapshot(self, step: int) -> bytes:
        """Saves what `hcomm.recover` needs to rebuild this rank and its sub-communicators. No other rank takes part.

        Args:
            step: A number of your own, such as the training step, which `recover` gives back.

        Returns:
            Bytes to store. They hold no array and no secret.

        Raises:
            NotSupportedError: This is a sub-communicator. Its world's snapshot includes it.
            InvalidArgumentError: `step` is not an integer of 64 bits.
        """
        return snapshots.take(self._state, step)

    def destroy(self) -> None:
        """Finishes queued work, delivers what was sent, and leaves. It is safe to repeat.

        It waits for an open send or receive until that is matched, times out, or its peer leaves too. Ranks may leave
        in any order: only calls that still need this rank are disturbed.
        """
        self._state.destroy()

    def abort(self, reason: str = "") -> None:
        """Leaves at once, from any thread. Calls end with `ClosedError` here, and `PeerLostError` on other ranks.

        Args:
            reason: Text for those errors.
        """
        self._state.abort(reason)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        process.end(self._state, error)

    def __reduce__(self) -> Any:
        raise TypeError("a communicator belongs to its process; pass root info to the other one, and join there")

    def __repr__(self) -> str:
        return (
            f"<hcomm.Communicator {self.name!r} rank {self.rank} of {self.size}{', closed' * bool(self._queue.closed)}>"
        )


def state_of(comm: Communicator) -> CommunicatorState:
    """The state behind a communicator. It is the only way in for the rest of hcomm, and for tests."""
    return comm._state  # noqa: SLF001


def handle_of(state: CommunicatorState) -> Communicator:
    """The communicator that a state belongs to."""
    return cast(Communicator, state.handle)


def _new_state(session: Session, settings: Settings, origin: Origin) -> CommunicatorState:
    return state_of(Communicator(session, settings, origin))
