"""The rules of a rendezvous, with no network and no clock."""

import copy
import secrets
from collections.abc import Callable, Mapping, Sequence

from hcomm_proto.config.settings import Settings
from hcomm_proto.errors import (
    CommTimeoutError,
    HcommError,
    InvalidArgumentError,
    MismatchError,
    PeerLostError,
    name_ranks,
    printable,
)
from hcomm_proto.limits import DATA_PROTOCOL_VERSION, check_place
from hcomm_proto.net.address import Address
from hcomm_proto.v1 import common_pb2
from hcomm_proto.v1.rendezvous_pb2 import JoinRequest, MemberInfo, Membership

SHARED_SETTINGS = ("name", "algorithm", "strict", "buffer_size")

Outcome = Membership | HcommError


def shared_settings(settings: Settings) -> common_pb2.Config:
    """The settings that must be the same on every rank."""
    return common_pb2.Config(**{name: getattr(settings, name) for name in SHARED_SETTINGS})


def data_protocol_mismatch(version: int, joiner: str, host: str, ranks: Sequence[int] = ()) -> MismatchError:
    return MismatchError(
        f"{joiner} speaks data protocol version {version}, and {host} speaks {DATA_PROTOCOL_VERSION}; "
        "use one release of hcomm for every rank and daemon",
        ranks,
    )


def name_member(info: MemberInfo) -> str:
    """Describes a rank for an error message, with its host and pid."""
    return f"rank {info.rank} (host {printable(info.host_name)}, pid {info.pid})"


class Rendezvous:
    """Collects one request from each rank, and checks that they agree.

    It reaches one outcome, a membership or an error, and passes that to `decided`.
    """

    def __init__(self, decided: Callable[[Outcome], None]) -> None:
        self.outcome: Outcome | None = None
        self.requests: dict[int, JoinRequest] = {}
        # Ranks that were refused for speaking another data protocol. The others are told once they have all joined.
        self._refused: dict[int, MismatchError] = {}
        # Ranks whose connection has failed. Until they are back, they may have died, so there is no membership.
        self._disconnected: set[int] = set()
        self._decided = decided

    def has_admitted(self, request: JoinRequest) -> bool:
        """Whether this very request has come before, over another connection."""
        earlier = self.requests.get(request.info.rank)
        return bool(earlier and request.info.member_id and earlier.info.member_id == request.info.member_id)

    def admit(self, request: JoinRequest) -> None:
        """Records a rank's request.

        If the request is wrong in itself, this raises, and only that rank fails. If it disagrees with the others,
        either side may be wrong, so the rendezvous fails for all.
        """
        rank = request.info.rank
        check_place(rank, request.size)
        if (version := request.protocol_version) != DATA_PROTOCOL_VERSION:
            error = data_protocol_mismatch(version, name_member(request.info), "the host of the rendezvous", [rank])
            self._refused[rank] = error
            self._fail_if_only_refused_are_missing()
            raise copy.copy(error)
        if rank in self.requests:
            raise InvalidArgumentError(
                f"rank={rank} is claimed twice: {name_member(self.requests[rank].info)} came first; "
                "give each process a rank of its own",
                [rank],
            )
        self.requests[rank] = request
        first = next(iter(self.requests.values()))
        if request.info.table.digest != first.info.table.digest:
            tables = {r.info.rank: r.info.table.digest[:8] or "none" for r in self.requests.values()}
            self._decide(_disagreement("their rank table (shown by its digest)", tables))
        elif request.size != first.size:
            self._decide(_disagreement("n_ranks", {r.info.rank: r.size for r in (first, request)}))
        else:
            self._decide_if_complete()

    def disconnect(self, rank: int) -> None:
        """Holds back the membership until `reconnect` or `withdraw` is called for `rank`."""
        self._disconnected.add(rank)

    def reconnect(self, rank: int) -> None:
        self._disconnected.discard(rank)
        self._decide_if_complete()

    def withdraw(self, rank: int) -> None:
        """Fails the rendezvous because a rank that had joined has gone, unless there is already an outcome."""
        self._decide(PeerLostError(f"{name_member(self.requests[rank].info)} went away while joining", [rank]))

    def expire(self, waited_s: float) -> None:
        """Fails the rendezvous because time is up, naming the ranks that did not join."""
        size = next((request.size for request in self.requests.values()), 0)
        missing = (set(range(size)) - self.requests.keys()) | self._disconnected
        who = f"{name_ranks(missing)} of {size} did not join" if missing else "nobody joined"
        advice = "check that every rank started with this root, or raise connect_timeout"
        timeout = CommTimeoutError(f"{who} within {waited_s:.3g} s; {advice}", missing)
        self._decide(self._refusal() or timeout)

    def close(self, error: HcommError) -> None:
        self._decide(error)

    def _decide(self, outcome: Outcome) -> None:
        if self.outcome is None:
            self.outcome = outcome
            self._decided(outcome)

    def _decide_if_complete(self) -> None:
        if len(self.requests) < next(iter(self.requests.values())).size:
            self._fail_if_only_refused_are_missing()
        elif self.outcome is None and not self._disconnected:
            self._decide(self._compare_steps() or self._compare_settings() or self._membership())

    def _refusal(self) -> MismatchError | None:
        """The error for ranks that speak another data protocol, if any. It describes the first, and blames them all."""
        ranks = sorted(self._refused.keys() - self.requests.keys())
        return MismatchError(str(self._refused[ranks[0]]), ranks) if ranks else None

    def _fail_if_only_refused_are_missing(self) -> None:
        if self.requests and (refusal := self._refusal()):
            size = next(iter(self.requests.values())).size
            if len(self.requests) + len(refusal.ranks) >= size:
                self._decide(refusal)

    def _compare_steps(self) -> MismatchError | None:
        infos = {rank: request.info for rank, request in self.requests.items()}
        steps = {rank: info.past.step if info.HasField("past") else "no snapshot" for rank, info in infos.items()}
        return _disagreement("the step of their snapshots", steps) if len(set(steps.values())) > 1 else None

    def _compare_settings(self) -> MismatchError | None:
        for name in SHARED_SETTINGS:
            values = {rank: getattr(request.config, name) for rank, request in self.requests.items()}
            if len(set(values.values())) > 1:
                return _disagreement(name, values)
        return None

    def _membership(self) -> Membership:
        comm_id = secrets.token_hex(16)
        infos = [self.requests[rank].info for rank in range(len(self.requests))]
        root_ip = min((r.root_ip for r in self.requests.values()), key=lambda ip: (Address(ip).is_loopback, ip))
        is_recovered = infos[0].HasField("past")
        return Membership(
            comm_id=comm_id,
            epoch=max(info.past.epoch for info in infos) + is_recovered,
            name=self.requests[0].config.name or f"comm-{comm_id[:8]}",
            members=infos,
            root_ip=root_ip,
            keeps_counts=is_recovered,
        )


def group_ranks(values: Mapping[int, object]) -> list[list[int]]:
    """The ranks that share each value, largest group first."""
    groups: dict[object, list[int]] = {}
    for rank in sorted(values):
        groups.setdefault(values[rank], []).append(rank)
    return sorted(groups.values(), key=len, reverse=True)


def odd_ones_out(groups: list[list[int]]) -> list[int]:
    """The ranks to blame for a disagreement: all but the largest group, or everyone if no group is the largest."""
    has_largest = len(groups) < 2 or len(groups[0]) > len(groups[1])
    return [rank for group in groups[has_largest:] for rank in group]


def _disagreement(name: str, values: Mapping[int, object]) -> MismatchError:
    groups = group_ranks(values)
    views = "; ".join(f"{name_ranks(group)} gave {values[group[0]]!r}" for group in groups[:8])
    return MismatchError(f"ranks disagree on {name}: {views}. It must be the same on every rank", odd_ones_out(groups))
