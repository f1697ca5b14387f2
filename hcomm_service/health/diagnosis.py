"""Finds out who is at fault when a call stalls, times out, gets a wrong frame or loses a link."""

import asyncio
import logging
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial

from hcomm_proto.errors import (
    CommTimeoutError,
    ConnectError,
    HcommError,
    MismatchError,
    name_ranks,
    peer_left_error,
    printable,
)
from hcomm_proto.net.rpc import TransportFailure, classify
from hcomm_proto.resources import current_shortage, resource_error
from hcomm_proto.v1 import peer_pb2_grpc
from hcomm_proto.v1.peer_pb2 import CallRecord, InspectRequest, RankReport, StreamReport
from hcomm_service.bootstrap.peers import Peers
from hcomm_service.bootstrap.rendezvous import group_ranks, odd_ones_out
from hcomm_service.engine.context import Symptom, Trouble
from hcomm_service.health import chains
from hcomm_service.health.liveness import Liveness
from hcomm_service.net.calls import reply_to
from hcomm_service.net.dialing import CALL_FAILURES

INSPECT_METHOD = "/hcomm.v1.Peer/Inspect"
_ANSWER_S = 0.5
_INSPECT_TRIES = 5
# How long the client of a separate daemon has to report its threads.
_CLIENT_ANSWER_S, _CLIENT_ANSWER_POLL_S = 1.0, 0.05
_INSPECTIONS_AT_ONCE = 32
# Ranks tend to see a problem together. Their surveys start in rank order, so that the first verdict cancels the rest.
_SURVEY_STAGGER_S, _SURVEY_STAGGER_S_MAX = 0.02, 0.3
_CLOSED_LINK_GRACE_S = 2.0
# The first two ranks to differ do not show which is the odd one. This is how long the rest have to make their call.
_LATECOMERS_S, _LATECOMERS_POLL_S = 0.75, 0.05
_SHOWN_GROUPS_MAX = 8
_LINK_ADVICE = "check the network between them, open its `data_port`, or use link=auto or link=grpc"

logger = logging.getLogger("hcomm")


class Diagnosis:
    """Turns a `Trouble` from this rank's engine into an error, by asking other ranks what they are doing."""

    def __init__(self, peers: Peers, liveness: Liveness, inspect_self: Callable[[InspectRequest], RankReport]) -> None:
        self._peers = peers
        self._liveness = liveness
        self._view = liveness.view
        self._inspect_self = inspect_self
        self._inspections = asyncio.Semaphore(_INSPECTIONS_AT_ONCE)

    async def judge(self, trouble: Trouble) -> HcommError | None:
        """The error to break the communicator with. None for a harmless stall, or if a known loss explains it."""
        if trouble.symptom is Symptom.STALL:
            return await self._judge_stall(trouble)
        if trouble.symptom is Symptom.LINK_CLOSED:
            return await self._judge_closed_link(trouble)
        if trouble.stream is None:
            return await self._judge_transfer(trouble)
        survey = self._survey if trouble.symptom is Symptom.TIMEOUT else self._survey_answers
        reports = await survey(trouble)
        if mismatch := self._mismatch(trouble, reports):
            return mismatch
        if trouble.symptom is Symptom.TIMEOUT:
            return await self._timeout(trouble, reports)
        ranks = [self._peers.rank] if trouble.peer is None else [self._peers.rank, trouble.peer]
        return MismatchError(f"ranks disagree at {_place(trouble)}, {trouble.call}: {trouble.detail}", ranks)

    async def inspect(self, rank: int, request: InspectRequest) -> RankReport | None:
        """Asks a rank for its report. None if it is lost, or does not answer in time, as when it holds its GIL."""
        report, loop = await self._inspect_once(rank, request), asyncio.get_running_loop()
        deadline_s = loop.time() + _CLIENT_ANSWER_S
        while request.threads and report and not report.HasField("threads") and not self._view.is_gone(rank):
            if loop.time() < deadline_s:
                await asyncio.sleep(_CLIENT_ANSWER_POLL_S)
                report = await self._inspect_once(rank, request)
            else:
                report.threads.unknown_because = "its client does not answer: it is frozen or gone, or holds its GIL"
        return report

    async def _inspect_once(self, rank: int, request: InspectRequest) -> RankReport | None:
        if rank == self._peers.rank:
            return self._inspect_self(request)
        if self._view.is_gone(rank):
            return self._view.goodbyes.get(rank)
        async with self._inspections:
            for _ in range(_INSPECT_TRIES):
                try:
                    async with (
                        asyncio.timeout(_ANSWER_S),
                        self._peers.callee(rank).call(INSPECT_METHOD) as (channel, metadata),
                    ):
                        stub = peer_pb2_grpc.PeerStub(channel)
                        report: RankReport = await reply_to(stub.Inspect(request, metadata=metadata))
                        return report
                except CALL_FAILURES as failure:
                    if classify(failure) is not TransportFailure.HUNG_UP:  # A reset must not get a rank blamed.
                        break
        return self._view.goodbyes.get(rank)

    async def _stream_of(self, rank: int, trouble: Trouble) -> StreamReport:
        report = await self.inspect(rank, InspectRequest(stream=trouble.stream, sequence=trouble.sequence))
        if not report:
            return StreamReport()
        return next((s for s in report.streams if s.name == trouble.stream), StreamReport(name=trouble.stream))

    async def _follow(self, rank: int, trouble: Trouble, waiting: Collection[int] = ()) -> chains.ChainEnd:
        """The end of the chain of waits from `rank`. This rank and those in `waiting` are known to be held up."""
        return await chains.follow(self.inspect, rank, trouble.stream, {self._peers.rank, *waiting}, self._peers.size)

    async def _survey(self, trouble: Trouble) -> dict[int, StreamReport]:
        """Asks every rank about the troubled call. A rank that does not answer gets an empty report."""
        await asyncio.sleep(min(self._peers.rank * _SURVEY_STAGGER_S, _SURVEY_STAGGER_S_MAX))
        reports = await asyncio.gather(*(self._stream_of(rank, trouble) for rank in range(self._peers.size)))
        return dict(enumerate(reports))

    async def _judge_stall(self, trouble: Trouble) -> HcommError | None:
        """Looks for a mismatch or a departure behind a long wait. If there is none, logs who is being waited for."""
        peer, settings = trouble.peer, self._peers.settings
        overdue = trouble.waited_s >= settings.liveness_timeout
        if peer is not None and peer != self._peers.rank:
            self._liveness.watch_awaited(trouble.stream, peer)
            if peer in self._view.goodbyes and overdue and trouble.stream is not None:
                return await self._judge_closed_link(trouble)
        if peer is not None and trouble.stream is not None:
            reports = {rank: await self._stream_of(rank, trouble) for rank in (self._peers.rank, peer)}
            if self._mismatch(trouble, reports):
                return self._mismatch(trouble, reports | await self._survey_answers(trouble))
        remark = ""
        if overdue and peer is not None and peer != self._peers.rank:
            end = await self._follow(peer, trouble)
            peer, remark = end.rank, _remark_on(end)
        logger.log(
            logging.WARNING if overdue else logging.INFO,
            "rank %d of %s has waited %.1f s for %s in %s%s",
            self._peers.rank,
            self._peers.membership.name,
            trouble.waited_s,
            "any rank" if peer is None else self._peers.name(peer),
            printable(trouble.call),
            remark,
        )
        return None

    async def _survey_answers(self, trouble: Trouble) -> dict[int, StreamReport]:
        """Like `_survey`, but waits briefly for latecomers, and keeps only the ranks that have made the call."""
        reports = await self._survey(trouble)

        async def await_call(rank: int) -> None:
            while reports[rank].started <= trouble.sequence and not self._view.is_gone(rank):
                await asyncio.sleep(_LATECOMERS_POLL_S)
                reports[rank] = await self._stream_of(rank, trouble)

        with suppress(TimeoutError):
            async with asyncio.timeout(_LATECOMERS_S):
                await asyncio.gather(*map(await_call, reports))
        return {rank: report for rank, report in reports.items() if report.calls}

    async def _judge_closed_link(self, trouble: Trouble) -> HcommError | None:
        """Tells apart a peer that is lost, one that left too early, and a network fault between live ranks."""
        peer = trouble.peer
        assert peer is not None
        self._liveness.watch_awaited(trouble.stream, peer)
        is_gone = partial(self._view.is_gone, peer)
        if not await self._liveness.until(is_gone, _CLOSED_LINK_GRACE_S):
            if shortage := current_shortage():
                return resource_error(shortage, self._peers.rank, self._peers.name(self._peers.rank))
            if not await self.inspect(peer, InspectRequest()):
                if (refusal := await self._peers.certificate_error(peer)) and not is_gone():
                    return refusal
                # A network cut can close a link before the watch on the peer times out. Give the watch that long.
                await self._liveness.until(is_gone, self._peers.settings.liveness_timeout + _ANSWER_S)
                if not is_gone() and peer in self._view.shortages:  # It answers pings, but takes no new call.
                    return resource_error(printable(self._view.shortages[peer]), peer, self._peers.name(peer))
        if not is_gone():
            complaint = f"rank {self._peers.rank} has no link to {self._peers.name(peer)}, which is alive"
            return ConnectError(f"{complaint}: {trouble.detail}; {_LINK_ADVICE}", [peer])
        if peer in self._view.losses or trouble.stream is None:
            return None
        reports = {rank: await self._stream_of(rank, trouble) for rank in (self._peers.rank, peer)}
        if self._mismatch(trouble, reports):
            return self._mismatch(trouble, reports | await self._survey_answers(trouble))
        if reports[peer].finished > trouble.sequence and trouble.symptom is Symptom.STALL:
            # It may have only just made the call, and be sending its data again after a reset or an outage.
            await asyncio.sleep(self._peers.settings.liveness_timeout)
            own = await self._stream_of(self._peers.rank, trouble)
            if own.finished > trouble.sequence or peer not in own.waiting_for:
                return None
        elif reports[peer].finished > trouble.sequence:
            complaint = f"{self._peers.name(peer)} finished {_place(trouble)} and left, but its link to rank"
            return ConnectError(f"{complaint} {self._peers.rank} lost its data: {trouble.detail}", [peer])
        return peer_left_error(
            f"{self._peers.name(peer)} left before call {reports[peer].finished} of stream {trouble.stream!r}, "
            f"but rank {self._peers.rank} needs it for {trouble.call}; every rank must make every collective call",
            self._peers.identity(peer),
        )

    async def _judge_transfer(self, trouble: Trouble) -> HcommError:
        rank, ranks = self._peers.rank, [] if trouble.peer is None else [trouble.peer]
        if trouble.symptom is Symptom.MISMATCH:
            complaint = f"a send and its receive differ: {trouble.detail}, but rank {rank} called {trouble.call}"
            return MismatchError(complaint, [rank, *ranks])
        complaint = f"rank {rank} gave up on {trouble.call} after {trouble.waited_s:g} s"
        if trouble.peer is None or trouble.peer == rank:
            return CommTimeoutError(complaint, ranks)
        end = await self._follow(trouble.peer, trouble)
        held_up = f"; {self._peers.name(end.rank)} held it up" if end.rank != trouble.peer else ""
        return CommTimeoutError(complaint + held_up + _remark_on(end), [end.rank])

    def _mismatch(self, trouble: Trouble, reports: dict[int, StreamReport]) -> MismatchError | None:
        """The error if the reports show different calls under the troubled call's sequence number.

        A call may have a preamble under the same number, so each rank has a list of records to compare.
        """
        records = {
            rank: [record for record in report.calls if record.sequence == trouble.sequence]
            for rank, report in reports.items()
        }
        for index in range(max(map(len, records.values()), default=0)):
            made: dict[int, CallRecord] = {rank: each[index] for rank, each in records.items() if index < len(each)}
            groups = group_ranks({rank: record.signature for rank, record in made.items()})
            if len(groups) > 1:
                lines = [f"{name_ranks(group)}: {printable(made[group[0]].description)}" for group in groups]
                if absent := set(range(self._peers.size)) - made.keys():
                    lines[_SHOWN_GROUPS_MAX:] = [f"{name_ranks(absent)}: not there yet"]
                shown = "".join(f"\n  {line}" for line in lines[: _SHOWN_GROUPS_MAX + 1])
                return MismatchError(f"ranks made different calls at {_place(trouble)}:{shown}", odd_ones_out(groups))
        return None

    async def _timeout(self, trouble: Trouble, reports: dict[int, StreamReport]) -> CommTimeoutError:
        """The error for a collective that timed out. It blames the ranks that are not themselves waiting for anyone."""
        waited = f"{trouble.call}, {_place(trouble)}, within {trouble.waited_s:g} s"
        # Those that are held up in an earlier call are victims as well.
        absent = [rank for rank, report in reports.items() if report.started <= trouble.sequence]
        late = [rank for rank in absent if not reports[rank].waiting_for] or absent
        if late:
            # So are those that are blocked in a transfer, or on another stream. One that was silent is not asked again.
            arrived, asked = reports.keys() - absent, [rank for rank in late if reports[rank].name]
            ends = await asyncio.gather(*(self._follow(rank, trouble, arrived) for rank in asked))
            late = sorted({*late} - {*asked} | {end.rank for end in ends})
            remark = next(filter(None, map(_remark_on, ends)), "")
            if silent := [rank for rank in late if not reports[rank].name]:
                remark += f"; that is a guess for {name_ranks(silent)}, which did not answer when asked"
            who = self._peers.name(late[0]) if len(late) == 1 else name_ranks(late)
            return CommTimeoutError(f"{who} did not arrive at {waited}{remark}", late)
        unfinished = [rank for rank, report in reports.items() if report.finished <= trouble.sequence]
        slow = [rank for rank in unfinished if not reports[rank].waiting_for]
        held_up = f"; {name_ranks(slow)} held it up" if slow else ""
        return CommTimeoutError(f"all ranks arrived, but did not finish {waited}{held_up}", slow)


def _remark_on(end: chains.ChainEnd) -> str:
    """Words to add to a message if a chain of waits has turned back."""
    return f"; rank {end.rank} is itself waiting in {printable(end.call)}, so this may be a deadlock" * bool(end.call)


def _place(trouble: Trouble) -> str:
    return f"call {trouble.sequence} of stream {trouble.stream!r}"
