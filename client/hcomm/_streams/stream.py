"""Streams: the operations, in the background."""

from hcomm._ops import collectives, transfers, uneven
from hcomm._ops.jobs import Place
from hcomm._streams.forms import queued, queued_batch
from hcomm._streams.queue import CallQueue
from hcomm._streams.work import Work
from hcomm_proto.config.settings import checked_timeout
from hcomm_proto.errors import InvalidArgumentError


class Event(Work[None]):
    """From `Stream.record`. It carries the error of whatever it was recorded after."""


class QueuedOperations:
    """Each method checks its arguments, queues the call, and gives a `Work` at once."""

    def __init__(self, place: Place, queue: CallQueue) -> None:
        self._place = place
        self._queue = queue

    all_reduce = queued(collectives.all_reduce)
    reduce = queued(collectives.reduce)
    broadcast = queued(collectives.broadcast)
    all_gather = queued(collectives.all_gather)
    gather = queued(collectives.gather)
    scatter = queued(collectives.scatter)
    reduce_scatter = queued(collectives.reduce_scatter)
    all_to_all = queued(collectives.all_to_all)
    barrier = queued(collectives.barrier)
    all_gather_v = queued(uneven.all_gather_v)
    all_to_all_v = queued(uneven.all_to_all_v)
    reduce_scatter_v = queued(uneven.reduce_scatter_v)
    broadcast_object = queued(uneven.broadcast_object)
    all_gather_object = queued(uneven.all_gather_object)
    send = queued_batch(transfers.send)
    recv = queued_batch(transfers.recv)
    batch_send_recv = queued_batch(transfers.batch_send_recv)


class Stream(QueuedOperations):
    """From `Communicator.stream`. Collectives match across ranks by the stream's name and their order within it."""

    def __init__(self, name: str, place: Place, queue: CallQueue) -> None:
        super().__init__(place, queue)
        self._name = name

    @property
    def name(self) -> str:
        return self._name

    def synchronize(self) -> None:
        """Waits for all that was queued here, and raises the first error among it."""
        self._queue.synchronize()

    def record(self) -> Event:
        """An event that happens once all that was queued here before has ended."""
        return Event(self._queue.record())

    def wait(self, event: Event, *, timeout: float | None = None) -> Work[None]:
        """Holds back what is queued here afterwards until `event`, of any stream or communicator, has happened."""
        if not isinstance(event, Event):
            raise InvalidArgumentError(f"event must come from a stream's `record`, not be {event!r:.100}")
        self._queue.check_room()
        return Work(self._queue.wait(event._future, checked_timeout(timeout)))

    def __repr__(self) -> str:
        return f"<hcomm.Stream {self._name!r}>"
