"""The functions that join and leave a communicator, or look one up. Most are named as in HCCL."""

import concurrent.futures
import functools
import itertools
import os
import threading

from hcomm._communicator import Communicator, handle_of, state_of
from hcomm._init import launchers
from hcomm._one_sided.tiling import Tiling, TilingContext
from hcomm._ops.arrays import checked_integer
from hcomm._state import process, tables
from hcomm._state.origin import Origin
from hcomm._streams.stream import Stream
from hcomm_proto import root_info as roots
from hcomm_proto.config.settings import Config, Settings
from hcomm_proto.errors import InvalidArgumentError, ResourceError
from hcomm_proto.limits import check_place
from hcomm_proto.resources import reporting_shortage
from hcomm_proto.root_info import Root, RootInfo
from hcomm_proto.topology.graph import CUSTOM
from hcomm_proto.topology.table import RankTable
from hcomm_proto.v1.rendezvous_pb2 import Past

_store_joins = itertools.count()


def get_root_info(config: Config | None = None) -> RootInfo:
    """Opens a rendezvous, at which the ranks of one communicator find each other.

    The daemon that opens it must live until all have joined, but need not hold a rank.

    Args:
        config: Settings. Those that it leaves out come from the environment, or are the defaults.

    Returns:
        The root info, to pass to `comm_init_root_info` on every rank, as it is or as its `str`. It holds the job's
        secret.

    Raises:
        ConnectError: The port is in use, or no daemon answers.
    """
    settings = Settings.resolve(config)
    return RootInfo(roots.encode(process.backend(settings).get_root_info(settings)))


def comm_init_root_info(
    n_ranks: int, root_info: RootInfo | str, rank: int, config: Config | None = None
) -> Communicator:
    """Joins a communicator at a rendezvous.

    Args:
        n_ranks: The number of ranks.
        root_info: What `get_root_info` gave, or its `str`. It may also be a fixed `HOST:PORT` on rank 0's host, and the
            config's `token` is then the secret.
        rank: This rank, from 0 to `n_ranks - 1`.
        config: Settings. Those that it leaves out come from the environment, or are the defaults.

    Returns:
        This rank's communicator, once all ranks have joined.

    Raises:
        InvalidArgumentError: An argument or a setting is wrong, or the rank is taken.
        CommTimeoutError: Ranks did not come within `connect_timeout`.
        MismatchError: Ranks differ in the size, or in settings that they must share.
        ConnectError: The rendezvous or the daemon cannot be reached.
        AuthError: A secret or a token is missing or wrong.
    """
    settings = Settings.resolve(config)
    return join(roots.find_root(root_info, settings.token, launchers.own_run_id()), rank, n_ranks, settings)


def init(
    config: Config | None = None,
    *,
    rank: int | None = None,
    size: int | None = None,
    root: RootInfo | str | None = None,
) -> Communicator:
    """Joins the job that this process was launched in.

    An argument that is left out comes from `HCOMM_RANK`, `HCOMM_SIZE` or `HCOMM_ROOT`, or else from torchrun, MPI,
    Slurm, a Kubernetes Indexed Job or `RANK_TABLE_FILE`. With none of those, the job has one rank.

    Args:
        config: Settings. Those that it leaves out come from the environment, or are the defaults.
        rank: This rank.
        size: The number of ranks.
        root: Where the ranks find each other: root info, or `HOST:PORT` on rank 0's host.

    Returns:
        This rank's communicator, once all ranks have joined.

    Raises:
        InvalidArgumentError: An argument or a setting is wrong, or the rank is taken.
        CommTimeoutError: Ranks did not come within `connect_timeout`.
        MismatchError: Ranks differ in the size, or in settings that they must share.
        ConnectError: The rendezvous or the daemon cannot be reached.
        AuthError: A secret or a token is missing or wrong.
    """
    settings = Settings.resolve(config)
    launch = launchers.find(rank, size, root)
    if isinstance(launch, launchers.TableLaunch):
        return _join_table(launch, settings)
    if launch.root is None:
        check_place(launch.rank, launch.size)
        return join(process.backend(settings).get_root_info(settings), launch.rank, launch.size, settings)
    if isinstance(launch.root, launchers.Store):
        check_place(launch.rank, launch.size)
        from hcomm._init import torch_store  # torchrun started us, so torch is there.

        join_at = functools.partial(join, rank=launch.rank, size=launch.size, settings=settings)
        store, key = torch_store.connect(launch.root.address, settings), f"hcomm/init/{next(_store_joins)}"
        return torch_store.join(store, key, launch.rank, launch.root.root_host, settings, join_at)
    return join(roots.find_root(launch.root, settings.token, launch.run_id), launch.rank, launch.size, settings)


def comm_init_cluster_info(
    table: RankTable | str | os.PathLike[str], rank: int, config: Config | None = None
) -> Communicator:
    """Joins the communicator that an HCCL rank table describes.

    Args:
        table: The table, or the path of its file. A file that is not yet completed is waited for.
        rank: This rank.
        config: Settings. Those that it leaves out come from the environment, or are the defaults.

    Returns:
        This rank's communicator, once all ranks have joined.

    Raises:
        InvalidArgumentError: An argument or a setting is wrong, or the rank is taken.
        CommTimeoutError: Ranks did not come within `connect_timeout`.
        MismatchError: Ranks differ in the size, or in settings that they must share.
        ConnectError: The rendezvous or the daemon cannot be reached.
        AuthError: A secret or a token is missing or wrong.
    """
    return _join_table(launchers.TableLaunch(table, rank, None, launchers.own_root()), Settings.resolve(config))


def comm_init_all(n_ranks: int, config: Config | None = None) -> list[Communicator]:
    """Makes all the ranks of one communicator in this process, for its threads to use.

    Args:
        n_ranks: The number of ranks.
        config: Settings. Those that it leaves out come from the environment, or are the defaults.

    Returns:
        A communicator for each rank, in order.

    Raises:
        InvalidArgumentError: `n_ranks` is out of range, or the name is in use.
    """
    settings, size = Settings.resolve(config), checked_integer(n_ranks, "n_ranks")
    check_place(0, size)
    for rank in range(size):
        process.check_name_is_free(settings.name, rank)
    root = process.backend(settings).get_root_info(settings)
    all_started = threading.Barrier(size)

    def join_as(rank: int) -> Communicator:
        all_started.wait()  # If a thread cannot be started, no rank must be left waiting for it at the rendezvous.
        return join(root, rank, size, settings)

    with reporting_shortage(None), concurrent.futures.ThreadPoolExecutor(size) as pool:
        try:
            joins = [pool.submit(join_as, rank) for rank in range(size)]
        except BaseException:
            all_started.abort()
            raise
    if any(each.exception() for each in joins):
        for each in joins:
            if not each.exception():
                each.result().abort("another rank could not join")
        for each in joins:
            if isinstance(error := each.exception(), ResourceError):  # The other ranks' errors follow from it.
                raise error
    return [each.result() for each in joins]


def comm_destroy(comm: Communicator) -> None:
    """Finishes queued work and leaves, as `Communicator.destroy` does.

    Args:
        comm: The communicator.

    Raises:
        InvalidArgumentError: `comm` is not a communicator.
    """
    _checked_communicator(comm).destroy()


def get_comm_name(comm: Communicator) -> str:
    """Gives a communicator's name, as `Communicator.name` does.

    Args:
        comm: The communicator.

    Returns:
        The name, which is the same on every rank.

    Raises:
        InvalidArgumentError: `comm` is not a communicator.
    """
    return _checked_communicator(comm).name


def get_comm_handle_by_group(name: str) -> Communicator:
    """Finds one of this process's open communicators.

    Args:
        name: Its name.

    Returns:
        The communicator. If several of its ranks are in this process, the one that this thread joined as.

    Raises:
        NotFoundError: This process has no open communicator of that name.
        InvalidArgumentError: Several ranks are here, and this thread did not join as exactly one.
    """
    return handle_of(process.find(name))


def get_l0_topo_type(name: str) -> str:
    """Says how this rank is connected within its server.

    Args:
        name: The name of an open communicator.

    Returns:
        "1DMESH", unless a topo file gives another type, such as "CLOS".

    Raises:
        NotFoundError: This process has no open communicator of that name.
    """
    topology = get_comm_handle_by_group(name).topology
    if (kind := topology.instance_topo_type(0)) != CUSTOM:
        return kind
    kinds = {topology.topo_type(0, instance) for instance in topology.topo_instances(0)}
    return kinds.pop() if len(kinds) == 1 else CUSTOM


def alloc_com_resource_by_tiling(comm: Communicator, tiling: Tiling, stream: Stream | None = None) -> TilingContext:
    """Allocates the windows for an operation that overlaps computing and communicating.

    The first call for a tiling and a stream is a collective on that stream.

    Args:
        comm: The communicator.
        tiling: The operation, which must be the same on every rank.
        stream: The stream for its collectives. By default, the default stream.

    Returns:
        The context. Asking again gives the same one.

    Raises:
        InvalidArgumentError: An argument is wrong, or the tiles do not divide among the ranks.
        MismatchError: Ranks gave different tilings.
    """
    if not isinstance(tiling, Tiling):
        raise InvalidArgumentError(f"tiling must be an hcomm.Tiling, not {type(tiling).__name__}")
    return state_of(_checked_communicator(comm)).tiling_context(tiling, stream)


def _join_table(launch: launchers.TableLaunch, settings: Settings) -> Communicator:
    table = tables.completed(launch.table, settings.connect_timeout)
    if launch.size not in (None, table.size):
        raise InvalidArgumentError(f"the rank table has {table.size} ranks, but the size is given as {launch.size}")
    root = roots.find_root(launch.root or tables.root_address(table, settings), settings.token, launchers.own_run_id())
    return join(root, launch.rank, table.size, settings, table)


def join(
    root: Root, rank: int, size: int, settings: Settings, table: RankTable | None = None, past: Past | None = None
) -> Communicator:
    """The step that all first joins share. `past` is what a rank that recovers from a snapshot had reached."""
    rank, size = checked_integer(rank, "rank"), checked_integer(size, "n_ranks")
    check_place(rank, size)
    process.check_name_is_free(settings.name, rank)
    claim = tables.claim(table, rank) if table else None
    session = process.backend(settings).join(root, rank, size, settings, claim, past)
    return Communicator(session, settings, Origin.of_world(size, table))


def _checked_communicator(comm: object) -> Communicator:
    if not isinstance(comm, Communicator):
        raise InvalidArgumentError(f"comm must be an hcomm.Communicator, not {type(comm).__name__}")
    return comm
