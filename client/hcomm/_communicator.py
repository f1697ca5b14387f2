"""One rank's handle on a group of ranks."""

import dataclasses
import itertools
import math
import threading
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from types import TracebackType
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from hcomm._one_sided.service import OneSided
from hcomm._one_sided.target import Target
from hcomm._one_sided.tiling import Tiling, TilingContext
from hcomm._ops import collectives, transfers, uneven
from hcomm._ops.arrays import checked_dtype, checked_integer, checked_rank, checked_shape
from hcomm._ops.jobs import Place, make_call
from hcomm._plans import steps
from hcomm._plans.plan import Plan
from hcomm._recovery import reconfiguration, snapshots, suspending
from hcomm._state import process, tables
from hcomm._state.origin import Origin
from hcomm._state.state import CommunicatorState
from hcomm._streams.forms import blocking, blocking_batch
from hcomm._streams.queue import CallQueue, is_on_stack
from hcomm._streams.stream import Stream
from hcomm_proto.collective.call import find_op
from hcomm_proto.config.settings import Config, Settings, checked_name
from hcomm_proto.dtypes import Array
from hcomm_proto.errors import ClosedError, HcommError, InvalidArgumentError
from hcomm_proto.ipc.regions import Region
from hcomm_proto.limits import STREAMS_MAX
from hcomm_proto.ops import REDUCING_OPS, SINGLE_PART_OPS, Op
from hcomm_proto.root_info import RootInfo, encode
from hcomm_proto.session import Explanation, Reach, Session
from hcomm_proto.topology.graph import Topology
from hcomm_proto.topology.table import RankTable

DEFAULT_STREAM = "default"


class Communicator:
    """From `hcomm.init` or one of its kin. Its operations block, and run on the stream "default"."""

    def __init__(self, session: Session, settings: Settings, origin: Origin) -> None:
        self._session = session
        self._settings = settings
        self._origin = origin
        self._latest = [self]  # One list for a communicator and all its successors.
        # If it was recovered and has not been asked for since: the names under which `create_sub_comm` gives it.
        self._recovered_as: tuple[str, ...] = ()
        self._is_asked_to_suspend = False
        self._place = Place(session.rank, session.size)
        self._lock = threading.RLock()
        self._queue = CallQueue(session, DEFAULT_STREAM, self.abort, settings.timeout)
        self._streams = {DEFAULT_STREAM: Stream(DEFAULT_STREAM, self._place, self._queue)}
        self._one_sided = OneSided(self._queue, settings)
        self._plans: dict[str, Plan] = {}
        self._workspaces: dict[str, Array] = {}
        self._tilings: dict[tuple[Tiling, str], TilingContext] = {}
        self._tiling_locks: dict[tuple[Tiling, str], threading.Lock] = {}
        self._ended = False
        process.register(self)
        self._leave_note()

    all_reduce = blocking(collectives.all_reduce)
    reduce = blocking(collectives.reduce)
    broadcast = blocking(collectives.broadcast)
    all_gather = blocking(collectives.all_gather)
    gather = blocking(collectives.gather)
    scatter = blocking(collectives.scatter)
    reduce_scatter = blocking(collectives.reduce_scatter)
    all_to_all = blocking(collectives.all_to_all)
    barrier = blocking(collectives.barrier)
    all_gather_v = blocking(uneven.all_gather_v)
    all_to_all_v = blocking(uneven.all_to_all_v)
    reduce_scatter_v = blocking(uneven.reduce_scatter_v)
    broadcast_object = blocking(uneven.broadcast_object)
    all_gather_object = blocking(uneven.all_gather_object)
    send = blocking_batch(transfers.send)
    recv = blocking_batch(transfers.recv)
    batch_send_recv = blocking_batch(transfers.batch_send_recv)

    @property
    def rank(self) -> int:
        return self._place.rank

    @property
    def size(self) -> int:
        return self._place.size

    @property
    def name(self) -> str:
        return self._session.name

    @property
    def is_world(self) -> bool:
        """Whether it was joined afresh, and not made from another."""
        return self.rank_in_parent is None

    @property
    def rank_in_parent(self) -> int | None:
        return self._origin.rank_in_parent

    @cached_property
    def rank_table(self) -> RankTable:
        """The one it was made from, or else what was found at the rendezvous."""
        return self._origin.table or tables.discovered(self.describe()["ranks"])

    @cached_property
    def topology(self) -> Topology:
        return Topology(self.rank_table, self.rank)

    @property
    def local_rank(self) -> int:
        """This rank's place among those of its server."""
        return self.topology.instance_ranks(0).index(self.rank)

    @property
    def local_size(self) -> int:
        return self.topology.instance_size(0)

    def stream(self, name: str = DEFAULT_STREAM) -> Stream:
        """The stream of that name, made on first use."""
        self._queue.check_open()
        with self._lock:
            if checked_name(name, "stream name") not in self._streams:
                self._queue.check_open()
                if len(self._streams) == STREAMS_MAX:
                    raise InvalidArgumentError(f"a communicator has at most {STREAMS_MAX} streams; reuse their names")
                self._streams[name] = Stream(
                    name, self._place, CallQueue(self._session, name, self.abort, self._settings.timeout)
                )
            return self._streams[name]

    def empty(self, shape: int | Sequence[int], dtype: DTypeLike = np.float64) -> Array:
        """An array in memory that the daemon and peers on this host read with no copy. It outlives the communicator."""
        self._queue.check_open()
        element, lengths = checked_dtype(dtype), checked_shape(shape)
        size_bytes = math.prod(lengths) * element.itemsize
        return np.ndarray(lengths, element, Region.create(size_bytes, discard=True).as_array())

    @property
    def one_sided(self) -> OneSided:
        return self._one_sided

    def plan(self, tag: str, *, scratch: Any = None, streams: Iterable[Stream] = ()) -> Plan:
        """An empty plan, to record collectives in. It may use `scratch` and the helper `streams` while it runs."""
        self._queue.check_open()
        helpers = [self._checked_stream(each) for each in (streams if isinstance(streams, Iterable) else [streams])]
        if len(set(helpers)) < len(helpers):
            raise InvalidArgumentError(f"streams={helpers} has one of them twice")
        with self._lock:
            if checked_name(tag, "tag") in self._plans:
                raise InvalidArgumentError(f"there is a plan with tag {tag!r} already; close it, or use another tag")
            self._plans[tag] = Plan(tag, self._queue, scratch, helpers, lambda: self._plans.pop(tag, None))
            return self._plans[tag]

    def workspace(self, tag: str, nbytes: int) -> tuple[Array, bool]:
        """Zeroed bytes that belong to this rank under `tag`, shared as by `empty`, and whether they are new."""
        self._queue.check_open()
        with self._lock:
            is_new = False
            if (tag if tag == "" else checked_name(tag, "tag")) not in self._workspaces:
                (size_bytes,) = checked_shape(checked_integer(nbytes, "nbytes"))
                lasting = self._session.lasting_workspace(tag, size_bytes)
                self._workspaces[tag], is_new = lasting or (self.empty(size_bytes, np.uint8), True)
            if (known := len(self._workspaces[tag])) != nbytes:
                raise InvalidArgumentError(f"workspace {tag!r} has {known} bytes, not {nbytes}; use another tag")
            return self._workspaces[tag], is_new

    def create_sub_comm(
        self, ranks: Iterable[int], *, name: str | None = None, config: Config | None = None
    ) -> "Communicator":
        """A communicator of `ranks`, which alone call this. A member's new rank is its index there."""
        self._queue.check_open()
        if not isinstance(ranks, Iterable):
            raise InvalidArgumentError(f"ranks={ranks!r:.100} must be a list of ranks")
        members = [checked_rank(rank, "ranks entry", self.size) for rank in ranks]
        settings = self._sub_settings(config).updated(Config(name=name))
        origin = self._origin.of_sub(members, self.rank_table, self.rank)
        for sub in process.relatives(self):
            if settings.name in sub._recovered_as and sub._origin.members == origin.members:
                sub._recovered_as = ()
                return sub
        if self.rank in members:
            process.check_name_is_free(settings.name, members.index(self.rank))
        return Communicator(self._session.create_sub(members, settings), settings, origin)

    def split(
        self, color: int | None, *, key: int | None = None, config: Config | None = None
    ) -> "Communicator | None":
        """Every rank calls it, and gets a communicator of those with its `color`, ordered by `key` and then by rank."""
        return self._split_by(self._queue.run(self._split_job(color, key, config)), config)

    def explain(self, op: str, nbytes: int, dtype: DTypeLike = np.float32) -> Explanation:
        """What the collective `op` would run here. `nbytes` is the size of one rank's part; the root is rank 0."""
        self._queue.check_open()
        collective, element = find_op(op), checked_dtype(dtype)
        if not 0 <= checked_integer(nbytes, "nbytes") < 1 << 62:
            raise InvalidArgumentError(f"nbytes={nbytes} is not the size of an array")
        reduction = "" if collective not in REDUCING_OPS else "max" if element.kind == "b" else "sum"
        count = int(nbytes) // max(element.itemsize, 1)
        call = make_call(collective, None if collective is Op.BARRIER else element, count, None, reduction)
        staged_bytes = sum(map(steps.aligned, itertools.chain(*call.part_bytes(*self._place))))
        is_staged = nbytes <= steps.SMALL_BYTES_MAX and (
            collective is Op.ALL_REDUCE or self._session.reach is not Reach.EVERYTHING
        )
        return dataclasses.replace(
            self._session.explain(call),
            scratch_bytes=is_staged * (steps.aligned(int(nbytes)) if collective in SINGLE_PART_OPS else staged_bytes),
            helper_streams=steps.helper_streams_for(call),
        )

    def describe(self) -> dict[str, Any]:
        """The communicator's state, for people and logs."""
        self._queue.check_open()
        return self._session.describe()

    @property
    def status(self) -> str:
        """One of "ready", "suspended", "cleaned", "broken" and "closed"."""
        try:
            return "closed" if self._queue.closed else self._session.standing().status
        except HcommError:
            return "closed" if self._queue.closed else "broken"

    @property
    def root_info(self) -> RootInfo:
        """For `hcomm.join`. It works while any member that it lists is alive."""
        self._queue.check_open()
        return RootInfo(encode(self._session.root()))

    @property
    def previous_ranks(self) -> list[int | None]:
        """Each rank's number before the last shrink, grow, resume or recover; None for one that is new."""
        return reconfiguration.previous_ranks(self._session)

    @property
    def previous_completed(self) -> list[dict[str, int] | None]:
        """How many collectives each rank had finished by then, on each stream; None for one that is new."""
        pasts = self._session.previous
        return [{DEFAULT_STREAM: 0, **past.completed} if past.HasField("rank") else None for past in pasts]

    def suspend(self) -> None:
        """Ends calls in flight with SuspendedError, on every rank, and refuses new ones. From any thread."""
        self._queue.check_open()
        self._is_asked_to_suspend = True
        with suppress(ClosedError):  # Its epoch has just ended, and the next will be suspended.
            suspending.without_blocking_for_ever(self._session.suspend)

    def clean(self) -> None:
        """Frees the links of a suspended communicator."""
        self._queue.check_open()
        self._session.clean()

    def resume(self, *, timeout: float | None = None) -> None:
        """Every rank calls it, to meet again after a suspension, a mismatch, a timeout or a cut link."""
        reconfiguration.resume(self, timeout)

    def shrink(self, *, exclude: Iterable[int] = (), timeout: float | None = None) -> "Communicator":
        """Every survivor calls it, and gets a communicator of the survivors in place of this one."""
        return reconfiguration.shrink(self, exclude, timeout)

    def grow(self, count: int | None = None, *, timeout: float | None = None) -> "Communicator":
        """Every rank calls it, to admit `count` newcomers, or whoever waits. If nobody does, it gives this one back."""
        return reconfiguration.grow(self, count, timeout)

    def snapshot(self, step: int) -> bytes:
        """What `hcomm.recover` needs to rebuild this rank, and its sub-communicators. It has no data and no secret."""
        self._queue.check_open()
        return snapshots.take(self, step)

    def destroy(self) -> None:
        """Finishes queued work, delivers what was sent, and leaves. Safe to repeat."""
        if self._ended:
            return
        if self._is_in_interrupted_call():
            self.abort("a signal handler destroyed it in the middle of a call")
            return
        try:
            for queue in self._queues():
                queue.drain()  # A queued plan has yet to use its helper streams.
            for queue in self._close(f"communicator {self.name} was destroyed"):
                queue.join()
            self._one_sided._target.deregister_all()
            self._session.destroy()
        except BaseException as error:
            self.abort(f"it was interrupted while leaving by {error!r}")
            raise
        self._end()

    def abort(self, reason: str = "") -> None:
        """Ends calls here with ClosedError, and on other ranks with PeerLostError. From any thread."""
        self._abort(reason, may_return=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        process.end(self, error)

    def __reduce__(self) -> Any:
        raise TypeError("a communicator belongs to its process; pass root info to the other one, and join there")

    def __repr__(self) -> str:
        return (
            f"<hcomm.Communicator {self.name!r} rank {self.rank} of {self.size}{', closed' * bool(self._queue.closed)}>"
        )

    def _abort(self, reason: str, *, may_return: bool) -> None:
        if self._ended:
            return
        why = f": {reason}" if reason else ""
        for queue in self._close(f"communicator {self.name} was aborted{why}"):
            queue.waits.abort(queue.closed)
        self._session.abort(f"it aborted{why}", may_return=may_return)
        self._end()

    def _queues(self) -> list[CallQueue]:
        return [stream._queue for stream in list(self._streams.values())]

    def _is_in_interrupted_call(self) -> bool:
        """Whether this thread is in a signal handler, with one of our calls beneath it."""
        return any(queue.is_on_our_stack() for queue in self._queues()) or is_on_stack(self._one_sided, OneSided.batch)

    def _leave_note(self) -> None:
        if self._settings.reattach_timeout:
            self._session.remember(self._origin.to_proto())

    def _checked_stream(self, stream: Any) -> Stream:
        if not isinstance(stream, Stream) or stream._queue.session is not self._session:
            raise InvalidArgumentError(f"{stream!r:.100} is not a stream of {self.name}; get one from its `stream`")
        return stream

    def _tiling_context(self, tiling: Tiling, stream: Stream | None) -> TilingContext:
        self._queue.check_open()
        chosen = self.stream() if stream is None else self._checked_stream(stream)
        key = tiling, chosen.name
        with self._tiling_locks.setdefault(key, threading.Lock()):
            context = self._tilings[key] = self._tilings.get(key) or TilingContext(self, tiling, chosen)
        return context

    def _sub_settings(self, config: Config | None) -> Settings:
        return dataclasses.replace(self._settings, name="").updated(config)

    def _split_job(self, color: Any, key: Any, config: Config | None) -> Any:
        try:
            self._sub_settings(config)
            numbers = [
                0 if value is None else checked_integer(value, name) for name, value in (("color", color), ("key", key))
            ]
            if max(map(abs, numbers)) >= 1 << 63:
                raise InvalidArgumentError(f"color={color} and key={key} must fit in 64 bits, signed")
        except InvalidArgumentError as error:
            self._queue.refuse("split", error)
            raise
        choice = [color is not None, numbers[0], self.rank if key is None else numbers[1]]
        return collectives.all_gather(self._place, np.array(choice, np.int64), label="split")

    def _split_by(self, choices: Array, config: Config | None) -> "Communicator | None":
        own = choices[self.rank]
        if not own[0]:
            return None
        members = [rank for rank, choice in enumerate(choices) if choice[0] and choice[1] == own[1]]
        return self.create_sub_comm(sorted(members, key=lambda rank: choices[rank][2]), config=config)

    def _close(self, reason: str) -> list[CallQueue]:
        with self._lock:
            for queue in (queues := self._queues()):
                queue.close(reason)
            return queues

    def _end(self) -> None:
        self._ended = True
        process.unregister(self)
        for plan in list(self._plans.values()):
            plan.close()
        self._workspaces, self._tilings = {}, {}

    def _disown(self, reason: str) -> None:
        """In a forked child, where a lock may be held by a thread that is not there."""
        self._ended = True
        for stream in self._streams.values():
            stream._queue.closed = reason
        self._one_sided._target = Target(self._session)  # Accesses under way end only in the parent.


def state_of(comm: Communicator) -> CommunicatorState:
    """The state behind a communicator, for the rest of hcomm."""
    return CommunicatorState(comm._place, comm._queue, comm._session, comm._settings)
