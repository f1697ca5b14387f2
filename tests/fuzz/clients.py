"""Targets in which a client misuses its ring to a separate daemon, and then hangs up.

An input is a series of steps. Each byte of a step picks the value of one field, so a changed byte leaves a request well
formed but for that field. The client's communicator may fail. But the server must return, must raise nothing, and must
write nowhere but to the outputs that were requested.
"""

from contextlib import ExitStack

import numpy as np

from fuzz.raw_client import (
    FOR_EVER_NS,
    KNOWN_CALLS,
    REGION_BYTES,
    REGION_ID,
    CollectiveClient,
    Kind,
    TransferClient,
    Verb,
    nothing_swallowed,
)
from fuzz.rig import RawPeer, Rig
from fuzz.scribbling import ACTIONS, scribble_once
from hcomm_proto.collective.parts import Transfer
from hcomm_proto.limits import EAGER_BYTES_MAX, PIECE_BYTES
from hcomm_proto.ops import Op
from hcomm_proto.v1 import common_pb2
from hcomm_service.engine.context import Symptom
from hcomm_service.frontend.errors import BadClientError, ClientGoneError

STEPS_MAX = 24
LARGE_BYTES = 70_000

_TIMEOUT_S = 0.03
_MARGIN_BYTES = 64
_PART_STRIDE_BYTES = 40_000
# The actions of `scribble_once` that change the client's own cells.
_FORGING_ACTIONS = (0, 1, 2, 6, 12)

# The first value of each field is the usual one.
_COMMON_FIELDS = {
    "timeout_ns": (0, 1, 10**6, FOR_EVER_NS, FOR_EVER_NS + 1, -1),
    "region_id": (REGION_ID, 0, 2, 2**64 - 1),
    "offset": (0, 1, 80_000, *(REGION_BYTES - n for n in (LARGE_BYTES, LARGE_BYTES - 1, 1000, 999, 0, -1)), 2**64 - 8),
    # A hasty client does not wait for the server, and a deaf one reads no replies.
    "manner": ("calm", "hasty", "deaf"),
    # Whether rank 1 makes the matching call.
    "is_matched": (True, True, True, False),
}
COLLECTIVE_FIELDS = {
    "action": (*Verb, Verb.RUN_STAGED, Verb.RUN_IN_PLACE, Verb.NEXT_SEGMENT, 0, "scribble", "hang up"),
    "op": (*Op, "nonsense"),
    "count": (1000, 0, 1, 30_000, 300_000, 2**31, 2**62, 2**64 - 1),
    "dtype": (("uint8", 1), ("float32", 4), ("uint8", 0), ("O", 2**32 - 1)),
    "root": (0, 1, 2),
    "counts": ((), (1, 0), (0, 3), (1,), (2**63, 1)),
    "slot": (0, 1, KNOWN_CALLS - 1, KNOWN_CALLS, 2**32 - 1),
    "note_bytes": (None, 0, 1, 12, 8192, 8193, 2**64 - 1),
    # The one that `region_id` and `offset` apply to.
    "part": (0, 1, 2, 3),
    **_COMMON_FIELDS,
}
TRANSFER_FIELDS = {
    "action": (*Kind, Kind.SEND, Kind.RECEIVE, Kind.PIECE, 0, "scribble", "hang up"),
    "number": (0, 1, 2, 2**32 - 1),
    "size": (8, 0, 1000, EAGER_BYTES_MAX, EAGER_BYTES_MAX + 1, LARGE_BYTES, 2 * LARGE_BYTES, 2**22, 2**64 - 1),
    "payload_bytes": (None, 0, 1, 24, 8192, LARGE_BYTES, LARGE_BYTES + 1, PIECE_BYTES + 1, 2**32 - 1),
    "peer": (1, 0, -1, 2, 2**32 - 2),
    "tag": (0, 1, -1),
    "purpose": (0, 1, 2, 3, 4, *(flags << 8 for flags in (1, 2, 3, 4, 8, 12))),
    **_COMMON_FIELDS,
}


def step(fields, action, **values):
    """The bytes of a step that has those values."""
    values["action"] = action
    return bytes(choices.index(values.get(name, choices[0])) for name, choices in fields.items())


def _play(fields, data, rig, clients, act):
    """Gives what the servers complained of."""
    is_patient = False
    try:
        for start in range(0, len(data) - len(fields) + 1, len(fields))[:STEPS_MAX]:
            picks = data[start : start + len(fields)]
            values = {name: each[pick % len(each)] for (name, each), pick in zip(fields.items(), picks, strict=True)}
            action, manner = values.pop("action"), values.pop("manner")
            if action == "hang up":
                clients[0].hang_up()
            elif action == "scribble":
                clients[0].is_forging |= picks[1] % ACTIONS in _FORGING_ACTIONS
                scribble_once(clients[0], *picks[1:7])
            else:
                is_patient |= values["timeout_ns"] == FOR_EVER_NS
                act(action, **values)
            for client in clients:
                if manner != "hasty":
                    client.settle()
                if manner != "deaf":
                    client.read_replies()
    finally:
        for client in clients:
            client.hang_up()
    # A call with an endless timeout is rightly waited for, until the control plane sees that the client has gone.
    if is_patient or any(client.is_forging for client in clients):
        rig.fail()
    for client in clients:
        client.await_server()
    complaints = [trouble.detail for trouble in rig.troubles if trouble.symptom is Symptom.INTERRUPT]
    expected = repr(ClientGoneError()), repr(BadClientError(""))
    assert all(each.startswith(expected) for each in complaints), f"the engine raised an exception: {complaints}"
    return complaints


def join(stack, near_group, far_group):
    """Links rank 0 to rank 1."""
    peer = stack.enter_context(RawPeer(near_group))
    near_group.add(peer.link)
    far_group.add(peer.honest_link(far_group, 0))


def collective_client(data, *, timeout_s=_TIMEOUT_S):
    """Both ranks have such a client, so that calls match. Gives the complaints, and the replies to rank 0."""

    def act(verb, op, count, dtype, root, counts, part, region_id, offset, is_matched, **request):
        names = ("send_counts", "recv_counts") if op == Op.ALL_TO_ALL else ("counts",)
        call = common_pb2.Call(op=op, dtype=dtype[0], item_bytes=dtype[1], count=count, reduction="sum", root=root)
        call.MergeFrom(common_pb2.Call(**dict.fromkeys(names, counts)))
        note = b"" if verb == Verb.NEXT_SEGMENT or request["note_bytes"] == 0 else call.SerializeToString()
        places = [(REGION_ID, index * _PART_STRIDE_BYTES) for index in range(4)]
        places[part] = region_id, offset
        for client in clients[: 1 + is_matched]:
            client.request(verb, note, places=places, **request)

    with nothing_swallowed(), ExitStack() as stack:
        rig = stack.enter_context(Rig(2, algorithm=None, timeout_s=timeout_s))
        clients = [stack.enter_context(CollectiveClient(rig, rank)) for rank in range(2)]
        join(stack, *(client.lane.group for client in clients))
        complaints = _play(COLLECTIVE_FIELDS, data, rig, clients, act)
    for client in clients:
        client.check_memory()
    return complaints, clients[0].read_replies()


def transfer_client(data, *, timeout_s=_TIMEOUT_S):
    """Rank 1 is honest. Gives the complaints, and the replies."""
    framed = []

    def act(kind, number, size, payload_bytes, timeout_ns, region_id, offset, is_matched, **request):
        if kind == Kind.OPTIONS and payload_bytes is None:
            client.options(timeout_ns, (region_id, offset))
            return
        if is_matched and kind in (Kind.SEND, Kind.RECEIVE) and request["peer"] and size <= 2 * LARGE_BYTES:
            framed.append(np.zeros(size + 2 * _MARGIN_BYTES, np.uint8))
            part = framed[-1][_MARGIN_BYTES:-_MARGIN_BYTES]
            honest.post([Transfer(kind == Kind.RECEIVE, 0, request["tag"], "uint8", size, part, None)])
        if payload_bytes is None:
            is_small_send = kind == Kind.SEND and size <= EAGER_BYTES_MAX
            payload_bytes = min(size, PIECE_BYTES) if is_small_send or kind == Kind.PIECE else 0
        client.request(kind, number, size, payload_bytes=payload_bytes, source=(region_id, offset), **request)

    with nothing_swallowed(), ExitStack() as stack:
        rig = stack.enter_context(Rig(2, timeout_s=timeout_s))
        (mailbox, group), (honest, honest_group) = rig.mailbox(0), rig.mailbox(1)
        join(stack, group, honest_group)
        client = stack.enter_context(TransferClient(mailbox))
        complaints = _play(TRANSFER_FIELDS, data, rig, [client], act)
    client.check_memory()
    for each in framed:
        assert not each[:_MARGIN_BYTES].any() and not each[-_MARGIN_BYTES:].any(), "a peer's memory was overwritten"
    return complaints, client.read_replies()


def _scribbles(fields, before, after):
    start = step(fields, "scribble")[:1]
    scribbles = (bytes([action, 1, action, 15, 0]).ljust(len(fields) - 1, b"\0") for action in range(ACTIONS))
    return [before + start + scribble + after for scribble in scribbles]


def _collective_seeds():
    def ask(action, **values):
        return step(COLLECTIVE_FIELDS, action, **values)

    staged, in_place, more = Verb.RUN_STAGED, Verb.RUN_IN_PLACE, ask(Verb.NEXT_SEGMENT)
    return [
        *(ask(staged, op=op) + ask(in_place, op=op, count=30_000, slot=1) + ask(in_place, note_bytes=0) for op in Op),
        ask(staged, count=300_000) + 2 * more,
        ask(staged, op=Op.ALL_TO_ALL, count=300_000, manner="hasty") + 4 * more,
        ask(staged, count=2**62) + more + ask("hang up"),
        ask(in_place, op=Op.ALL_GATHER, counts=(0, 3)),
        *(ask(in_place, part=1, offset=REGION_BYTES - left) for left in (1000, 999)),
        ask(in_place, region_id=2) + ask(Verb.REFUSE) + ask(staged, root=2) + more + ask(staged),
        ask(staged, timeout_ns=FOR_EVER_NS, is_matched=False),
        20 * ask(staged, manner="deaf"),
        *_scribbles(COLLECTIVE_FIELDS, ask(in_place) + ask(in_place), ask(in_place, count=30_000)),
    ]


def _transfer_seeds():
    def ask(action, **values):
        return step(TRANSFER_FIELDS, action, **values)

    send, receive, piece = (ask(kind, size=LARGE_BYTES) for kind in (Kind.SEND, Kind.RECEIVE, Kind.PIECE))
    placed, sync = ask(Kind.OPTIONS, offset=80_000), ask(Kind.SYNC, size=0)
    return [
        ask(Kind.SEND) + ask(Kind.RECEIVE, number=1, peer=-1) + ask(Kind.SEND, size=EAGER_BYTES_MAX) + sync,
        placed + send + placed + receive + sync,
        *(ask(Kind.OPTIONS, offset=REGION_BYTES - left) + receive + sync for left in (LARGE_BYTES, LARGE_BYTES - 1)),
        ask(Kind.OPTIONS, region_id=2) + send + sync,
        ask(Kind.SEND, size=2 * LARGE_BYTES) + sync + piece + piece + receive + sync,
        ask(Kind.SEND, size=LARGE_BYTES, peer=0) + ask(Kind.RECEIVE, number=1, size=LARGE_BYTES, peer=0) + piece + sync,
        send + sync + ask(Kind.PIECE, payload_bytes=LARGE_BYTES + 1),
        send + sync + ask(Kind.PIECE, size=1000) + ask("hang up"),
        piece + sync,
        # A receiver that takes nothing makes the server put pieces aside, until one comes that it has not asked for.
        ask(Kind.SEND, size=2**22, peer=0)
        + ask(Kind.RECEIVE, number=1, size=2**22, peer=0)
        + 20 * ask(Kind.PIECE, size=2 * LARGE_BYTES, manner="deaf"),
        ask(Kind.OPTIONS, timeout_ns=FOR_EVER_NS) + ask(Kind.RECEIVE, purpose=2, is_matched=False),
        20 * ask(Kind.RECEIVE, size=LARGE_BYTES, manner="deaf"),
        *_scribbles(TRANSFER_FIELDS, placed + receive + send, piece + placed + receive),
    ]


SEEDS = {collective_client: _collective_seeds(), transfer_client: _transfer_seeds()}
