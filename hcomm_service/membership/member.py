"""One rank of one communicator in one epoch, from when it has joined until it has left."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from hcomm_proto.collective.staging import Geometry
from hcomm_proto.errors import (
    ClosedError,
    ConnectError,
    HcommError,
    NotSupportedError,
    PeerLostError,
    SuspendedError,
    error_from_proto,
    error_to_proto,
    name_ranks,
    printable,
)
from hcomm_proto.limits import REASON_CHARS_MAX
from hcomm_proto.v1.peer_pb2 import InspectRequest, Loss, Notice, RankReport
from hcomm_proto.v1.rendezvous_pb2 import Past
from hcomm_service.algorithms.choice import Layout
from hcomm_service.bootstrap.peers import Peers
from hcomm_service.engine.context import Context, Symptom, Trouble
from hcomm_service.engine.engine import Engine
from hcomm_service.health.diagnosis import Diagnosis
from hcomm_service.health.liveness import Liveness
from hcomm_service.membership.broker import Broker, link_kinds
from hcomm_service.tasks import Tasks, at_most, poll_until

# Ranks that die together are named together, if we hear of them this close.
LOSS_SETTLE_S = 0.03
# When one rank stops, the others have this long to finish the calls that it had finished.
_CATCH_UP_S = 1.0
_GOODBYE_CALLS = 4
_SHOWN_LOSSES_MAX = 8


class Member:
    """Lives on the control loop, but for `engine` and `describe`."""

    def __init__(
        self, peers: Peers, unregister: Callable[[], Awaitable[None]], broke: Callable[[HcommError], None]
    ) -> None:
        self.peers = peers
        self.liveness = Liveness(peers, self._hear)
        self.broker = Broker(peers, lambda lane_id: self.engine.group(lane_id), self.liveness.view.is_gone)
        self.engine: Engine = self._make_engine()
        self.diagnosis = Diagnosis(peers, self.liveness, self.inspect)
        self.stopped = asyncio.Event()
        self.ended = asyncio.Event()
        self._unregister = unregister
        self._broke = broke
        self._loop = asyncio.get_running_loop()
        self._inquiries = Tasks()
        self._cleaning: asyncio.Task[None] | None = None
        self._ending: asyncio.Task[None] | None = None
        self._inquiries.spawn(self._watch_for_stalls())

    @property
    def is_ending(self) -> bool:
        return bool(self._ending)

    @property
    def _is_broken(self) -> bool:
        """Or about to be, by a loss that has yet to be named."""
        return bool(self.engine.failure or self.liveness.view.losses)

    @property
    def status(self) -> str:
        if isinstance(self.engine.failure, SuspendedError):
            return "cleaned" if self.engine.is_closed else "suspended"
        return "broken" if self.engine.failure else "ready"

    async def start(self, timeout_s: float) -> None:
        started = await self.liveness.start(timeout_s)
        if self.peers.has_met_before:  # There is no way back to the last epoch. If this one is broken, calls say so.
            return
        if not started:
            silent = self.liveness.missing_neighbours()
            raise ConnectError(
                f"{name_ranks(silent)} joined, but did not answer or call rank {self.peers.rank}", silent
            )
        if isinstance(self.engine.failure, ConnectError):
            raise self.engine.failure

    async def leave(self) -> None:
        """Finishes transfers, delivers what was sent, and says goodbye."""
        self._ending = self._ending or asyncio.create_task(self._leave())
        await asyncio.shield(self._ending)

    def suspend(self) -> None:
        self.check_not_ending()
        if not isinstance(self.engine.failure, SuspendedError):
            broken = self._is_broken
            self._fail(self._suspended_by(self.peers.rank))
            if not broken:
                self.liveness.publish(Notice(suspension=self.inspect(InspectRequest())))

    async def clean(self) -> None:
        self.check_not_ending()
        if not isinstance(self.engine.failure, SuspendedError):
            raise NotSupportedError(f"{self.peers.membership.name} is {self.status}; suspend it before you clean it")
        await self._drop_links()

    async def stand_down(self, *, is_resuming: bool = False) -> None:
        """Ends this epoch's traffic, without spoiling a call that peers are still finishing."""
        if not self.engine.failure:
            await at_most(self._finish_calls(leaving=not is_resuming), _CATCH_UP_S)
        if not self.engine.failure and is_resuming:
            self.suspend()
        elif not self.engine.failure:
            self._say_goodbye()
            self._fail(self._suspended_by(self.peers.rank))
        await self._drop_links()

    def break_everywhere(self, error: HcommError) -> None:
        if not self._is_broken:
            self.liveness.publish(Notice(failure=error_to_proto(error)))

    def check_not_ending(self) -> None:
        if self._ending:
            raise ClosedError(f"rank {self.peers.rank} of {self.peers.membership.name} is over")

    def past(self) -> Past:
        """This rank as it would enter the next epoch."""
        completed = {lane.stream: lane.report().finished for lane in self.engine.lanes}
        return Past(
            rank=self.peers.rank,
            epoch=self.peers.membership.epoch,
            completed={**self.engine.context.first_sequences, **completed},
        )

    def abort(self, reason: str, error: HcommError | None = None) -> None:
        """`reason` is for the other ranks, and `error` for calls here. `ended` tells when it is over."""
        reason = printable(reason)[:REASON_CHARS_MAX]
        broken = self._is_broken
        self._fail(error or ClosedError(f"rank {self.peers.rank} of {self.peers.membership.name} is over: {reason}"))
        # A rank that gives up on a broken communicator must not take the blame from the one that broke it.
        if not broken:
            self.liveness.publish(self._abort_notice(reason))
        self._ending = self._ending or asyncio.create_task(self._end())

    def inspect(self, request: InspectRequest) -> RankReport:
        if request.HasField("stream"):
            reports = [
                lane.report(sequence=request.sequence) for lane in self.engine.lanes if lane.stream == request.stream
            ]
        else:
            reports = [lane.report(latest_calls=request.latest_calls) for lane in self.engine.lanes]
        mailbox, failure = self.engine.started_mailbox, self.engine.failure
        return RankReport(
            rank=self.peers.rank,
            streams=reports,
            transfer=mailbox.report() if mailbox else None,
            error=printable(str(failure), keep="\n") if failure else None,
        )

    def describe(self) -> dict[str, Any]:
        membership, geometry = self.peers.membership, self.engine.context.geometry
        streams, carried_over = self.inspect(InspectRequest()).streams, self.engine.context.first_sequences
        return {
            "name": membership.name,
            "rank": self.peers.rank,
            "size": self.peers.size,
            "epoch": membership.epoch,
            "ranks": self.peers.describe(),
            "local_ranks": list(self.peers.local_ranks),
            "links": {
                peer: link.kind for group in self.engine.groups for peer, link in sorted(group.links.copy().items())
            },
            "buffer_size": self.peers.settings.buffer_size,
            "segment_bytes": geometry.segment_bytes,
            "streams": {name: {"started": count, "finished": count} for name, count in carried_over.items()}
            | {stream.name: {"started": stream.started, "finished": stream.finished} for stream in streams},
            "error": str(self.engine.failure) if self.engine.failure else None,
        }

    def _abort_notice(self, reason: str) -> Notice:
        """A transfer with a rank that left breaks nothing. But if its error ends this rank, that one is the cause."""
        suspects = range(self.peers.size) if PeerLostError.__name__ in reason and " left" in reason else ()
        if leavers := [rank for rank in suspects if rank != self.peers.rank and self.peers.name(rank) in reason]:
            complaint = f"{name_ranks(leavers)} left while rank {self.peers.rank} needed it, so {reason}"
            return Notice(failure=error_to_proto(PeerLostError(complaint, leavers)))
        return Notice(loss=Loss(rank=self.peers.rank, reason=reason))

    def _make_engine(self) -> Engine:
        peers, settings, infos = self.peers, self.peers.settings, self.peers.membership.members
        hosts = tuple(map(tuple, peers.servers))
        shared_memory = len(hosts) == 1 and link_kinds(*{info.link for info in infos})[0] == "shm"
        layout = Layout(
            peers.size,
            shared_memory,
            None if settings.algorithm == "auto" else settings.algorithm,
            settings.strict,
            hosts,
            # A separate daemon lends its client's staging memory to peers, and so does not use the link's buffers.
            shared_memory
            and all(info.cores.has_slow_shared_cache and not info.cores.has_local_client for info in infos),
        )
        geometry = Geometry.for_buffer(peers.rank, peers.size, settings.buffer_size)
        context = Context(
            peers.membership.epoch,
            layout,
            geometry,
            settings.timeout,
            settings.liveness_timeout,
            self._report,
            peers.name,
            peers.first_sequences(),
        )
        return Engine(context, self.broker.request, share=peers.cpu_share)

    async def _watch_for_stalls(self) -> None:
        while True:
            await asyncio.sleep(self.engine.report_stalls())

    def _report(self, trouble: Trouble) -> None:
        self._loop.call_soon_threadsafe(self._take_up, trouble)

    def _take_up(self, trouble: Trouble) -> None:
        if trouble.symptom is Symptom.INTERRUPT:
            self.abort(f"it was interrupted in {trouble.call} by {trouble.detail}")
        elif not self.engine.failure:
            self._inquiries.spawn(self._inquire(trouble))

    async def _inquire(self, trouble: Trouble) -> None:
        try:
            verdict = await self.diagnosis.judge(trouble)
        except Exception as error:  # The lane waits for a verdict, so there must be one.
            verdict = HcommError(f"rank {self.peers.rank} could not diagnose {trouble}: {error!r}")
        if verdict:
            self.break_everywhere(verdict)

    def _hear(self, notice: Notice) -> None:
        if notice.HasField("goodbye"):
            self.broker.peer_gone(notice.goodbye.rank)
            if not self.liveness.view.losses:  # Or it left because of them, and they are about to be named.
                self.engine.peer_left(notice.goodbye.rank)
        elif notice.HasField("loss"):
            self._loop.call_later(LOSS_SETTLE_S, self._break_for_losses)
        elif notice.HasField("suspension"):
            self._inquiries.spawn(self._follow_suspension(notice.suspension))
        elif not self.liveness.view.losses:
            self._break(error_from_proto(notice.failure))

    async def _follow_suspension(self, report: RankReport) -> None:
        def has_caught_up() -> bool:
            if (mailbox := self.engine.started_mailbox) and mailbox.report():
                return False
            completed = self.past().completed
            return all(completed.get(stream.name, 0) >= stream.finished for stream in report.streams)

        await asyncio.sleep(LOSS_SETTLE_S)  # For sends and receives, which have no count.
        await at_most(poll_until(has_caught_up), _CATCH_UP_S)
        if not self.engine.failure:
            self._fail(self._suspended_by(min(report.rank, self.peers.size - 1)))

    def _suspended_by(self, rank: int) -> SuspendedError:
        complaint = f"{self.peers.name(rank)} suspended {self.peers.membership.name}"
        return SuspendedError(f"{complaint}; call resume on every rank to go on", [rank])

    def _break_for_losses(self) -> None:
        losses = sorted(self.liveness.view.losses.items())
        lines = [f"{self.peers.name(rank)} was lost: {printable(why)}" for rank, why in losses[:_SHOWN_LOSSES_MAX]]
        if len(losses) > _SHOWN_LOSSES_MAX:
            lines.append(f"so were {name_ranks(rank for rank, _ in losses[_SHOWN_LOSSES_MAX:])}")
        self._break(PeerLostError("\n".join(lines), (rank for rank, _ in losses)))

    def _break(self, error: HcommError) -> None:
        if not self.engine.failure:
            self._fail(error)
            self._broke(error)

    def _fail(self, error: HcommError) -> None:
        self.engine.fail(error)
        self._inquiries.abandon()
        self.stopped.set()

    async def _finish_calls(self, *, leaving: bool = True) -> None:
        await poll_until(lambda: not any(lane.is_running for lane in self.engine.lanes))
        if leaving and (mailbox := self.engine.started_mailbox):
            mailbox.leave()
            await poll_until(mailbox.finished.is_set)

    async def _leave(self) -> None:
        await self._finish_calls()
        self.broker.stop_accepting()
        if not self.engine.failure:
            self._say_goodbye()
            await at_most(self._deliver(), self.peers.settings.timeout)
        self._fail(ClosedError(f"communicator {self.peers.membership.name} was destroyed"))
        await self._end()

    def _say_goodbye(self) -> None:
        self.liveness.publish(Notice(goodbye=self.inspect(InspectRequest(latest_calls=_GOODBYE_CALLS))))

    async def _deliver(self) -> None:
        links = [link for group in self.engine.groups for link in group.links.values()]
        failure = self.engine.failure

        def delivered() -> bool:
            links[:] = [link for link in links if not link.finish() and not self.liveness.view.is_gone(link.peer)]
            return not links or self.engine.failure is not failure

        await poll_until(delivered)

    async def _drop_links(self) -> None:
        async def drop() -> None:
            await poll_until(self.engine.is_idle)
            self.broker.stop_accepting()
            if isinstance(self.engine.failure, SuspendedError):
                await at_most(self._deliver(), _CATCH_UP_S)
            await self.broker.close()
            self.engine.close()

        self._cleaning = self._cleaning or asyncio.create_task(drop())
        await asyncio.shield(self._cleaning)

    async def _end(self) -> None:
        self._say_goodbye()  # Unless we have said that we are lost.
        await self._inquiries.cancel()
        await self.liveness.close()
        await self._drop_links()
        await self._unregister()
        self.ended.set()
