"""The interface between the client and its daemon. It has two implementations: embedded and remote."""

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
    """What a call would run on this rank, as `Communicator.explain` reports it.

    Attributes:
        algorithm: The name of the algorithm that would be chosen, such as "ring".
        steps: How many sends, receives, reductions and copies this rank makes in one round.
        rounds: How many times those steps are run. Large arrays are worked through a piece at a time.
        sent_bytes: How many bytes this rank sends in all.
        scratch_bytes: How much scratch memory the call needs if it is part of a plan.
        helper_streams: How many helper streams the call can use if it is part of a plan.
    """

    algorithm: str
    steps: int
    rounds: int
    sent_bytes: int
    scratch_bytes: int = 0
    helper_streams: int = 0


class Reach(Enum):
    """Which of a client's arrays its daemon can use in place. The rest are copied through staging memory.

    An embedded daemon reaches everything, a separate one on the same machine reaches shared memory, and one over TCP
    reaches nothing.
    """

    EVERYTHING = auto()
    SHARED = auto()
    NOTHING = auto()


@dataclass(eq=False)
class Steps:
    """Calls to run one after another, each with its parts. Every part is in `staging`, or within the daemon's reach."""

    staging: Array
    calls: list[tuple[Call, list[Array]]] = field(default_factory=list)
    _prepared: CallList | None = None

    def prepared_for(self, lane: CompiledLane) -> CallList:
        """The calls in the form that `lane` runs them in. It is built once, and then reused."""
        if not self._prepared or self._prepared.lane is not lane:
            self._prepared = CallList(lane, self.calls)
        return self._prepared


class Lane(Protocol):
    """Runs one stream's collectives, for one thread at a time. `parts` are a call's inputs and then its outputs."""

    def run(self, call: Call, parts: list[Array], timeout_s: float | None) -> None:
        """Runs a collective on arrays that are aligned, and already have the call's wire dtype."""

    def run_indirect(self, call: Call, parts: Sequence[Part], timeout_s: float | None) -> None:
        """Runs a collective on parts that may need copying or converting on their way in and out."""

    def run_steps(self, steps: Steps, timeout_s: float | None) -> None:
        """Runs several collectives in one hand-off to the daemon. `steps` must not change once they have run."""

    def refuse(self, description: str) -> None:
        """Records a call that was refused for its arguments.

        It uses up a sequence number, so that ranks which did make the call are not matched with this rank's next one.
        """


class Mailbox(Protocol):
    """A rank's sends and receives, for any thread. Compiled code can also submit requests to it."""

    @property
    def is_in_interrupted_call(self) -> bool:
        """Whether this thread is in a signal handler, with a compiled send or receive beneath it."""

    def post(self, transfers: Sequence[Transfer]) -> None:
        """Starts sends and receives."""

    def transfer(self, transfers: Sequence[Transfer]) -> None:
        """Starts sends and receives, and returns once each has succeeded or failed."""


class Session(Protocol):
    """A client's handle on one rank of one communicator, for one epoch.

    `previous` says what each rank was before this epoch. `segment_bytes` is the most of one part that is staged at
    once, and `round_bytes_max` the most that one round takes, which does not depend on how long links are.
    """

    name: str
    rank: int
    size: int
    reach: Reach
    segment_bytes: int
    round_bytes_max: int
    previous: Sequence[Past]

    def lane(self, stream: str) -> Lane:
        """The lane for the stream of that name, which is created on first use."""

    def mailbox(self) -> Mailbox:
        """The rank's mailbox, which is created on first use."""

    def create_sub(self, ranks: Sequence[int], settings: Settings, past: Past | None = None) -> "Session":
        """Joins a sub-communicator of `ranks`. `past` is for recovery from a snapshot."""

    def describe(self) -> dict[str, Any]:
        """What `Communicator.describe` returns."""

    def explain(self, call: Call) -> Explanation:
        """What `call` would run, without running it."""

    def end_transfers(self) -> None:
        """Tells peers that this rank will start no more sends or receives, while its collectives may go on."""

    def destroy(self) -> None:
        """Delivers what was sent, and leaves in good order."""

    def abort(self, reason: str, *, may_return: bool = False, error: HcommError | None = None) -> None:
        """Ends running calls with ClosedError, and tells the other ranks that this one is lost.

        Args:
            reason: What the other ranks' error messages say.
            may_return: Whether a separate daemon may keep the place of a client that is between calls.
            error: The failure that led to the abort, if any. If its cause is that another rank left too early, the
                others blame that rank instead.
        """

    def break_everywhere(self, error: HcommError) -> None:
        """Fails calls on every rank with `error`, unless they fail already. This rank stays, and can resume."""

    def suspend(self) -> None:
        """Ends running calls on every rank with SuspendedError, and refuses new ones."""

    def clean(self) -> None:
        """Frees the links of a suspended communicator."""

    def regroup(self, regrouping: Regrouping, timeout_s: float) -> "Session":
        """Shrinks, grows or resumes. Returns the next epoch's session, and ends this one.

        Raises NotFoundError if a grow found nobody to admit, in which case this session goes on.
        """

    def standing(self) -> Standing:
        """The rank's status, its progress, and the newcomers that wait at it."""

    def root(self) -> Root:
        """The root info with which a newcomer can join this running communicator."""

    def remember(self, state: ClientState) -> None:
        """Stores `state` in the daemon, for a client that takes over from this one."""

    def lasting_workspace(self, tag: str, size_bytes: int) -> tuple[Array, bool] | None:
        """Memory that outlives this process, and whether it is new. None if the daemon keeps none."""


class Backend(Protocol):
    """A rank daemon, as a client sees it before it has joined anything."""

    def get_root_info(self, settings: Settings, root_host: str = "") -> Root:
        """Opens a rendezvous. `root_host` is what other hosts call this one, and is used if `listen` is not set."""

    def join(
        self, root: Root, rank: int, size: int, settings: Settings, table: TableClaim | None, past: Past | None = None
    ) -> Session: ...

    def join_running(self, root: Root, settings: Settings) -> Session:
        """Joins a running communicator, and returns when its members have admitted this rank."""
