"""One rank's lanes in one communicator and epoch."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager

from hcomm_proto.collective.call import Call
from hcomm_proto.errors import HcommError, InvalidArgumentError
from hcomm_proto.ipc.cores import CpuShare
from hcomm_proto.limits import PIECE_BYTES, STREAMS_MAX
from hcomm_proto.resources import reporting_shortage
from hcomm_proto.session import Explanation
from hcomm_service.algorithms.schedule import LINK_WINDOW_FRAMES
from hcomm_service.engine.compiler import Compiler
from hcomm_service.engine.context import Context
from hcomm_service.engine.lane import Lane
from hcomm_service.engine.p2p.mailbox import Mailbox
from hcomm_service.engine.stalls import StallWatch
from hcomm_service.links.frames import TRANSFER_LANE_ID, lane_id_of
from hcomm_service.links.group import LinkGroup
from hcomm_service.links.windows import BatchingGroup, window_bytes_for


class Engine:
    """Owns one rank's lanes and their links, and fails or closes them together.

    Any thread may use it. Each lane is made on first use, by this rank or because a peer has dialled it. If
    that raises ResourceError, it can be tried again.
    """

    def __init__(self, context: Context, dial: Callable[[LinkGroup, int], None], *, share: CpuShare) -> None:
        self.context = context
        self.failure: HcommError | None = None
        self.is_closed = False
        self._dial = dial
        self.share = share
        self._lock = threading.RLock()
        self._groups: dict[int, LinkGroup] = {}
        self._lanes: dict[int, Lane] = {}
        self._mailbox: Mailbox | None = None
        self._departed: list[int] = []
        self._stalls = StallWatch(context)

    @property
    def lanes(self) -> list[Lane]:
        return list(self._lanes.values())

    @property
    def groups(self) -> list[LinkGroup]:
        return list(self._groups.values())

    @property
    def started_mailbox(self) -> Mailbox | None:
        return self._mailbox

    def lane(self, stream: str) -> Lane:
        lane_id = lane_id_of(stream)
        with self._lock:
            if lane_id not in self._lanes:
                with self._reporting_shortage():
                    lane = self._lanes[lane_id] = Lane(stream, self.context, self.group(lane_id))
                if self.failure:
                    lane.fail(self.failure)
            if (other := self._lanes[lane_id].stream) != stream:
                raise InvalidArgumentError(f"streams {stream!r} and {other!r} have the same hash; rename one")
            return self._lanes[lane_id]

    def mailbox(self) -> Mailbox:
        if not self._mailbox:
            self.group(TRANSFER_LANE_ID)
        assert self._mailbox
        return self._mailbox

    def group(self, lane_id: int) -> LinkGroup:
        with self._lock:
            if lane_id in self._groups:
                return self._groups[lane_id]
            if lane_id != TRANSFER_LANE_ID and len(self._groups.keys() - {TRANSFER_LANE_ID}) >= STREAMS_MAX:
                raise InvalidArgumentError(f"a communicator has at most {STREAMS_MAX} streams; reuse their names")
            with self._reporting_shortage():
                group = self._new_group(lane_id)
                if self.is_closed:
                    group.close()
                if lane_id == TRANSFER_LANE_ID:
                    self._start_mailbox(group)
            self._groups[lane_id] = group
            return group

    def explain(self, call: Call) -> Explanation:
        return Compiler(self.context.layout, self.context.geometry).explain(call)

    def report_stalls(self) -> float:
        """Reports calls that have waited long, and returns the seconds until it must be called again."""
        return self._stalls.check([*self.lanes, *filter(None, [self._mailbox])])

    def peer_left(self, peer: int) -> None:
        with self._lock:
            self._departed.append(peer)
            if self._mailbox:
                self._mailbox.peer_left(peer)

    def fail(self, error: HcommError) -> None:
        """Ends running calls with `error`, and refuses later ones."""
        with self._lock:
            self.failure = error
            for lane in self._lanes.values():
                lane.fail(error)
            if self._mailbox:
                self._mailbox.fail(error)

    def is_idle(self) -> bool:
        """After `fail`, returns whether every thread has finished with the links and with callers' memory."""
        lanes_idle = not any(lane.is_running for lane in self.lanes)
        return lanes_idle and (not self._mailbox or self._mailbox.is_idle())

    def close(self) -> None:
        """Closes the links and frees the buffers. The engine must be idle. It is safe to call this again."""
        with self._lock:
            self.is_closed = True
            for group in self._groups.values():
                group.close()
            for lane in self._lanes.values():
                lane.free_buffers()
            if self._mailbox:
                self._mailbox.free_buffers()

    def _new_group(self, lane_id: int) -> LinkGroup:
        context, geometry = self.context, self.context.geometry
        frame_bytes, batch_rounds = geometry.frame_bytes_max, geometry.batch_rounds_max
        if lane_id == TRANSFER_LANE_ID:
            frame_bytes, batch_rounds = PIECE_BYTES, 1
        kind = BatchingGroup if batch_rounds > 1 else LinkGroup
        group = kind(context.epoch, lane_id, geometry.size, frame_bytes, share=self.share, dial=self._dial)
        needed_bytes = window_bytes_for(LINK_WINDOW_FRAMES * batch_rounds, frame_bytes)
        group.window_bytes = max(group.window_bytes, needed_bytes, context.window_bytes)
        return group

    def _start_mailbox(self, group: LinkGroup) -> None:
        try:
            self._mailbox = Mailbox(self.context, group)
        except BaseException:
            group.close()
            raise
        for peer in self._departed:
            self._mailbox.peer_left(peer)
        if self.failure:
            self._mailbox.fail(self.failure)

    def _reporting_shortage(self) -> AbstractContextManager[None]:
        rank = self.context.geometry.rank
        return reporting_shortage(rank, self.context.name_rank(rank))
