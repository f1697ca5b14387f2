"""hcomm for asyncio. Operations are queued when they are called, and give a `Work` to await."""

import os
from collections.abc import Mapping

from hcomm._init import api, rejoining
from hcomm._streams.work import Work, in_thread
from hcomm.aio._communicator import Communicator, joining
from hcomm.aio._joining import Joining
from hcomm_proto.config.settings import Config
from hcomm_proto.root_info import RootInfo
from hcomm_proto.topology.table import RankTable

__all__ = [
    "Communicator",
    "attach",
    "comm_init_all",
    "comm_init_cluster_info",
    "comm_init_root_info",
    "get_root_info",
    "init",
    "join",
    "recover",
]

Communicator.__module__ = __name__  # It prints under the name that users import it by.


def get_root_info(config: Config | None = None) -> Work[RootInfo]:
    """Opens a rendezvous, at which the ranks of one communicator find each other.

    `hcomm.get_root_info` has the details and the errors.

    Args:
        config: Settings. Those that it leaves out come from the environment, or are the defaults.

    Returns:
        A `Work` to await, which gives the root info.
    """
    return Work(in_thread(lambda: api.get_root_info(config)))


def comm_init_root_info(
    n_ranks: int, root_info: RootInfo | str, rank: int, config: Config | None = None
) -> Joining[Communicator]:
    """Joins a communicator at a rendezvous.

    `hcomm.comm_init_root_info` has the details and the errors.

    Args:
        n_ranks: The number of ranks.
        root_info: What `get_root_info` gave, or its `str`. It may also be a fixed `HOST:PORT` on rank 0's host, and the
            config's `token` is then the secret.
        rank: This rank, from 0 to `n_ranks - 1`.
        config: Settings. Those that it leaves out come from the environment, or are the defaults.

    Returns:
        A join that has begun. Await it, or use it in `async with`, to get the `aio.Communicator`.
    """
    return joining(lambda: api.comm_init_root_info(n_ranks, root_info, rank, config))


def comm_init_cluster_info(
    table: RankTable | str | os.PathLike[str], rank: int, config: Config | None = None
) -> Joining[Communicator]:
    """Joins the communicator that an HCCL rank table describes.

    `hcomm.comm_init_cluster_info` has the details and the errors.

    Args:
        table: The table, or the path of its file. A file that is not yet completed is waited for.
        rank: This rank.
        config: Settings. Those that it leaves out come from the environment, or are the defaults.

    Returns:
        A join that has begun. Await it, or use it in `async with`, to get the `aio.Communicator`.
    """
    return joining(lambda: api.comm_init_cluster_info(table, rank, config))


def comm_init_all(n_ranks: int, config: Config | None = None) -> Work[list[Communicator]]:
    """Makes all the ranks of one communicator in this process, for its threads to use.

    `hcomm.comm_init_all` has the details and the errors.

    Args:
        n_ranks: The number of ranks.
        config: Settings. Those that it leaves out come from the environment, or are the defaults.

    Returns:
        A `Work` to await, which gives an `aio.Communicator` for each rank.
    """
    return Work(in_thread(lambda: [Communicator(each) for each in api.comm_init_all(n_ranks, config)]))


def init(
    config: Config | None = None,
    *,
    rank: int | None = None,
    size: int | None = None,
    root: RootInfo | str | None = None,
) -> Joining[Communicator]:
    """Joins the job that this process was launched in.

    `hcomm.init` has the details and the errors.

    Args:
        config: Settings. Those that it leaves out come from the environment, or are the defaults.
        rank: This rank.
        size: The number of ranks.
        root: Where the ranks find each other: root info, or `HOST:PORT` on rank 0's host.

    Returns:
        A join that has begun. Await it, or use it in `async with`, to get the `aio.Communicator`.
    """
    return joining(lambda: api.init(config, rank=rank, size=size, root=root))


def join(root_info: RootInfo | str, config: Config | None = None) -> Joining[Communicator]:
    """Joins a running communicator as a new rank, once its members call `grow`.

    `hcomm.join` has the details and the errors.

    Args:
        root_info: A member's `Communicator.root_info`, or its `str`.
        config: Settings. They need the members' `algorithm`, `strict`, `buffer_size` and `tls`.

    Returns:
        A join that has begun. Await it, or use it in `async with`, to get the `aio.Communicator`.
    """
    return joining(lambda: rejoining.join(root_info, config))


def attach(name: str, config: Config | None = None, *, rank: int | None = None) -> Joining[Communicator]:
    """Takes the place of a client that died between calls. Other ranks see only a delay.

    `hcomm.attach` has the details and the errors.

    Args:
        name: The communicator's name. Attach to each sub-communicator by its own.
        config: Settings, which must name the same daemon.
        rank: The rank to take over. It is needed only if the daemon keeps several.

    Returns:
        A join that has begun. Await it, or use it in `async with`, to get the `aio.Communicator`.
    """
    return joining(lambda: rejoining.attach(name, config, rank=rank))


def recover(
    snapshot: bytes,
    config: Config | None = None,
    *,
    root: RootInfo | str | None = None,
    changes: Mapping[int, str] | str | os.PathLike[str] | None = None,
) -> Work[tuple[Communicator, int]]:
    """Rebuilds a job from its snapshots, in new processes. Every rank calls it.

    `hcomm.recover` has the details and the errors.

    Args:
        snapshot: What `Communicator.snapshot` gave on this rank.
        config: Settings that override the saved ones. `token` and `tls` are not saved, so give them again.
        root: Where the ranks find each other. By default `HCOMM_ROOT`, or else rank 0's saved address.
        changes: New addresses, the same on every rank: a mapping such as `{0: "node7:16666"}`, or the path of an HCCL
            change file.

    Returns:
        A `Work` to await, which gives the world's `aio.Communicator` and the saved step.
    """

    def recover_and_wrap() -> tuple[Communicator, int]:
        comm, step = rejoining.recover(snapshot, config, root=root, changes=changes)
        return Communicator(comm), step

    return Work(in_thread(recover_and_wrap))
