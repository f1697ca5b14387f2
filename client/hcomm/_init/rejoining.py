"""The ways into a job that is already under way."""

import hashlib
import os
import re
from collections.abc import Iterable, Mapping
from functools import partial

from hcomm._communicator import Communicator, state_of
from hcomm._init import api, launchers
from hcomm._ops.arrays import checked_rank
from hcomm._recovery import snapshots
from hcomm._remote import RemoteDaemon
from hcomm._state import process, tables
from hcomm._state.origin import Origin
from hcomm._streams.work import in_thread
from hcomm_proto import root_info as roots
from hcomm_proto.config.settings import Config, Settings, checked_name, config_from_proto
from hcomm_proto.errors import InvalidArgumentError
from hcomm_proto.limits import RANKS_MAX
from hcomm_proto.root_info import RootInfo
from hcomm_proto.topology.changes import changed
from hcomm_proto.topology.table import RankTable
from hcomm_proto.v1.rendezvous_pb2 import Past
from hcomm_proto.v1.snapshot_pb2 import SavedCommunicator, SnapshotBody

_GENERATED_NAME = re.compile("comm-[0-9a-f]{8}")


def join(root_info: RootInfo | str, config: Config | None = None) -> Communicator:
    """Waits until the members of a running communicator admit this process with `grow`. Pass its `root_info`."""
    settings = Settings.resolve(config)
    session = process.backend(settings).join_running(roots.find_root(root_info, settings.token, ""), settings)
    return Communicator(session, settings, Origin.of_world(session.size, None))


def attach(name: str, config: Config | None = None, *, rank: int | None = None) -> Communicator:
    """Takes the place of a client that died between calls, which its separate daemon keeps for `reattach_timeout`."""
    settings = Settings.resolve(config)
    if not settings.daemon:
        raise InvalidArgumentError(
            "attach needs the separate daemon that the last client used; set HCOMM_DAEMON, or Config(daemon=...)"
        )
    daemon = process.backend(settings)
    assert isinstance(daemon, RemoteDaemon)
    session = daemon.attach(checked_name(name, "name"), None if rank is None else checked_rank(rank, "rank", RANKS_MAX))
    origin = Origin.from_proto(session.client_state, session.size)
    return Communicator(session, settings.updated(config_from_proto(session.config)), origin)


def recover(
    snapshot: bytes,
    config: Config | None = None,
    *,
    root: RootInfo | str | None = None,
    changes: Mapping[int, str] | str | os.PathLike[str] | None = None,
) -> tuple[Communicator, int]:
    """Every rank passes its own snapshot, and gets the world and the step. Sub-communicators have their old names."""
    body = snapshots.read(snapshot)
    settings = Settings.resolve(config, saved=config_from_proto(body.world.config))
    table = changed(RankTable.parse(body.rank_table), {} if changes is None else changes)
    for saved in body.subs:
        process.check_name_is_free(saved.config.name, saved.rank)
    where = root or launchers.own_root() or tables.root_address(table, settings)
    world = api.join(
        roots.find_root(where, settings.token, launchers.own_run_id()),
        body.world.rank,
        table.size,
        settings,
        table if body.table_is_given else None,
        _past(body.world, body, map(_digest, body.subs)),
    )
    pasts = state_of(world).session.previous
    # One that some member had destroyed already is over for all.
    subs = [saved for saved in body.subs if all(_digest(saved) in pasts[rank].subs for rank in saved.world_ranks)]
    try:
        _recover_subs(world, subs, body)
    except BaseException as error:
        for state in process.of_same_world(state_of(world)):
            state.abort(f"it could not recover a sub-communicator: {error!r}", cause=error)
        raise
    return world, body.step


def _recover_subs(world: Communicator, subs: list[SavedCommunicator], body: SnapshotBody) -> None:
    """They meet all at once, since ranks may have made them in different orders."""
    settings = [_sub_settings(world, saved, body) for saved in subs]
    joins = [
        in_thread(partial(state_of(world).session.create_sub, list(saved.world_ranks), own, _past(saved, body)))
        for saved, own in zip(subs, settings, strict=True)
    ]
    # In the order that they were made in, which is all that tells unnamed ones with the same ranks apart.
    for saved, own, joining in zip(subs, settings, joins, strict=True):
        if not joining.exception():
            origin = state_of(world).origin.of_sub(saved.world_ranks, world.rank_table, saved.rank_in_parent)
            sub = Communicator(joining.result(), own, origin)
            state_of(sub).recovered_as = (sub.name, "") if _GENERATED_NAME.fullmatch(sub.name) else (sub.name,)
    for joining in joins:
        joining.result()


def _sub_settings(world: Communicator, saved: SavedCommunicator, body: SnapshotBody) -> Settings:
    """What it had inherited from the world, it inherits again."""
    own, inherited = (vars(config_from_proto(each.config)) for each in (saved, body.world))
    differing = {name: value for name, value in own.items() if value != inherited[name] or name == "name"}
    return state_of(world).settings.updated(Config(**differing))


def _past(saved: SavedCommunicator, body: SnapshotBody, subs: Iterable[int] = ()) -> Past:
    return Past(rank=saved.rank, epoch=saved.epoch, completed=saved.completed, step=body.step, subs=subs)


def _digest(sub: SavedCommunicator) -> int:
    return int.from_bytes(hashlib.blake2b(ascii((sub.config.name, *sub.world_ranks)).encode(), digest_size=8).digest())
