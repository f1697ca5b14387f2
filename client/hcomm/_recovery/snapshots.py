"""Writing and reading snapshots. v1/snapshot.proto has the format."""

import hashlib
from typing import Any

from google.protobuf.message import DecodeError

from hcomm._ops.arrays import checked_integer
from hcomm._state import process
from hcomm._state.state import CommunicatorState
from hcomm_proto.errors import InvalidArgumentError, NotSupportedError
from hcomm_proto.topology.model import TABLE_BYTES_MAX
from hcomm_proto.v1.snapshot_pb2 import SavedCommunicator, Snapshot, SnapshotBody

VERSION = 1


def take(world: CommunicatorState, step: Any) -> bytes:
    world.queue.check_open()
    if not -(1 << 63) <= checked_integer(step, "step") < 1 << 63:
        raise InvalidArgumentError(f"step={step} must fit in 64 bits, signed")
    if not world.is_world:
        raise NotSupportedError(
            f"{world.name} is a sub-communicator; take the snapshot of its world, which includes it"
        )
    origin = world.origin
    body = SnapshotBody(
        step=int(step), rank_table=world.rank_table.to_json(), table_is_given=bool(origin.table), world=_saved(world)
    )
    world_ranks = {member: rank for rank, member in enumerate(origin.members)}
    for sub in process.of_same_world(world):
        # One that lost a member, or has one of its own, could not be made again from the world.
        if not sub.is_world and world_ranks.keys() >= set(sub.origin.members):
            body.subs.append(_saved(sub))
            body.subs[-1].world_ranks.extend(world_ranks[member] for member in sub.origin.members)
    return wrap(VERSION, body.SerializeToString(deterministic=True))


def wrap(version: int, body: bytes) -> bytes:
    """Puts a serialised body in its envelope, with a checksum."""
    checksum = hashlib.sha256(version.to_bytes(4) + body).digest()
    return Snapshot(version=version, body=body, checksum=checksum).SerializeToString()


def read(snapshot: Any) -> SnapshotBody:
    """Checks a snapshot's envelope, and gives its body."""
    if not isinstance(snapshot, bytes | bytearray | memoryview):
        raise InvalidArgumentError(
            f"snapshot must be the bytes that comm.snapshot gave, not {type(snapshot).__name__}; "
            "for a file, pass Path(...).read_bytes()"
        )
    if (size_bytes := memoryview(snapshot).nbytes) > TABLE_BYTES_MAX:
        raise InvalidArgumentError(
            f"the snapshot is over the limit of {TABLE_BYTES_MAX >> 20} MiB; is it the right file?"
        )
    advice = "use another copy, saved and read as binary, or an earlier snapshot"
    try:
        envelope = Snapshot.FromString(encoded := bytes(snapshot))
        if not envelope.checksum:
            raise DecodeError
        if wrap(envelope.version, envelope.body) != encoded:
            raise InvalidArgumentError(f"the snapshot is damaged: its checksum does not match; {advice}")
        if envelope.version != VERSION:
            raise NotSupportedError(
                f"the snapshot has version {envelope.version}, and this release reads version {VERSION}; "
                "it is from a newer hcomm, so upgrade"
            )
        return SnapshotBody.FromString(envelope.body)
    except DecodeError:
        raise InvalidArgumentError(
            f"these {size_bytes} bytes are cut off or damaged, or are no snapshot at all; {advice}"
        ) from None


def _saved(state: CommunicatorState) -> SavedCommunicator:
    config, past = state.settings.to_proto(), state.session.standing().past
    config.name, config.requires_tls = state.name, False
    return SavedCommunicator(
        config=config,
        rank=state.place.rank,
        epoch=past.epoch,
        completed=past.completed,
        rank_in_parent=state.origin.rank_in_parent,
    )
