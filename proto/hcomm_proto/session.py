"""What the client needs from its daemon. There are two implementations: embedded and remote."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Protocol

from hcomm_proto.collective.call import Call
from hcomm_proto.collective.lane import CompiledLane
from hcomm_proto.collective.parts import Part, Transfer
from hcomm_proto.collective.replay import CallList
from hcomm_proto.config.settings import Settings
from hcomm_proto.dtypes import Array
from hcomm_proto.errors import HcommError
from hcomm_proto.root_info import Root
from hcomm_proto.v1.daemon_pb2 import ClientState, Standing
from hcomm_proto.v1.rendezvous_pb2 import Past, Regrouping, TableClaim


@dataclass(frozen=True)
class Explanation:
    """What a call would run on this rank. `steps` are those of one round. The last two are for a plan."""

    algorithm: str
    steps: int
    rounds: int
    sent_bytes: int
    scratch_bytes: int = 0
    helper_streams: int = 0


class Reach(Enum):
    """Which of its client's arrays a daemon can use where they lie."""

    EVERYTHING = auto()
    SHARED = auto()
    NOTHING = auto()


@dataclass(eq=False)
class Steps:
    """Calls to run one after another. Each part is in `staging`, or within the daemon's reach."""

    staging: Array
    calls: list[tuple[Call, list[Array]]] = field(default_factory=list)
    _prepared: CallList | None = None

    def prepared_for(self, lane: CompiledLane) -> CallList:
        if not self._prepared or self._prepared.lane is not lane:
            self._prepared = CallList(lane, self.calls)
        return self._prepared


class Lane(Protocol):
    """One stream's collectives, for one thread at a time. `parts` are a call's inputs and then its outputs."""

    def run(self, call: Call, parts: list[Array], timeout_s: float | None) -> None:
        """For aligned arrays of the call's wire dtype."""

    def run_indirect(self, call: Call, parts: Sequence[Part], timeout_s: float | None) -> None: ...

    def run_steps(self, steps: Steps, timeout_s: float | None) -> None:
        """In one hand-off. `steps` do not change once they have run."""

    def refuse(self, description: str) -> None:
        """Uses up a sequence number, so that ranks which made the call are not matched with our next one."""


class Mailbox(Protocol):
    """A rank's sends and receives, for any thread. Compiled code can also submit requests to it."""

    @property
    def is_in_interrupted_call(self) -> bool:
        """Whether this thread is in a signal handler, with a compiled send or receive beneath it."""

    def post(self, transfers: Sequence[Transfer]) -> None:
        """Starts sends and receives."""

    def transfer(self, transfers: Sequence[Transfer]) -> None:
        """The same, but returns once all have their outcome."""


class Session(Protocol):
    """One rank of one communicator."""

    name: str
    rank: int
    size: int
    reach: Reach
    segment_bytes: int
    previous: Sequence[Past]

    def lane(self, stream: str) -> Lane: ...

    def mailbox(self) -> Mailbox: ...

    def create_sub(self, ranks: Sequence[int], settings: Settings, past: Past | None = None) -> "Session": ...

    def describe(self) -> dict[str, Any]: ...

    def explain(self, call: Call) -> Explanation: ...

    def destroy(self) -> None: ...

    def abort(self, reason: str, *, may_return: bool = False, error: HcommError | None = None) -> None:
        """With `may_return`, a separate daemon keeps the place of a client that is between calls."""

    def suspend(self) -> None: ...

    def clean(self) -> None: ...

    def regroup(self, wish: Regrouping, timeout_s: float) -> "Session":
        """Gives the successor, and ends this session. Raises NotFoundError if there was nobody to admit after all."""

    def standing(self) -> Standing: ...

    def root(self) -> Root:
        """For newcomers."""

    def remember(self, state: ClientState) -> None:
        """For a client that takes this one's place."""

    def lasting_workspace(self, tag: str, size_bytes: int) -> tuple[Array, bool] | None:
        """Memory that outlives this process, and whether it is new. None if the daemon keeps none."""


class Backend(Protocol):
    """A rank daemon."""

    def get_root_info(self, settings: Settings, root_host: str = "") -> Root:
        """`root_host` is what other hosts call this one. It serves where there is no `listen`."""

    def join(
        self, root: Root, rank: int, size: int, settings: Settings, table: TableClaim | None, past: Past | None = None
    ) -> Session: ...

    def join_running(self, root: Root, settings: Settings) -> Session: ...
