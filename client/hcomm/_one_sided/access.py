"""The origin's side of one-sided access: checking puts and gets, and moving their data."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from hcomm._one_sided import windows
from hcomm._one_sided.mapping import Gate, SharedPlace, entering
from hcomm._one_sided.protocol import NOTHING, REQUEST_BYTES, Answer, Request, judge, message
from hcomm._one_sided.target import Target
from hcomm._one_sided.windows import Window, WindowState, window_state
from hcomm._ops import uneven
from hcomm._ops.arrays import as_array, as_bytes, as_output, checked_integer, checked_rank, whole
from hcomm._ops.jobs import Place
from hcomm._ops.outputs import run_all, store, whole_output
from hcomm._ops.transfers import Batch
from hcomm._streams.interrupts import abort_interrupted
from hcomm._streams.queue import CallQueue
from hcomm_proto.collective.parts import Part, Purpose, Transfer, read_part, write_part
from hcomm_proto.config.settings import Settings, checked_timeout
from hcomm_proto.dtypes import BYTE, Array, dtype_name
from hcomm_proto.errors import (
    ClosedError,
    ConnectError,
    DaemonLostError,
    HcommError,
    InvalidArgumentError,
    MismatchError,
    NotFoundError,
    PeerLostError,
    ResourceError,
    SuspendedError,
)
from hcomm_proto.ipc.regions import locate
from hcomm_proto.limits import NOTIFY_MAX
from hcomm_proto.resources import reporting_shortage

# A longer batch is run in pieces, or it could pass the limit on unfinished transfers, here or on its target.
_ACCESSES_AT_ONCE_MAX = 256
# Errors that leave no target waiting, and so need no abort.
_ENDINGS = (ClosedError, ConnectError, DaemonLostError, MismatchError, PeerLostError, ResourceError, SuspendedError)


@dataclass(frozen=True, eq=False)
class Put:
    """One write, for `OneSided.batch`.

    Attributes:
        x: The array to write, with the window's dtype and any strides.
        window: A window from `exchange` or `register`.
        offset: The element of the window at which to start, in C order.
        notify: A notify to raise on the window's rank once the data is there.
    """

    x: Any
    window: Window
    offset: int = 0
    notify: int | None = None


@dataclass(frozen=True, eq=False)
class Get:
    """One read, for `OneSided.batch`.

    Attributes:
        out: The array to fill, with the window's dtype and any strides.
        window: A window from `exchange` or `register`.
        offset: The element of the window at which to start, in C order.
    """

    out: Any
    window: Window
    offset: int = 0


class _Access(NamedTuple):
    """A put or a get whose arguments have been checked."""

    window: Window
    request: Request
    part: Part
    notify: int | None


class OneSidedState:
    """The work behind `OneSided`, which documents it, and behind tiling contexts. One for each communicator."""

    def __init__(self, queue: CallQueue, settings: Settings) -> None:
        self.queue = queue
        self.place = Place(queue.session.rank, queue.session.size)
        self._may_map = settings.link in ("auto", "shm")
        self._timeout_s = settings.timeout
        self.target = Target(queue.session)
        self._numbers = itertools.count()

    def register(self, array: Any, *, read_only: bool = False) -> Window:
        """Opens a contiguous array to whichever ranks are given its window."""
        self.queue.check_open()
        viewed = as_array(array, "array") if read_only else as_output(array, "array")
        dtype, data = as_bytes(viewed)
        if not isinstance(data, np.ndarray):
            raise InvalidArgumentError("only a C-contiguous array can be registered; pass np.ascontiguousarray(...)")
        with reporting_shortage(self.place.rank):
            gate = Gate() if self._may_map and data.size and locate(data) else None
            place = SharedPlace.of(data, gate) if gate else None
            key = self.target.register(data, bool(read_only), gate)
        return Window(
            self.place.rank, viewed.shape, dtype, bool(read_only), WindowState(self, key, len(data), place, data)
        )

    def deregister(self, window: Window) -> None:
        """Refuses later accesses, and waits for those under way. Safe to repeat."""
        self.target.deregister(window_state(self._checked_own(window)).key, self._timeout_s)

    def batch(self, ops: Iterable[Put | Get], *, timeout: float | None = None) -> None:
        """Runs puts and gets together, in no order. If any is refused, the rest are done, and then it raises."""
        self.queue.check_open()
        timeout_s = checked_timeout(timeout)
        accesses = [self._access(op) for op in (ops if isinstance(ops, Iterable) else [ops])]
        answers: list[Answer] = []
        for start in range(0, len(accesses), _ACCESSES_AT_ONCE_MAX):
            answers += self._complete(accesses[start : start + _ACCESSES_AT_ONCE_MAX], timeout_s)
        outcomes = list(zip(accesses, answers, strict=True))
        run_all(partial(store, access.part) for access, answer in outcomes if answer is Answer.GRANTED)
        for access, answer in outcomes:
            if answer is not Answer.GRANTED:
                raise _refusal(access, answer)

    def signal(self, sending: bool, rank: int | None, tag: int, timeout: float | None) -> int:
        """Raises the notify `tag` on `rank` if `sending`, and otherwise waits for it. Gives the other rank."""
        peer = None if rank is None and not sending else checked_rank(rank, "rank", self.place.size)
        self._run([transfer := _notify(sending, peer, tag, checked_timeout(timeout))])
        return transfer.outcome.result()

    def exchange(
        self, queue: CallQueue, window: Window | None, timeout: float | None, label: str
    ) -> list[Window | None]:
        """Gathers every rank's window, as a collective on `queue`."""
        try:
            own = b"" if window is None else windows.encode(self._checked_own(window))
            job = uneven.all_gather_v(self.place, np.frombuffer(own, BYTE), timeout=timeout, label=label)
        except Exception as error:
            queue.refuse(label, error)
            raise

        def window_of(rank: int, encoded: Array) -> Window | None:
            if not len(encoded):
                return None
            if rank == self.place.rank:
                return window
            return windows.decode(encoded.tobytes(), rank, self, may_map=self._may_map)

        return [window_of(rank, encoded) for rank, encoded in enumerate(queue.run(job))]

    def _checked(self, window: Any) -> Window:
        if not isinstance(window, Window) or window_state(window).owner is not self:
            raise InvalidArgumentError(f"{window!r:.200} is not a window of this communicator; get one from `exchange`")
        return window

    def _checked_own(self, window: Any) -> Window:
        if self._checked(window).rank != self.place.rank:
            raise InvalidArgumentError(f"{window} is another rank's; pass what `register` gave here")
        return self._checked(window)

    def _access(self, op: Any) -> _Access:
        if not isinstance(op, Put | Get):
            raise InvalidArgumentError(f"batch takes a list of hcomm.Put and hcomm.Get, not {op!r:.200}")
        window, array = (
            self._checked(op.window),
            as_array(op.x, "x") if isinstance(op, Put) else as_output(op.out, "out"),
        )
        dtype, offset = dtype_name(array.dtype), checked_integer(op.offset, "offset")
        if dtype != window.dtype:
            raise InvalidArgumentError(f"the array has dtype {dtype}, but {window} does not; convert it")
        if not 0 <= offset * array.itemsize < 1 << 62:
            raise InvalidArgumentError(f"offset={offset} is out of bounds for {window}")
        notify = checked_notify(op.notify) if isinstance(op, Put) and op.notify is not None else None
        request = Request(
            isinstance(op, Put), window_state(window).key, offset * array.itemsize, array.nbytes, next(self._numbers)
        )
        return _Access(window, request, (whole if request.writes else whole_output)(array, BYTE), notify)

    def _complete(self, accesses: Sequence[_Access], timeout_s: float | None) -> list[Answer]:
        """Moves the data, and then raises the notifies of the puts that were granted."""
        try:
            answers = self._move(accesses, timeout_s)
        except _ENDINGS:
            raise
        except HcommError as error:  # Such as a timeout. The target would go on waiting for the rest of the access.
            self.queue.abort(str(error), cause=error)
            raise
        except BaseException as error:
            abort_interrupted(self.queue.abort, error)
            raise
        done = [access for access, answer in zip(accesses, answers, strict=True) if answer is Answer.GRANTED]
        self._run([_notify(True, each.window.rank, each.notify, timeout_s) for each in done if each.notify is not None])
        return answers

    def _move(self, accesses: Sequence[_Access], timeout_s: float | None) -> list[Answer]:
        """Copies directly where the array is this rank's or is mapped, and asks the target for the rest."""

        def access_message(access: _Access, sending: bool, part: Part, size_bytes: int) -> Transfer:
            tag = 2 * access.request.number + (not sending)
            return message(Purpose.ACCESS, sending, access.window.rank, tag, part, size_bytes, timeout_s)

        answers, asked, asking = np.full(len(accesses), Answer.UNKNOWN, BYTE), [], []
        for index, access in enumerate(accesses):
            if access.window.rank == self.place.rank:
                answers[index] = self._move_here(access)
            elif _move_mapped(access):
                answers[index] = Answer.GRANTED
            else:
                asked.append(index)
                packed = access.request.pack()
                asking.append(message(Purpose.REQUEST, True, access.window.rank, 0, packed, REQUEST_BYTES, timeout_s))
                asking.append(access_message(access, False, answers[index : index + 1], 1))

        def finish() -> None:
            moving = []
            for access in (accesses[index] for index in asked if answers[index] == Answer.GRANTED):
                moving.append(access_message(access, access.request.writes, access.part, access.request.size_bytes))
                moving += [access_message(access, False, NOTHING, 0)] * access.request.writes
            self._run(moving)

        try:
            self._run(asking)
        except PeerLostError:  # If one target has left, the others still wait for what they granted.
            finish()
            raise
        finish()
        return list(map(Answer, answers.tolist()))

    def _move_here(self, access: _Access) -> Answer:
        answer, registration = self.target.admit(access.request)
        if registration:
            try:
                _copy(access)
            finally:
                registration.release()
        return answer

    def _run(self, transfers: list[Transfer]) -> None:
        if transfers:
            batch = Batch(transfers, lambda: [each.outcome.result() for each in transfers])
            self.queue.transfer(batch, heeds_events=False)


def _move_mapped(access: _Access) -> bool:
    """Copies through shared memory if it can. False means that the target must be asked, and will say what is wrong."""
    state = window_state(access.window)
    if state.data is None or not state.place or judge(access.request, state.size_bytes, access.window.read_only):
        return False
    with entering(state.place.gate) as is_open:
        if is_open:
            _copy(access)
        return is_open


def _copy(access: _Access) -> None:
    request, data = access.request, window_state(access.window).data
    assert data is not None
    span: Array = data[request.offset_bytes : request.offset_bytes + request.size_bytes]
    (read_part if request.writes else write_part)(access.part, 0, span)


def _notify(sending: bool, peer: int | None, tag: int, timeout_s: float | None) -> Transfer:
    return message(Purpose.NOTIFY, sending, peer, tag, NOTHING, 0, timeout_s)


def checked_notify(value: Any) -> int:
    if not 0 <= (number := checked_integer(value, "notify")) <= NOTIFY_MAX:
        raise InvalidArgumentError(f"notify={number} must be from 0 to {NOTIFY_MAX}")
    return number


def _refusal(access: _Access, answer: Answer) -> HcommError:
    request, window = access.request, access.window
    what = f"rank {window.rank} refused a {'put' if request.writes else 'get'} on {window}"
    if answer is Answer.UNKNOWN:
        return NotFoundError(f"{what}: it has been deregistered")
    if answer is Answer.READ_ONLY:
        return InvalidArgumentError(f"{what}: it is read-only")
    stop, size_bytes = request.offset_bytes + request.size_bytes, window_state(window).size_bytes
    return InvalidArgumentError(
        f"{what}: bytes {request.offset_bytes} to {stop} are out of bounds, which end at {size_bytes}"
    )
