"""hcomm for asyncio. Operations are queued when they are called, and give a `Work` to await."""

import os
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import suppress
from types import TracebackType
from typing import Any, Generic, Self, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from hcomm import _communicator
from hcomm._init import api, rejoining
from hcomm._one_sided.service import OneSided
from hcomm._plans.plan import Plan
from hcomm._state import process, sub_communicators
from hcomm._state.state import DEFAULT_STREAM
from hcomm._streams.queued_operations import QueuedOperations
from hcomm._streams.stream import Stream
from hcomm._streams.work import Work, in_thread
from hcomm_proto.config.settings import Config
from hcomm_proto.dtypes import Array
from hcomm_proto.root_info import RootInfo
from hcomm_proto.session import Explanation
from hcomm_proto.topology.graph import Topology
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

_C = TypeVar("_C", bound="Communicator | None")


class Communicator(QueuedOperations):
    """As `hcomm.Communicator`, but whatever waits for other ranks is awaited."""

    def __init__(self, blocking: _communicator.Communicator) -> None:
        self._state = _communicator.state_of(blocking)
        super().__init__(self._state.place, self._state.queue)
        self._blocking = blocking
        self._latest_joins: dict[str, Work[Any]] = {}

    @property
    def rank(self) -> int:
        return self._blocking.rank

    @property
    def size(self) -> int:
        return self._blocking.size

    @property
    def name(self) -> str:
        return self._blocking.name

    @property
    def is_world(self) -> bool:
        return self._blocking.is_world

    @property
    def rank_in_parent(self) -> int | None:
        return self._blocking.rank_in_parent

    @property
    def rank_table(self) -> RankTable:
        return self._blocking.rank_table

    @property
    def topology(self) -> Topology:
        return self._blocking.topology

    @property
    def local_rank(self) -> int:
        return self._blocking.local_rank

    @property
    def local_size(self) -> int:
        return self._blocking.local_size

    def stream(self, name: str = DEFAULT_STREAM) -> Stream:
        return self._blocking.stream(name)

    def empty(self, shape: int | Sequence[int], dtype: DTypeLike = np.float64) -> Array:
        return self._blocking.empty(shape, dtype)

    @property
    def one_sided(self) -> OneSided:
        """Its calls block: make them in a thread."""
        return self._blocking.one_sided

    def plan(self, tag: str, *, scratch: Any = None, streams: Iterable[Stream] = ()) -> Plan:
        """Await `plan.run(comm.stream())`."""
        return self._blocking.plan(tag, scratch=scratch, streams=streams)

    def workspace(self, tag: str, nbytes: int) -> tuple[Array, bool]:
        return self._blocking.workspace(tag, nbytes)

    def explain(self, op: str, nbytes: int, dtype: DTypeLike = np.float32) -> Explanation:
        return self._blocking.explain(op, nbytes, dtype)

    def describe(self) -> dict[str, Any]:
        return self._blocking.describe()

    def create_sub_comm(
        self, ranks: Iterable[int], *, name: str | None = None, config: Config | None = None
    ) -> "_Joining[Communicator]":
        members = list(ranks) if isinstance(ranks, Iterable) else ranks
        return self._in_order(
            repr((members, name)), lambda: self._blocking.create_sub_comm(members, name=name, config=config)
        )

    def split(
        self, color: int | None, *, key: int | None = None, config: Config | None = None
    ) -> "_Joining[Communicator | None]":
        choices = self._queue.submit(sub_communicators.gather_split_choices(self._state, color, key, config))

        def join_own_color() -> _communicator.Communicator | None:
            members = sub_communicators.split_members(choices.result(), self.rank)
            return self._blocking.create_sub_comm(members, config=config) if members else None

        return self._in_order("split", join_own_color)

    @property
    def status(self) -> str:
        return self._blocking.status

    @property
    def root_info(self) -> RootInfo:
        return self._blocking.root_info

    @property
    def previous_ranks(self) -> list[int | None]:
        return self._blocking.previous_ranks

    @property
    def previous_completed(self) -> list[dict[str, int] | None]:
        return self._blocking.previous_completed

    def snapshot(self, step: int) -> bytes:
        return self._blocking.snapshot(step)

    def suspend(self) -> None:
        self._blocking.suspend()

    def clean(self) -> Work[None]:
        return Work(in_thread(self._blocking.clean))

    def resume(self, *, timeout: float | None = None) -> Work[None]:
        return Work(in_thread(lambda: self._blocking.resume(timeout=timeout)))

    def shrink(self, *, exclude: Iterable[int] = (), timeout: float | None = None) -> "Work[Communicator]":
        return Work(in_thread(lambda: Communicator(self._blocking.shrink(exclude=exclude, timeout=timeout))))

    def grow(self, count: int | None = None, *, timeout: float | None = None) -> "Work[Communicator]":
        """Await it before you queue more on the default stream."""

        def grow() -> Communicator:
            grown = self._blocking.grow(count, timeout=timeout)
            return self if grown is self._blocking else Communicator(grown)

        return Work(in_thread(grow))

    def destroy(self) -> Work[None]:
        return Work(in_thread(self._blocking.destroy))

    def abort(self, reason: str = "") -> None:
        self._blocking.abort(reason)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        await Work(in_thread(lambda: process.end(self._state, error)))

    def __repr__(self) -> str:
        return repr(self._blocking).replace("hcomm.", "hcomm.aio.", 1)

    def _in_order(self, kind: str, join: Callable[[], _communicator.Communicator | None]) -> "_Joining[Any]":
        """Groups with the same ranks and name are told apart only by the order in which they were asked for."""
        self._latest_joins = {key: work for key, work in self._latest_joins.items() if not work.done()}
        earlier = self._latest_joins.get(kind)

        def join_after_earlier() -> _communicator.Communicator | None:
            if earlier:
                with suppress(Exception):
                    earlier.wait()
            return join()

        work = self._latest_joins[kind] = _start_join(join_after_earlier)
        return _Joining(work)


class _Joining(Generic[_C]):
    """A join that has begun: `await` it, or use it in `async with`."""

    def __init__(self, work: Work[_C]) -> None:
        self._work = work

    def __await__(self) -> Generator[Any, None, _C]:
        return self._work.__await__()

    async def __aenter__(self) -> _C:
        return await self._work

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        comm: Communicator | None = self._work.wait()
        if comm:
            await comm.__aexit__(kind, error, traceback)


def _start_join(join: Callable[[], _communicator.Communicator | None]) -> Work[Any]:
    """Runs a blocking join in a thread. The result is its communicator, wrapped for asyncio."""

    def join_and_wrap() -> Communicator | None:
        blocking = join()
        return Communicator(blocking) if blocking else None

    return Work(in_thread(join_and_wrap))


def _joining(join: Callable[[], _communicator.Communicator]) -> _Joining[Communicator]:
    return _Joining(_start_join(join))


def get_root_info(config: Config | None = None) -> Work[RootInfo]:
    return Work(in_thread(lambda: api.get_root_info(config)))


def comm_init_root_info(
    n_ranks: int, root_info: RootInfo | str, rank: int, config: Config | None = None
) -> _Joining[Communicator]:
    return _joining(lambda: api.comm_init_root_info(n_ranks, root_info, rank, config))


def comm_init_cluster_info(
    table: RankTable | str | os.PathLike[str], rank: int, config: Config | None = None
) -> _Joining[Communicator]:
    return _joining(lambda: api.comm_init_cluster_info(table, rank, config))


def comm_init_all(n_ranks: int, config: Config | None = None) -> Work[list[Communicator]]:
    return Work(in_thread(lambda: [Communicator(each) for each in api.comm_init_all(n_ranks, config)]))


def init(
    config: Config | None = None,
    *,
    rank: int | None = None,
    size: int | None = None,
    root: RootInfo | str | None = None,
) -> _Joining[Communicator]:
    return _joining(lambda: api.init(config, rank=rank, size=size, root=root))


def join(root_info: RootInfo | str, config: Config | None = None) -> _Joining[Communicator]:
    return _joining(lambda: rejoining.join(root_info, config))


def attach(name: str, config: Config | None = None, *, rank: int | None = None) -> _Joining[Communicator]:
    return _joining(lambda: rejoining.attach(name, config, rank=rank))


def recover(
    snapshot: bytes,
    config: Config | None = None,
    *,
    root: RootInfo | str | None = None,
    changes: Mapping[int, str] | str | os.PathLike[str] | None = None,
) -> Work[tuple[Communicator, int]]:
    def recover_and_wrap() -> tuple[Communicator, int]:
        comm, step = rejoining.recover(snapshot, config, root=root, changes=changes)
        return Communicator(comm), step

    return Work(in_thread(recover_and_wrap))
