"""A target in which a peer scribbles on its shared memory and its socket, before and during calls.

Three real ranks run in threads, joined by shm links. The input's first byte picks their calls. Its second says how many
scribbles come before the calls start, and each six bytes after that are one scribble on the link between ranks 0 and 1.
The data may come out wrong, since a peer can send whatever data it likes. But each call must end, by finishing or with
one of hcomm's errors, and must write nowhere but to its output.
"""

import itertools
import os
import signal
import struct
import time
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager
from threading import Thread

import numpy as np

from fuzz import rig as layout
from fuzz.rig import DEADLINE_S, RawPeer, Rig
from hcomm_proto.collective.call import Call
from hcomm_proto.collective.parts import Transfer
from hcomm_proto.errors import HcommError
from hcomm_proto.ipc.regions import Region
from hcomm_proto.ops import Op
from hcomm_service.engine.context import Symptom

SIZE = 3
REPEATS = 6
ACTIONS = 14
# What to do, to which cell, at which field, and with which value. The last two bytes change one bit or byte of that.
SCRIBBLE = struct.Struct("6B")
# The algorithm or "transfers", the number of float32 elements, the reduction, and whether the arrays are shared.
WORKLOADS = [
    *itertools.product(["one_shot", "two_shot", "flat", "ring"], [2, 500, 30_000], ["sum", "avg"], [False, True]),
    *itertools.product(["transfers"], [2, 500, 5000, 200_000], [""], [False, True]),
]

_TIMEOUT_S = 0.1
_MARGIN = 16
_UNTOUCHED = -7.0
NUMBERS = (
    0,
    1,
    2,
    3,
    4,
    7,
    8,
    9,
    16,
    17,
    8192,
    8193,
    1 << 15,
    1 << 19,
    1 << 31,
    (1 << 32) - 1,
    1 << 63,
    (1 << 64) - 1,
)


def scribble_once(peer, action, index, field, number, bit, _):
    cell, value = peer.cell(index), NUMBERS[number % len(NUMBERS)]
    side = peer.near_side if field % 2 else peer.own_side
    region_id = layout.REFERENCE.unpack_from(peer.body(index))[0]

    def overwrite(memory, offset, size_bytes):
        """With one of the numbers, or with a value near the one that is there."""
        old = int.from_bytes(memory[offset : offset + size_bytes], "little")
        new = (value, old + value, old - value, old ^ 1 << bit // 4)[bit % 4]
        memory[offset : offset + size_bytes] = (new % (1 << 8 * size_bytes)).to_bytes(size_bytes, "little")

    match action % ACTIONS:
        case 0:
            overwrite(cell, layout.STAMP, 4)
        case 1:
            overwrite(cell, layout.HEAD + 4 * (field % 14), 4)
        case 2:
            overwrite(peer.body(index), 8 * (field % 3), 8)
        case 3:
            overwrite(side, layout.CONSUMED, 4)
        case 4:
            overwrite(side, (layout.SLEEP, layout.CPU, layout.HAS_HUNG_UP)[field % 3], 4)
        case 5:  # A cell that the other end writes.
            start = layout.FIRST_CELL + index % layout.CELLS * layout.CELL_BYTES
            overwrite(peer.near_side, start + 4 * (field % 16), 4)
            start = layout.FIRST_BODY + index % layout.CELLS * layout.BODY_BYTES
            overwrite(peer.near_side, start + 4 * (field % 6), 4)
        case 6:  # An old cell is sent again as a later one.
            peer.cell(field)[layout.BUFFER :] = bytes(cell[layout.BUFFER :])
            peer.body(field)[:] = bytes(peer.body(index))
            peer.cell(field)[: layout.HEAD].cast("I")[0] = field % (2 * layout.CELLS) + 1
        case 7:
            peer.send_region_packet(region_id)
        case 8:
            peer.share(region_id, bytes(value % (1 << 20)), is_sealed=field % 4 != 0)
        case 9:  # Descriptors that are not of memory.
            pipe = os.pipe()
            peer.send_region_packet(region_id, (pipe * 2)[: 1 + field % 4])
            for descriptor in pipe:
                os.close(descriptor)
        case 10:
            for _ in range(1 + bit % 4 * 100):
                peer.send_packet(bytes([field]) * (value % 100))
        case 11:
            peer.hang_up()
        case 12:
            overwrite(cell, layout.BUFFER, 4)
        case 13:
            overwrite(peer.buffers, field % 2 * layout.BUFFERS_BYTES // 2 + 8 * index, 8)


def _scribble_until(peer, script, is_over):
    for scribble in itertools.cycle(script):
        if is_over():
            return
        scribble_once(peer, *scribble)
        time.sleep(scribble[-1] * 1e-6)


@contextmanager
def _scribbling_child(peer, script):
    """A process can write even while a call holds the GIL."""
    deadline_s = time.monotonic() + DEADLINE_S
    if not (pid := os.fork()):
        try:
            _scribble_until(peer, script, lambda: time.monotonic() > deadline_s)
        finally:
            os._exit(0)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)


def in_thread(function, *args):
    future = Future()

    def run():
        try:
            future.set_result(function(*args))
        except BaseException as error:
            future.set_exception(error)

    Thread(target=run, daemon=True).start()
    return future


def _framed(count, value, is_shared):
    """An array with a margin at each end."""
    size_bytes = 4 * (count + 2 * _MARGIN)
    memory = (Region.create(size_bytes).as_array() if is_shared else np.empty(size_bytes, np.uint8)).view(np.float32)
    memory[:] = _UNTOUCHED
    memory[_MARGIN:-_MARGIN] = value
    return memory


def _all_reduce(lane, reduction, x, out):
    for _ in range(REPEATS):
        lane.run(Call(Op.ALL_REDUCE, "float32", 4, len(x), reduction), [x, out], None)


def _pass_round(mailbox, rank, x, out):
    for _ in range(REPEATS):
        send = Transfer(True, (rank - 1) % SIZE, 0, "float32", x.nbytes, x.view(np.uint8), None)
        receive = Transfer(False, (rank + 1) % SIZE, 0, "float32", x.nbytes, out.view(np.uint8), None)
        mailbox.post([send, receive])
        wait([send.outcome, receive.outcome])
        assert (send.outcome.result(), receive.outcome.result()) == (send.peer, receive.peer)


def scribbles(data, *, forks=False):
    """Gives each rank's output, or None where a call failed. With `forks`, another process does the scribbling."""
    workload, early_count = data.ljust(2, b"\0")[:2]
    algorithm, count, reduction, is_shared = WORKLOADS[workload % len(WORKLOADS)]
    script = [SCRIBBLE.unpack_from(data, start) for start in range(2, len(data) - 5, SCRIBBLE.size)][:16]
    early, late = script[: early_count % 4], script[early_count % 4 :]
    inputs = [_framed(count, rank + 1, is_shared) for rank in range(SIZE)]
    outputs = [_framed(count, 0, is_shared) for _ in range(SIZE)]
    parts = [(x[_MARGIN:-_MARGIN], out[_MARGIN:-_MARGIN]) for x, out in zip(inputs, outputs, strict=True)]

    with ExitStack() as stack:
        timeout_s = _TIMEOUT_S if script else DEADLINE_S / 2
        rig = stack.enter_context(Rig(SIZE, algorithm=algorithm if reduction else None, timeout_s=timeout_s))
        if reduction:
            lanes = [rig.lane(rank) for rank in range(SIZE)]
            groups, calls = [lane.group for lane in lanes], [(_all_reduce, lane, reduction) for lane in lanes]
        else:
            mailboxes, groups = zip(*map(rig.mailbox, range(SIZE)), strict=True)
            calls = [(_pass_round, mailbox, rank) for rank, mailbox in enumerate(mailboxes)]
        for near, far in ((1, 2), (0, 2), (0, 1)):
            peer = stack.enter_context(RawPeer(groups[near], far))
            groups[near].add(peer.link)
            groups[far].add(peer.honest_link(groups[far], near))

        for scribble in early:
            scribble_once(peer, *scribble)
        if forks:
            stack.enter_context(_scribbling_child(peer, late))
        deadline_s = time.monotonic() + DEADLINE_S
        running = [in_thread(*call, *arrays) for call, arrays in zip(calls, parts, strict=True)]
        if not forks:
            _scribble_until(peer, late, lambda: all(map(Future.done, running)) or time.monotonic() > deadline_s)
        assert not wait(running, max(deadline_s - time.monotonic(), 0)).not_done, "a call has outlasted its timeout"

    assert all(trouble.symptom is not Symptom.INTERRUPT for trouble in rig.troubles), rig.troubles
    for rank, (x, out) in enumerate(zip(inputs, outputs, strict=True)):
        assert np.array_equal(x, _framed(count, rank + 1, False)), "an input was overwritten"
        assert (np.r_[out[:_MARGIN], out[-_MARGIN:]] == _UNTOUCHED).all(), "an output's neighbours were overwritten"
        if not isinstance(running[rank].exception(), HcommError):
            running[rank].result()
    return [None if future.exception() else out for future, (_, out) in zip(running, parts, strict=True)]


SEEDS = {
    scribbles: [
        bytes([workload, workload % 2]) + SCRIBBLE.pack(workload, workload // ACTIONS, 10, workload, 0, 50)
        for workload in range(len(WORKLOADS))
    ]
}
