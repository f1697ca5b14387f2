"""The state of one rank in one communicator, and how it ends.

`hcomm.Communicator` is only the public face of a `CommunicatorState`. The rest of the client works on the state.
"""

import math
import threading
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from hcomm._one_sided.access import OneSidedState
from hcomm._one_sided.target import Target
from hcomm._one_sided.tiling import Tiling, TilingContext
from hcomm._ops.arrays import checked_dtype, checked_integer, checked_shape
from hcomm._ops.jobs import Place
from hcomm._plans.plan import Plan
from hcomm._state import tables
from hcomm._state.origin import Origin
from hcomm._streams.interrupts import abort_interrupted, hcomm_error_behind
from hcomm._streams.queue import CallQueue, is_on_stack
from hcomm._streams.stream import Stream, queue_of
from hcomm_proto.config.settings import Settings, checked_name
from hcomm_proto.dtypes import Array
from hcomm_proto.errors import InvalidArgumentError, ResourceError
from hcomm_proto.ipc.regions import Region
from hcomm_proto.limits import STREAMS_MAX
from hcomm_proto.resources import reporting_shortage
from hcomm_proto.session import Session
from hcomm_proto.topology.table import RankTable

DEFAULT_STREAM = "default"

# Makes a new `hcomm.Communicator`, and gives its state. It is passed to code that lies below that class.
StateFactory: TypeAlias = Callable[[Session, Settings, Origin], "CommunicatorState"]


class CommunicatorState:
    """What the parts of a communicator share.

    Attributes:
        handle: The `hcomm.Communicator` that users hold. Code below that class only hands it back.
        session: This rank's connection to its daemon. `resume` replaces it.
        place: This rank, and the number of ranks.
        queue: The default stream's calls.
        lock: Guards the streams, plans and workspaces, and the closing of the queues.
        latest: A list of one state: the newest successor from `shrink` or `grow`. All predecessors share the list.
        recovered_as: The names under which `create_sub_comm` gives this communicator, and makes no new one. They are
            set when `recover` restores a sub-communicator, and cleared once it has been asked for.
        is_asked_to_suspend: Whether a suspension was requested, which a reconfiguration under way must then honour.
    """

    def __init__(
        self,
        handle: Any,
        session: Session,
        settings: Settings,
        origin: Origin,
        on_end: Callable[["CommunicatorState"], None],
    ) -> None:
        self.handle = handle
        self.session = session
        self.settings = settings
        self.origin = origin
        self.place = Place(session.rank, session.size)
        try:
            self.queue = CallQueue(session, DEFAULT_STREAM, self.abort, settings.timeout)
        except ResourceError as error:  # The rank has joined, and its caller gets nothing to leave with.
            session.abort(f"it aborted: {error}", error=error)
            raise
        self.one_sided = OneSidedState(self.queue, settings)
        self.workspaces: dict[str, Array] = {}
        self.lock = threading.RLock()
        self.latest = [self]
        self.recovered_as: tuple[str, ...] = ()
        self.is_asked_to_suspend = False
        self._streams = {DEFAULT_STREAM: Stream(DEFAULT_STREAM, self.place, self.queue)}
        self._plans: dict[str, Plan] = {}
        self._tilings: dict[tuple[Tiling, str], TilingContext] = {}
        self._tiling_locks: dict[tuple[Tiling, str], threading.Lock] = {}
        self._on_end = on_end
        self._has_ended = False

    @property
    def name(self) -> str:
        return self.session.name

    @property
    def is_world(self) -> bool:
        return self.origin.rank_in_parent is None

    @cached_property
    def rank_table(self) -> RankTable:
        return self.origin.table or tables.discovered(self.describe()["ranks"])

    def describe(self) -> dict[str, Any]:
        self.queue.check_open()
        return self.session.describe()

    def store_origin_in_daemon(self) -> None:
        """Lets a later client that calls `hcomm.attach` rebuild this state."""
        if self.settings.reattach_timeout:
            self.session.remember(self.origin.to_proto())

    # What a communicator owns. `Communicator` documents the methods that have the same names.

    def stream(self, name: str) -> Stream:
        self.queue.check_open()
        with self.lock:
            if checked_name(name, "stream name") not in self._streams:
                self.queue.check_open()
                if len(self._streams) == STREAMS_MAX:
                    raise InvalidArgumentError(f"a communicator has at most {STREAMS_MAX} streams; reuse their names")
                queue = CallQueue(self.session, name, self.abort, self.settings.timeout)
                self._streams[name] = Stream(name, self.place, queue)
            return self._streams[name]

    def queues(self) -> list[CallQueue]:
        """The queue of every stream."""
        return [queue_of(stream) for stream in list(self._streams.values())]

    def empty(self, shape: int | Sequence[int], dtype: DTypeLike) -> Array:
        self.queue.check_open()
        element, lengths = checked_dtype(dtype), checked_shape(shape)
        size_bytes = math.prod(lengths) * element.itemsize
        with reporting_shortage(self.place.rank):
            return np.ndarray(lengths, element, Region.create(size_bytes, discard=True).as_array())

    def plan(self, tag: str, scratch: Any, streams: Iterable[Stream]) -> Plan:
        self.queue.check_open()
        helpers = [self._checked_stream(each) for each in (streams if isinstance(streams, Iterable) else [streams])]
        if len(set(helpers)) < len(helpers):
            raise InvalidArgumentError(f"streams={helpers} has one of them twice")
        with self.lock:
            if checked_name(tag, "tag") in self._plans:
                raise InvalidArgumentError(f"there is a plan with tag {tag!r} already; close it, or use another tag")
            self._plans[tag] = Plan(tag, self.queue, scratch, helpers, lambda: self._plans.pop(tag, None))
            return self._plans[tag]

    def workspace(self, tag: str, nbytes: int) -> tuple[Array, bool]:
        self.queue.check_open()
        with self.lock:
            is_new = False
            if (tag if tag == "" else checked_name(tag, "tag")) not in self.workspaces:
                (size_bytes,) = checked_shape(checked_integer(nbytes, "nbytes"))
                lasting = self.session.lasting_workspace(tag, size_bytes)
                self.workspaces[tag], is_new = lasting or (self.empty(size_bytes, np.uint8), True)
            if (known := len(self.workspaces[tag])) != nbytes:
                raise InvalidArgumentError(f"workspace {tag!r} has {known} bytes, not {nbytes}; use another tag")
            return self.workspaces[tag], is_new

    def tiling_context(self, tiling: Tiling, stream: Stream | None) -> TilingContext:
        """The context of a tiling on a stream. Making it, on first use, is a collective."""
        self.queue.check_open()
        chosen = self.stream(DEFAULT_STREAM) if stream is None else self._checked_stream(stream)
        key = tiling, chosen.name
        with self._tiling_locks.setdefault(key, threading.Lock()):
            context = self._tilings.get(key) or TilingContext(self, tiling, chosen)
            self._tilings[key] = context
        return context

    def _checked_stream(self, stream: Any) -> Stream:
        if not isinstance(stream, Stream) or queue_of(stream).session is not self.session:
            raise InvalidArgumentError(f"{stream!r:.100} is not a stream of {self.name}; get one from its `stream`")
        return stream

    # How a communicator ends.

    def destroy(self) -> None:
        """Finishes queued work, and leaves in good order."""
        if self._has_ended:
            return
        if self.is_in_interrupted_call():
            self.abort("a signal handler destroyed it in the middle of a call")
            return
        try:
            self._drain_for_leaving()  # Before any is closed, since a queued plan has yet to use its helper streams.
            queues = self.close_queues(f"communicator {self.name} was destroyed")
            for queue in queues:
                queue.drain_calls()
                if not queue.waits.holding:
                    queue.join()
            self.one_sided.target.deregister_all()
            self.session.destroy()
            for queue in queues:  # Only waits for events are left, and leaving has ended this communicator's events.
                queue.join()
        except BaseException as error:
            abort_interrupted(self.abort, error, "while leaving")
            raise
        self.release()

    def _drain_for_leaving(self) -> None:
        """Lets queued calls finish, without waiting for an event that cannot happen.

        An event may follow a receive that only this rank could match, or a peer that is itself held up in `destroy`.
        Such a receive fails once the rank says that it will send no more, so it says that as soon as it is true.
        """
        for queue in self.queues():
            queue.await_held_transfers()
        is_waiting = any(queue.waits.holding for queue in self.queues())
        # Peers may access registered arrays until this rank's last collective, and that takes sends and receives.
        if is_waiting and not self.one_sided.target.has_arrays:
            self.session.end_transfers()
        for queue in self.queues():
            queue.drain_calls()

    def abort(self, reason: str, *, cause: BaseException | None = None, may_return: bool = False) -> None:
        """Leaves at once, and ends the calls in flight on every rank.

        Args:
            reason: Text for the errors that those calls raise.
            cause: The exception that led to this, from which the daemon learns which ranks are at fault.
            may_return: Whether a separate daemon may keep this rank for a client that calls `hcomm.attach`.
        """
        if self._has_ended:
            return
        why = f": {reason}" if reason else ""
        for queue in self.close_queues(f"communicator {self.name} was aborted{why}"):
            queue.waits.abort(queue.closed)
        self.session.abort(f"it aborted{why}", may_return=may_return, error=hcomm_error_behind(cause))
        self.release()

    def close_queues(self, reason: str) -> list[CallQueue]:
        """Makes new calls raise ClosedError with `reason`, and gives the queues."""
        with self.lock:
            for queue in (queues := self.queues()):
                queue.close(reason)
            return queues

    def release(self) -> None:
        """The last step of every way of ending: frees the name, the plans and the memory."""
        self._has_ended = True
        self._on_end(self)
        for plan in list(self._plans.values()):
            plan.close()
        self.workspaces, self._tilings = {}, {}

    def close_in_forked_child(self, reason: str) -> None:
        """Closes the child's copy only. It takes no lock, since the thread that holds one may not exist here."""
        self._has_ended = True
        for queue in self.queues():
            queue.closed = reason
        self.one_sided.target = Target(self.session)  # Accesses under way end only in the parent.

    def is_in_interrupted_call(self) -> bool:
        """Whether this thread is running a signal handler that interrupted a call on this communicator."""
        is_in_queue = any(queue.is_on_our_stack() for queue in self.queues())
        return is_in_queue or is_on_stack(self.one_sided, OneSidedState.batch)
