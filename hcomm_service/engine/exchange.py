"""The state of all of a rank's sends and receives. One thread at a time advances it; `Mailbox` says which."""

import dataclasses
import itertools
import math
import time

import numpy as np

from hcomm_proto.dtypes import BYTE
from hcomm_proto.errors import ClosedError, CommTimeoutError, HcommError, InvalidArgumentError, PeerLostError, printable
from hcomm_proto.limits import EAGER_BYTES_MAX, PENDING_TRANSFERS_MAX
from hcomm_proto.parts import Transfer, read_part
from hcomm_service.engine.context import FIRST_STALL_REPORT_S, Context, Symptom, Trouble
from hcomm_service.engine.conversation import (
    CREDIT_BYTES,
    MESSAGE_OVERHEAD_BYTES,
    Arrival,
    Conversation,
    copy_transfer,
    dtype_signature,
)
from hcomm_service.engine.matching import Matcher
from hcomm_service.links.group import LinkGroup
from hcomm_service.links.link import Link, LinkClosedError


class Exchange:
    def __init__(self, context: Context, group: LinkGroup) -> None:
        # Each unsettled transfer, and when it started. Oldest first.
        self.pending: dict[Transfer, float] = {}
        self.open_links: list[Link] = []
        # Ranks that have said goodbye. The control loop adds to it.
        self.departed: set[int] = set()
        self.leaving = False
        self._context = context
        self._rank = context.geometry.rank
        self._group = group
        self._conversations: dict[int, Conversation] = {}
        self._open: list[tuple[Conversation, Link]] = []
        self._matcher: Matcher[Arrival | Transfer] = Matcher()  # A transfer is a send to this very rank.
        self._news_seen = (0, 0, 0)
        self._some_peer_is_silent = False
        self._closures_reported: set[int] = set()
        self._own_copies_bytes = 0
        self._doomed = self._has_failed = False
        self._next_deadline_s = math.inf
        self._reported: tuple[Transfer | None, float] = None, 0.0

    @property
    def busy(self) -> bool:
        return bool(self.pending or (self._group.backlog.link_count and not self._has_failed)) or any(
            talk.has_frames_to_send for talk, _ in self._open
        )

    def start(self, transfer: Transfer) -> None:
        if self.leaving and transfer.is_standing:
            transfer.outcome.set_exception(ClosedError("this rank is leaving"))
            return
        if len(self.pending) >= PENDING_TRANSFERS_MAX and not transfer.is_standing:
            complaint = f"{PENDING_TRANSFERS_MAX} sends and receives are unfinished; wait for some before starting more"
            transfer.outcome.set_exception(InvalidArgumentError(complaint))
            return
        self.pending[transfer] = now_s = time.monotonic()
        self._next_deadline_s = min(self._next_deadline_s, now_s + self._timeout_s(transfer))
        peer = transfer.peer
        if not transfer.sending:
            if (message := self._matcher.take_message(peer, transfer.key)) is not None:
                self._deliver(message, transfer)
                return
            self._matcher.keep_receive(transfer)
            if peer is not None and peer != self._rank:
                self._conversation(peer)  # Its link tells us when the peer has gone.
        elif peer == self._rank:
            self._send_to_self(transfer)
        elif peer is not None and peer in self.departed:
            self._settle(transfer, PeerLostError(f"{self._context.name_rank(peer)} left before {transfer}", [peer]))
        elif peer is not None:
            self._conversation(peer).send(transfer)
        if self._some_peer_is_silent:
            self._review_silent_peers()

    def advance(self) -> bool:
        """Does what can be done without waiting, and says whether that was anything."""
        news = len(self._group.links), len(self._group.unreachable), len(self.departed)
        changed = news != self._news_seen
        if changed:
            self._news_seen = news
            self._meet_links()
        progressed = bool(self.pending) and time.monotonic() >= self._next_deadline_s
        if progressed:
            self._expire_overdue()
        for talk, link in self._open:
            if talk.advance(link):
                progressed = True
                changed |= talk.peer_is_leaving or bool(talk.ended)
        if changed:
            self._open = [(talk, talk.link) for talk in self._conversations.values() if talk.link and not talk.ended]
            self.open_links = [link for _, link in self._open]
            self._review_silent_peers()
        return progressed or changed

    def leave(self) -> None:
        """No more transfers will start. Peers are told, or two ranks that left with receives open would both wait."""
        self.leaving = True
        for receive in self._matcher.receives():
            if receive.is_standing and self._matcher.withdraw(receive):
                self._settle(receive, ClosedError("this rank is leaving"))
        if any(receive.peer is None for receive in self._matcher.receives()):
            for peer in set(range(self._context.layout.size)) - {self._rank}:
                self._conversation(peer, greet=False)
        for talk in self._conversations.values():
            talk.say_leaving()
        for message in self._matcher.take_all_messages():
            self._turn_away(message)
        self._review_silent_peers()

    def oldest(self) -> tuple[Transfer, float] | None:
        """The transfer that has waited longest, and when it started. From any thread."""
        first_two = list(itertools.islice(self.pending.items(), 2))  # In one step, and only one can be standing.
        return next((entry for entry in first_two if not entry[0].is_standing), None)

    def check_waiting(self) -> float:
        """Reports a stall, and gives the seconds until the next report or timeout is due."""
        now_s = time.monotonic()
        if not (found := self.oldest()):
            return math.inf
        oldest, started_s = found
        waited_s = now_s - started_s
        report_s = self._reported[1] if self._reported[0] is oldest else FIRST_STALL_REPORT_S
        if waited_s >= report_s:
            self._context.report(Trouble(Symptom.STALL, str(oldest), oldest.peer, waited_s=waited_s))
            report_s = self._context.next_stall_report_s(waited_s)
            self._reported = oldest, report_s
        return min(self._next_deadline_s - now_s, report_s - waited_s)

    def fail_all(self, error: HcommError) -> None:
        self._group.poison()
        self._has_failed = True
        self._open, self.open_links = [], []
        for transfer in list(self.pending):
            self._settle(transfer, failure_in(transfer, self._rank, error))

    def _timeout_s(self, transfer: Transfer) -> float:
        return transfer.timeout_s or self._context.timeout_s

    def _settle(self, transfer: Transfer, outcome: int | Exception) -> None:
        if self.pending.pop(transfer, None) is None:
            return
        if isinstance(outcome, int):
            transfer.outcome.set_result(outcome)
        else:
            transfer.outcome.set_exception(outcome)

    def _conversation(self, peer: int, *, greet: bool = True) -> Conversation:
        if peer not in self._conversations:
            talk = self._conversations[peer] = Conversation(peer, self._context, self._arrive, self._settle)
            if self.leaving and greet:
                talk.say_leaving()
            self._news_seen = (-1, -1, -1)
        return self._conversations[peer]

    def _meet_links(self) -> None:
        for peer in tuple(self._group.links):
            self._conversation(peer)
        for peer, talk in self._conversations.items():
            try:
                if not talk.link and (link := self._group.link(peer)):
                    talk.start(link)
            except LinkClosedError as error:
                talk.ended = str(error)

    def _arrive(self, arrival: Arrival) -> None:
        if receive := self._matcher.take_receive(arrival.peer, arrival.key):
            self._deliver(arrival, receive)
        elif self.leaving:
            self._turn_away(arrival)
        else:
            kept = arrival if arrival.data is None else arrival._replace(data=arrival.data.copy())
            self._matcher.keep_message(arrival.peer, arrival.key, kept)

    def _turn_away(self, message: Arrival | Transfer) -> None:
        if isinstance(message, Arrival):
            self._conversations[message.peer].decline(message)
        else:
            self._settle(message, PeerLostError(f"rank {self._rank} left with no receive for {message}", [self._rank]))

    def _send_to_self(self, send: Transfer) -> None:
        if receive := self._matcher.take_receive(self._rank, send.key):
            self._deliver(send, receive)
            return
        if send.size_bytes <= EAGER_BYTES_MAX and self._own_copies_bytes < CREDIT_BYTES:
            self._own_copies_bytes += send.size_bytes + MESSAGE_OVERHEAD_BYTES
            data = np.empty(send.size_bytes, BYTE)
            read_part(send.part, 0, data)
            self._settle(send, self._rank)
            send = dataclasses.replace(send, part=data)
        self._matcher.keep_message(self._rank, send.key, send)

    def _deliver(self, message: Arrival | Transfer, receive: Transfer) -> None:
        if isinstance(message, Arrival):
            peer, size_bytes, signature = message.peer, message.header.whole_bytes, message.header.signature
        else:
            peer, size_bytes, signature = self._rank, message.size_bytes, dtype_signature(message.dtype)
        if size_bytes != receive.size_bytes or signature != dtype_signature(receive.dtype):
            dtype = printable(signature.decode(errors="replace").strip())
            detail = f"rank {peer} sent {size_bytes} bytes of {dtype} with tag={receive.tag}"
            self._doom(Trouble(Symptom.MISMATCH, str(receive), peer, detail=detail))
        elif isinstance(message, Arrival):
            self._conversations[peer].receive(receive, message)
        else:
            copy_transfer(message, receive)
            if message.outcome.done():
                self._own_copies_bytes -= message.size_bytes + MESSAGE_OVERHEAD_BYTES
            self._settle(message, peer)
            self._settle(receive, peer)

    def _expire_overdue(self) -> None:
        now_s = time.monotonic()
        for transfer, started_s in list(self.pending.items()):
            if now_s >= started_s + self._timeout_s(transfer):
                self._expire(transfer)
        deadlines = (started_s + self._timeout_s(transfer) for transfer, started_s in self.pending.items())
        self._next_deadline_s = math.inf if self._doomed else min(deadlines, default=math.inf)

    def _expire(self, transfer: Transfer) -> None:
        timeout_s = self._timeout_s(transfer)
        if self._matcher.withdraw(transfer):
            ranks = [] if transfer.peer is None else [transfer.peer]
            self._settle(transfer, CommTimeoutError(f"{transfer} had no matching send within {timeout_s:g} s", ranks))
        else:
            self._doom(Trouble(Symptom.TIMEOUT, str(transfer), transfer.peer, waited_s=timeout_s))

    def _doom(self, trouble: Trouble) -> None:
        """The verdict will fail every transfer."""
        self._doomed = True
        self._context.report(trouble)

    def _review_silent_peers(self) -> None:
        """Fails the transfers that need a rank which will send no more."""
        silent = {self._rank} if self.leaving else set()
        silent.update(
            peer for peer in tuple(self.departed) if peer not in self._conversations and peer not in self._group.links
        )
        for peer, talk in self._conversations.items():
            # A goodbye can be lost when many ranks leave together. What the peer said on the link cannot.
            gone = bool(talk.ended) and (talk.peer_is_leaving or peer in self.departed)
            if gone or talk.peer_is_leaving:
                silent.add(peer)
            if gone and talk.unfinished():
                complaint = f"{self._context.name_rank(peer)} left before {talk.unfinished()[0]} was done"
                talk.abandon(PeerLostError(complaint, [peer]))
            elif talk.ended and not gone and peer not in self._closures_reported:
                self._closures_reported.add(peer)
                self._context.report(Trouble(Symptom.LINK_CLOSED, "a send or receive", peer, detail=talk.ended))
        self._some_peer_is_silent = bool(silent) or any(talk.ended for talk in self._conversations.values())
        others = silent - {self._rank}
        nobody_is_left = len(others) == self._context.layout.size - 1 and bool(silent)
        for receive in self._matcher.receives() if silent else ():
            if receive.peer in silent or (receive.peer is None and nobody_is_left):
                self._matcher.withdraw(receive)
                ranks = others if receive.peer is None else [receive.peer]
                sender = "every other rank" if receive.peer is None else self._context.name_rank(receive.peer)
                self._settle(receive, PeerLostError(f"{receive} cannot be matched: {sender} has left", ranks))


def failure_in(transfer: Transfer, rank: int, error: HcommError) -> HcommError:
    return type(error)(f"{error}\n(rank {rank} was in {transfer})", error.ranks)
