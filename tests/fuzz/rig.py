"""The engine without a control plane, and a peer that writes a ring's memory by hand."""

import ctypes
import fcntl
import os
import socket
import struct
from contextlib import suppress

from hcomm_proto.collective.staging import Geometry
from hcomm_proto.errors import PeerLostError
from hcomm_proto.ipc.cores import CpuShare
from hcomm_proto.ipc.regions import RegionImporter
from hcomm_proto.ipc.ring import RingEnd, create_ring
from hcomm_proto.limits import PIECE_BYTES
from hcomm_service.algorithms.choice import Layout
from hcomm_service.engine.context import Context, Symptom
from hcomm_service.engine.lane import Lane
from hcomm_service.engine.p2p.mailbox import Mailbox
from hcomm_service.links.frames import HEADER_BYTES, TRANSFER_LANE_ID
from hcomm_service.links.group import LinkGroup
from hcomm_service.links.shm import ShmLink

LANE_ID = 1
# Whatever has not ended by then hangs.
DEADLINE_S = 20

# Offsets in `hc_side` and `hc_cell` of ring.h.
CONSUMED, SLEEP, CPU, HAS_HUNG_UP, FIRST_CELL = 0, 128, 132, 136, 256
STAMP, BUFFER, HEAD, TINY_PAYLOAD, HEAD_END = 0, 4, 8, 56, 64
CELLS, CELL_BYTES, TINY_BYTES_MAX, BODY_BYTES = 16, 128, 8, 8192
FIRST_BODY = FIRST_CELL + CELLS * CELL_BYTES
SIDE_BYTES = FIRST_BODY + CELLS * BODY_BYTES
BUFFERS_BYTES = 2 * (128 << 10)
# The body of a cell whose payload lies elsewhere: a region's id, an offset in it, and whether it is lent.
REFERENCE = struct.Struct("<QQQ")

_REGION_PACKET = struct.Struct("<xQ")
# conda-forge's Python is built without `os.memfd_create` and its constants.
_memfd_create = ctypes.CDLL(None).memfd_create
_MFD_CLOEXEC, _MFD_ALLOW_SEALING, _F_ADD_SEALS, _F_SEAL_SHRINK = 1, 2, 1033, 2


class VerdictError(PeerLostError):
    """What every call ends with once some rank has reported trouble."""


class Rig:
    """Makes lanes and mailboxes, and stands in for the control plane: any trouble but a stall fails all of them."""

    def __init__(self, size, *, algorithm="one_shot", timeout_s=DEADLINE_S / 4):
        self.troubles = []
        self._layout = Layout(size, False, algorithm, False)
        self._timeout_s = timeout_s
        self._groups, self._lanes, self._mailboxes = [], [], []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.fail()
        assert all(mailbox.finished.wait(DEADLINE_S) for mailbox in self._mailboxes), "a mailbox hangs"
        assert not any(lane.is_running for lane in self._lanes), "a collective hangs"
        for group in self._groups:
            group.close()
        # They refer back to us, and their memory should not have to wait for the collector.
        self._groups, self._lanes, self._mailboxes = [], [], []

    def geometry(self, rank):
        return Geometry.for_buffer(rank, self._layout.size, 1 << 20)

    def lane(self, rank):
        context = self._context(rank)
        self._lanes.append(Lane("default", context, self._group(LANE_ID, context.geometry.frame_bytes_max)))
        return self._lanes[-1]

    def mailbox(self, rank):
        """The mailbox, and the group that takes its links."""
        group = self._group(TRANSFER_LANE_ID, PIECE_BYTES)
        self._mailboxes.append(Mailbox(self._context(rank), group))
        return self._mailboxes[-1], group

    def _context(self, rank):
        geometry = self.geometry(rank)
        return Context(0, self._layout, geometry, self._timeout_s, DEADLINE_S, self._report, name_rank=str)

    def _group(self, lane_id, frame_bytes):
        share = CpuShare(1, False)
        self._groups.append(LinkGroup(0, lane_id, self._layout.size, frame_bytes, share=share, dial=lambda *_: None))
        return self._groups[-1]

    def _report(self, trouble):
        if trouble.symptom is not Symptom.STALL:
            self.troubles.append(trouble)
            self.fail()

    def fail(self):
        for each in (*self._lanes, *self._mailboxes):
            each.fail(VerdictError("the rig has failed the call"))


class RawPeer:
    """All that the process at the far end of a shm link holds: the ring's memory and a socket. `link` leads to it."""

    def __init__(self, group, rank=1, *, is_client=False):
        """With no group there is no link, and `end` is the near end of the bare ring.

        A client's regions are mapped for writing, and a peer's only for reading.
        """
        near, self.connection = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.connection.setblocking(False)
        self._ring = create_ring()
        assert self._ring.size_bytes == 2 * SIDE_BYTES + BUFFERS_BYTES, (
            "ring.h has changed, so the offsets in this file must too"
        )
        importer = RegionImporter(near, packet_bytes_max=64, own=is_client)
        self.end = RingEnd(near, self._ring.as_array(), is_first=True, importer=importer)
        self.link = None if group is None else ShmLink(rank, group, self.end)
        memory = memoryview(self._ring.as_array())
        self.near_side, self.own_side = memory[:SIDE_BYTES], memory[SIDE_BYTES : 2 * SIDE_BYTES]
        self.buffers = memory[2 * SIDE_BYTES :]
        self._written = 0

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.connection.close()

    def honest_link(self, group, rank):
        """The far end as a real link, which leads to `rank`."""
        return ShmLink(rank, group, RingEnd(self.connection.dup(), self._ring.as_array(), is_first=False))

    def cell(self, index):
        return self.own_side[FIRST_CELL + index % CELLS * CELL_BYTES :][:CELL_BYTES]

    def body(self, index):
        return self.own_side[FIRST_BODY + index % CELLS * BODY_BYTES :][:BODY_BYTES]

    def publish(self, frame, buffer=0):
        """Writes the next cell. If the header gives a large payload, the bytes after it are a `REFERENCE`."""
        cell, payload = self.cell(self._written), frame[HEADER_BYTES:][:BODY_BYTES]
        cell[HEAD:TINY_PAYLOAD] = frame[8:HEADER_BYTES]
        cell[TINY_PAYLOAD:HEAD_END] = payload[:TINY_BYTES_MAX].ljust(TINY_BYTES_MAX, b"\0")
        cell[BUFFER:HEAD].cast("I")[0] = buffer
        self.body(self._written)[: len(payload)] = payload
        self._written += 1
        cell[STAMP:HEAD].cast("I")[0] = self._written

    def share(self, region_id, content, *, is_sealed=True):
        """Passes on a region. If it is not sealed, it then shrinks, so that reading it would raise SIGBUS."""
        descriptor = _memfd_create(b"fuzz", _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
        try:
            os.write(descriptor, content)
            if is_sealed:
                fcntl.fcntl(descriptor, _F_ADD_SEALS, _F_SEAL_SHRINK)
            self.send_region_packet(region_id, [descriptor])
            if not is_sealed:
                os.ftruncate(descriptor, 0)
        finally:
            os.close(descriptor)

    def send_region_packet(self, region_id, descriptors=()):
        """With no descriptor, it asks for the region to be dropped."""
        self.send_packet(_REGION_PACKET.pack(region_id), descriptors)

    def send_packet(self, packet, descriptors=()):
        rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack(f"{len(descriptors)}i", *descriptors)
        with suppress(BlockingIOError, ConnectionError):
            self.connection.sendmsg([packet], [rights] if descriptors else [], socket.MSG_NOSIGNAL)

    def hang_up(self):
        self.own_side[HAS_HUNG_UP] = 1
        self.connection.shutdown(socket.SHUT_RDWR)
