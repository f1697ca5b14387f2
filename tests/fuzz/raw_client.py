"""Clients that write their requests to a daemon's ring by hand, with the daemon's server running in a thread."""

import ctypes
import mmap
import socket
import struct
import sys
import time
from concurrent.futures import wait
from contextlib import contextmanager, suppress
from enum import IntEnum

import numpy as np
from google.protobuf.message import DecodeError

from fuzz import rig as layout
from fuzz.frames import frame
from fuzz.rig import DEADLINE_S, REFERENCE, RawPeer
from fuzz.scribbling import in_thread
from hcomm_proto.collective.call import Call
from hcomm_proto.collective.staging_ring import NOTE_BYTES_MAX
from hcomm_proto.errors import HcommError
from hcomm_proto.ipc.cores import CpuShare
from hcomm_proto.ipc.regions import Region
from hcomm_proto.ipc.ring import RingEnd
from hcomm_proto.v1 import common_pb2
from hcomm_service.frontend.ring_collectives import RingCollectiveServer
from hcomm_service.frontend.ring_transfers import RingTransferServer
from hcomm_service.links.frames import HEADER_BYTES, PURPOSE_SHIFT, Header

# As in staging_ring.pxd and transfer_frames.pxd.
Verb = IntEnum("Verb", "RUN_STAGED RUN_IN_PLACE NEXT_SEGMENT REFUSE SEGMENT_DONE CALL_FAILED")
Kind = IntEnum("Kind", "OPTIONS SEND RECEIVE SYNC PIECE FETCH ENDED REFUSED")
MESSAGE, PLACE, OPTIONS = struct.Struct("<IIQq"), struct.Struct("<QQ"), struct.Struct("<qQQ")
KNOWN_CALLS, PEER_SHIFT, FOR_EVER_NS = 2048, 32, (2**63 - 1) // 2

REGION_ID = 1
# It ends within a page, so that a write past its end lands where it can be seen.
REGION_BYTES = (192 << 10) - 2048
CONTENTS = np.random.default_rng(0).integers(1, 256, (2, REGION_BYTES), np.uint8)

_MARGIN_BYTES = 4096
_SETTLE_S = 0.003


@contextmanager
def nothing_swallowed():
    """Compiled code that cannot raise an exception only reports it to this hook."""
    swallowed, hook = [], sys.unraisablehook
    sys.unraisablehook = lambda event: swallowed.append(f"{event.exc_value!r} in {event.object!r}")
    try:
        yield
    finally:
        sys.unraisablehook = hook
    assert not swallowed, swallowed


class RawClient(RawPeer):
    """It has shared one region. `replies` has the head of each cell that it has read."""

    def __init__(self, rank):
        super().__init__(None, is_client=True)
        self.replies = []
        # Scribbles on its cells can turn them into any request at all.
        self.is_forging = False
        self._content, self._region = CONTENTS[rank % 2], Region.create(REGION_BYTES)
        self.shared = self._region.as_array()
        self.shared[:] = self._content
        self.send_region_packet(REGION_ID, [self._region.descriptor])
        # Python has no futex, but a twin of the server's end can interrupt its sleep.
        self._twin_socket = socket.socket(socket.AF_UNIX)
        self._twin = RingEnd(self._twin_socket, self._ring.as_array(), is_first=True)

    def __exit__(self, *_):
        self._twin_socket.close()
        if self.serving.done():
            self.end.close()
        super().__exit__()

    def wake(self):
        if self.is_server_asleep():
            self._twin.stop_receiving()
            self.send_packet(b"\1")

    def is_server_asleep(self):
        return any(self.near_side[layout.SLEEP : layout.CPU])

    def settle(self):
        """Gives the server a moment to act, so that an input mostly takes the same path each time."""
        deadline_s = time.monotonic() + _SETTLE_S
        while not self.is_server_asleep() and not self.serving.done() and time.monotonic() < deadline_s:
            time.sleep(2e-5)

    def publish(self, frame, buffer=0):
        self.is_forging |= self._written - _word(self.near_side, layout.CONSUMED) >= layout.CELLS
        super().publish(frame, buffer)
        self.wake()

    def has_room(self):
        return self._written - _word(self.near_side, layout.CONSUMED) < layout.CELLS

    def read_replies(self):
        before = len(self.replies)
        while _word(cell := self._reply_cell(len(self.replies)), layout.STAMP) == len(self.replies) + 1:
            self.replies.append(self._parse(bytes(cell[layout.HEAD : layout.TINY_PAYLOAD])))
        if len(self.replies) > before:
            self.own_side[layout.CONSUMED :][:4].cast("I")[0] = len(self.replies)
            self.wake()
        return self.replies

    def hang_up(self):
        super().hang_up()
        self.wake()

    def await_server(self):
        assert wait([self.serving], DEADLINE_S).done, "the server has outlived its client"
        self.serving.result()

    def check_memory(self):
        is_changed = self.shared != self._content
        for region_id, offset_bytes, size_bytes in self._outputs():
            if region_id == REGION_ID and offset_bytes + size_bytes <= REGION_BYTES:
                is_changed[offset_bytes : offset_bytes + size_bytes] = False
        assert self.is_forging or not is_changed.any(), f"byte {is_changed.argmax()} is in no requested output"
        beyond = ctypes.string_at(self._region.address + REGION_BYTES, -REGION_BYTES % mmap.PAGESIZE)
        assert not beyond.strip(b"\0"), "the server wrote past the end of a region"

    def _reply_cell(self, index):
        return self.near_side[layout.FIRST_CELL + index % layout.CELLS * layout.CELL_BYTES :]


class CollectiveClient(RawClient):
    """Each reply is a verb, a slot, the note's size and a timeout."""

    def __init__(self, rig, rank=0):
        super().__init__(rank)
        self.lane, self._geometry = rig.lane(rank), rig.geometry(rank)
        self._framed = Region.create(NOTE_BYTES_MAX + self._geometry.staging_bytes + 2 * _MARGIN_BYTES).as_array()
        self._framed[:_MARGIN_BYTES] = self._framed[-_MARGIN_BYTES:] = self._content[:_MARGIN_BYTES]
        self.staging = self._framed[_MARGIN_BYTES:-_MARGIN_BYTES]
        self._notes, self._note_sizes, self._placements = set(), set(), set()
        server = RingCollectiveServer(self.lane, self._geometry, self.staging, self.end, CpuShare(1, False))
        self.serving = in_thread(server.serve)

    def request(self, verb, note=b"", *, slot=0, note_bytes=None, timeout_ns=0, places=()):
        note_bytes = len(note) if note_bytes is None else note_bytes
        if note:
            self.staging[: len(note) + 1] = np.frombuffer(note + b"\0", np.uint8)
        self._notes.add(note)
        self._note_sizes.add(note_bytes)
        if verb == Verb.RUN_IN_PLACE:
            self._placements.add(tuple(places))
        head = bytes(8) + MESSAGE.pack(verb, slot, note_bytes, timeout_ns)
        self.publish(head.ljust(HEADER_BYTES, b"\0") + b"".join(PLACE.pack(*place) for place in places))

    def refusal(self):
        """The error in the latest reply."""
        verb, _, note_bytes, _ = self.replies[-1]
        assert verb == Verb.CALL_FAILED
        return common_pb2.Error.FromString(self.staging[:note_bytes].tobytes())

    def check_memory(self):
        super().check_memory()
        for margin in (self._framed[:_MARGIN_BYTES], self._framed[-_MARGIN_BYTES:]):
            assert np.array_equal(margin, self._content[:_MARGIN_BYTES]), "the server wrote outside the staging memory"

    def _parse(self, head):
        return MESSAGE.unpack_from(head)

    def _outputs(self):
        """A server that lags reads a later note than was meant, so any note may go with any request."""
        for note in {note[:size_bytes] for note in self._notes for size_bytes in self._note_sizes}:
            with suppress(DecodeError, HcommError):
                call = Call.from_proto(common_pb2.Call.FromString(note))
                call.check_fits(self._geometry.size)
                inputs, outputs = call.part_bytes(self._geometry.rank, self._geometry.size)
                for places in self._placements:
                    yield from ((*place, size) for place, size in zip(places[len(inputs) :], outputs, strict=False))


class TransferClient(RawClient):
    """Each reply is a `Header`."""

    def __init__(self, mailbox):
        super().__init__(0)
        self._receives, self._place = [], (0, 0)
        self.serving = in_thread(RingTransferServer(mailbox, self.end, CpuShare(1, False)).serve)

    def options(self, timeout_ns=0, place=(0, 0)):
        self._place = place
        self.publish(frame(Kind.OPTIONS, payload=OPTIONS.pack(timeout_ns, *place)))

    def request(self, kind, number=0, size_bytes=0, *, peer=1, tag=0, purpose=0, payload_bytes=0, source=None):
        """`peer` is -1 for any. A payload too large for a cell is said to lie at `source`."""
        if kind == Kind.RECEIVE:
            self._receives.append((*self._place, size_bytes))
        if kind in (Kind.SEND, Kind.RECEIVE, Kind.SYNC):
            number, self._place = number | peer + 1 << PEER_SHIFT, (0, 0)
        # As options, these bytes are a timeout that is refused.
        payload = b"\xff" * min(payload_bytes, layout.BODY_BYTES)
        if payload_bytes > layout.BODY_BYTES:
            payload = REFERENCE.pack(*(source or (REGION_ID, 0)), False)
        self.publish(frame(kind | purpose << PURPOSE_SHIFT, number, size_bytes, payload, payload_bytes, tag))

    def refusal(self):
        """The error in the latest reply, which must be too short to need one of the ring's buffers."""
        header, index = self.replies[-1], (len(self.replies) - 1) % layout.CELLS
        assert header.kind == Kind.REFUSED
        body = self.near_side[layout.FIRST_BODY + index * layout.BODY_BYTES :]
        return common_pb2.Error.FromString(bytes(body[: header.payload_bytes]))

    def _parse(self, head):
        return Header.parse(bytes(8) + head)

    def _outputs(self):
        return self._receives


def _word(memory, offset):
    return memory[offset : offset + 4].cast("I")[0]
