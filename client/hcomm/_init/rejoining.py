"""The functions that join a job that has already begun: `join`, `attach` and `recover`."""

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
from hcomm_proto.resources import reporting_shortage
from hcomm_proto.root_info import RootInfo
from hcomm_proto.topology.changes import changed
from hcomm_proto.topology.table import RankTable
from hcomm_proto.v1.rendezvous_pb2 import Past
from hcomm_proto.v1.snapshot_pb2 import SavedCommunicator, SnapshotBody

_GENERATED_NAME = re.compile("comm-[0-9a-f]{8}")


def join(root_info: RootInfo | str, config: Config | None = None) -> Communicator:
    """Joins a running communicator as a new rank, once its members call `grow`.

    Args:
        root_info: A member's `Communicator.root_info`, or its `str`.
        config: Settings. They need the members' `algorithm`, `strict`, `buffer_size` and `tls`.

    Returns:
        This rank's communicator. New ranks come last.

    Raises:
        CommTimeoutError: It was not admitted within `connect_timeout`.
        ConnectError: No member can be reached.
        MismatchError: Its settings differ from the members'.
    """
    settings = Settings.resolve(config)
    session = process.backend(settings).join_running(roots.find_root(root_info, settings.token, ""), settings)
    return Communicator(session, settings, Origin.of_world(session.size, None))


def attach(name: str, config: Config | None = None, *, rank: int | None = None) -> Communicator:
    """Takes the place of a client that died between calls. Other ranks see only a delay.

    The client must have used a separate daemon, which keeps its place for `reattach_timeout`.

    Args:
        name: The communicator's name. Attach to each sub-communicator by its own.
        config: Settings, which must name the same daemon.
        rank: The rank to take over. It is needed only if the daemon keeps several.

    Returns:
        The communicator, ready for the next call.

    Raises:
        NotFoundError: The daemon keeps no such place.
        InvalidArgumentError: No separate daemon is set.
    """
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
    """Rebuilds a job from its snapshots, in new processes. Every rank calls it.

    Sub-communicators come back under their names: get them from `get_comm_handle_by_group`, or ask `create_sub_comm` or
    `split` for the same ranks and name.

    Args:
        snapshot: What `Communicator.snapshot` gave on this rank.
        config: Settings that override the saved ones. `token` and `tls` are not saved, so give them again.
        root: Where the ranks find each other. By default `HCOMM_ROOT`, or else rank 0's saved address.
        changes: New addresses, the same on every rank: a mapping such as `{0: "node7:16666"}`, or the path of an HCCL
            change file.

    Returns:
        The world communicator, and the step that was saved.

    Raises:
        InvalidArgumentError: The snapshot is damaged, or `changes` is not valid.
        NotSupportedError: The snapshot is from a newer hcomm.
        MismatchError: Ranks brought different steps.
        CommTimeoutError: Ranks did not come within `connect_timeout`.
    """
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
        with reporting_shortage(world.rank):
            _recover_subs(world, subs, body)
    except BaseException as error:
        for state in process.of_same_world(state_of(world)):
            state.abort(f"it could not recover a sub-communicator: {error!r}", cause=error)
        raise
    return world, body.step


def _recover_subs(world: Communicator, subs: list[SavedCommunicator], body: SnapshotBody) -> None:
    """Joins all the sub-communicators at the same time, since ranks may have made them in different orders."""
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
    """A sub-communicator's saved settings, with the world's new values wherever it had inherited the old ones."""
    own, inherited = (vars(config_from_proto(each.config)) for each in (saved, body.world))
    differing = {name: value for name, value in own.items() if value != inherited[name] or name == "name"}
    return state_of(world).settings.updated(Config(**differing))


def _past(saved: SavedCommunicator, body: SnapshotBody, subs: Iterable[int] = ()) -> Past:
    return Past(rank=saved.rank, epoch=saved.epoch, completed=saved.completed, step=body.step, subs=subs)


def _digest(sub: SavedCommunicator) -> int:
    return int.from_bytes(hashlib.blake2b(ascii((sub.config.name, *sub.world_ranks)).encode(), digest_size=8).digest())
