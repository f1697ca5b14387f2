"""A rank's sends and receives. The exchange moves them; this has the reports and the wording of errors."""

import time
from typing import Any

from hcomm_proto.collective.parts import OBJECT_DTYPE, Purpose, Transfer
from hcomm_proto.errors import (
    ClosedError,
    CommTimeoutError,
    ConnectError,
    HcommError,
    InvalidArgumentError,
    PeerLostError,
    peer_left_error,
)
from hcomm_proto.limits import PENDING_TRANSFERS_MAX, RECORDS_MAX
from hcomm_proto.resources import shortage_behind
from hcomm_proto.v1.peer_pb2 import TransferReport
from hcomm_service.engine.context import Context, Symptom, Trouble
from hcomm_service.engine.p2p.exchange import Exchange
from hcomm_service.engine.p2p.request import Outcome, shown_dtype
from hcomm_service.engine.stalls import Wait, list_lane, waited_since_s
from hcomm_service.links.group import LinkGroup


class Mailbox(Exchange):
    def __init__(self, context: Context, group: LinkGroup) -> None:
        super().__init__(group, context.geometry.rank, context.geometry.size, context.timeout_s, PENDING_TRANSFERS_MAX)
        self._context = context
        list_lane(self, context)
        self.start_threads()

    def report(self) -> TransferReport | None:
        """The oldest unfinished transfer. Any thread may call this, and the next three."""
        return next(iter(self.report_unfinished(1)), None)

    def report_unfinished(self, count: int) -> list[TransferReport]:
        to_wall_clock_ns = time.time_ns() - time.monotonic_ns()
        return [
            _to_proto(
                transfer,
                start_ns + to_wall_clock_ns,
                waited=waited_since_s(start_ns),
                # The target of a one-sided access answers it whatever its program is doing.
                needs_match=is_unmatched and transfer.purpose in (Purpose.MESSAGE, Purpose.NOTIFY),
            )
            for transfer, start_ns, is_unmatched in self.unfinished(min(count, RECORDS_MAX))
        ]

    def report_ended(self, count: int) -> list[TransferReport]:
        to_wall_clock_ns = time.time_ns() - time.monotonic_ns()
        return [
            _to_proto(transfer, start_ns + to_wall_clock_ns, end_ns=end_ns + to_wall_clock_ns, has_succeeded=succeeded)
            for transfer, start_ns, end_ns, succeeded in self.recorder.latest(count)
        ]

    def longest_wait(self) -> Wait | None:
        if not (oldest := self.unfinished(1)):
            return None
        transfer, start_ns, _ = oldest[0]
        return Wait(start_ns, Trouble(Symptom.STALL, str(transfer), transfer.peer))

    def explain(self, outcome: Outcome, transfer: Transfer, peer: int) -> HcommError:
        """`peer` is the rank that the transfer was matched with, if any."""
        rank, size, name_rank = self._context.geometry.rank, self._context.geometry.size, self._context.name_rank
        peer = peer if transfer.peer is None else transfer.peer
        link = self.group.links.get(peer)
        if outcome in (Outcome.SENDER_LEFT, Outcome.PEER_LEFT_MIDWAY) and link and (reason := link.cut_reason()):
            complaint = f"{name_rank(peer)} has left, and its link was cut before all that it sent had come"
            return ConnectError(f"{transfer} cannot be done: {complaint}: {reason}", [peer])
        match outcome:
            case Outcome.TOO_MANY:
                return InvalidArgumentError(
                    f"{self.pending_max} sends and receives are unfinished; wait for some before starting more"
                )
            case Outcome.LEAVING:
                return ClosedError("this rank is leaving")
            case Outcome.PEER_HAD_LEFT:
                return peer_left_error(f"{name_rank(peer)} left before {transfer}", self._context.identify_rank(peer))
            case Outcome.PEER_LEFT_MIDWAY:
                return peer_left_error(
                    f"{name_rank(peer)} left before {transfer} was done", self._context.identify_rank(peer)
                )
            case Outcome.DECLINED:
                receiver = f"rank {rank}" if peer == rank else name_rank(peer)
                return peer_left_error(
                    f"{receiver} left with no receive for {transfer}", self._context.identify_rank(peer)
                )
            case Outcome.SENDER_LEFT:
                unmatched = f"{transfer} cannot be matched"
                if transfer.peer is None:
                    return PeerLostError(f"{unmatched}: every other rank has left", set(range(size)) - {rank})
                return peer_left_error(f"{unmatched}: {name_rank(peer)} has left", self._context.identify_rank(peer))
            case Outcome.EXPIRED:
                complaint = f"{transfer} had no matching send within {self._timeout_s(transfer):g} s"
                return CommTimeoutError(complaint, _named_ranks(transfer))
        assert self.failure
        return self.failure.with_message(f"{self.failure}\n(rank {rank} was in {transfer})")

    def interrupted(self, description: str, error: BaseException) -> None:
        shortage = shortage_behind(error)
        self._context.report(Trouble(Symptom.INTERRUPT, description, None, detail=repr(error), shortage=shortage))

    def report_timeout(self, transfer: Transfer) -> None:
        self._context.report(Trouble(Symptom.TIMEOUT, str(transfer), transfer.peer, waited_s=self._timeout_s(transfer)))

    def report_mismatch(self, receive: Transfer, peer: int, size_bytes: int, signature: bytes) -> None:
        detail = f"rank {peer} sent {size_bytes} bytes of {shown_dtype(signature)} with tag={receive.tag}"
        if shown_dtype(signature) == OBJECT_DTYPE:
            detail = f"rank {peer} sent an object with tag={receive.tag}, which only recv_object can receive"
        elif receive.dtype == OBJECT_DTYPE:
            detail += ", an array that only recv can receive"
        self._context.report(Trouble(Symptom.MISMATCH, str(receive), peer, detail=detail))

    def report_closure(self, peer: int, reason: str) -> None:
        self._context.report(Trouble(Symptom.LINK_CLOSED, "a send or receive", peer, detail=reason))

    def _timeout_s(self, transfer: Transfer) -> float:
        return transfer.timeout_s or self._context.timeout_s


def _to_proto(transfer: Transfer, start_ns: int, **fields: Any) -> TransferReport:
    return TransferReport(
        description=str(transfer),
        waiting_for=_named_ranks(transfer),
        size_bytes=transfer.size_bytes,
        start_ns=start_ns,
        **fields,
    )


def _named_ranks(transfer: Transfer) -> list[int]:
    return [] if transfer.peer is None else [transfer.peer]
