"""One rank of one communicator in one epoch, from when it has joined until it has left."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Any

from hcomm_proto.collective.staging import Geometry
from hcomm_proto.errors import (
    AuthError,
    Cause,
    ClosedError,
    ConnectError,
    HcommError,
    NotSupportedError,
    PeerLostError,
    SuspendedError,
    error_from_proto,
    error_to_proto,
    name_ranks,
    peer_left_error,
    printable,
)
from hcomm_proto.limits import REASON_CHARS_MAX
from hcomm_proto.resources import current_shortage, resource_error
from hcomm_proto.v1.peer_pb2 import Departure, InspectRequest, Loss, Notice, RankReport, Shortage
from hcomm_proto.v1.rendezvous_pb2 import Past
from hcomm_service.algorithms.choice import Layout
from hcomm_service.bootstrap.peers import Peers
from hcomm_service.engine.context import Context, Symptom, Trouble
from hcomm_service.engine.engine import Engine
from hcomm_service.health.diagnosis import Diagnosis
from hcomm_service.health.liveness import LAST_NEWS_S_MAX, Liveness
from hcomm_service.membership import reports
from hcomm_service.membership.broker import Broker, link_kinds
from hcomm_service.tasks import Tasks, at_most, poll_until

# After hearing of a loss, wait this long before failing calls, so that one error names ranks that died together.
LOSS_SETTLE_S = 0.03
# When one rank stops, the others have this long to finish the calls that it had finished.
_CATCH_UP_S = 1.0
_GOODBYE_CALLS = 4
_SHOWN_LOSSES_MAX = 8

logger = logging.getLogger("hcomm")


class Member:
    """Runs a rank for one epoch: it owns the engine, and fails it when a peer is lost or a call goes wrong.

    Use it only on the control loop, except for `engine` and `describe`, which any thread may use.
    """

    def __init__(
        self,
        peers: Peers,
        unregister: Callable[[], Awaitable[None]],
        broke: Callable[[HcommError], None],
        abstain: Callable[[], bool],
    ) -> None:
        """Makes the member. `start` must follow.

        Args:
            peers: The epoch's membership.
            unregister: Awaited when the rank has left.
            broke: Told of a failure that breaks the communicator.
            abstain: Gives up the rank's vote on the next membership, and returns whether it still could.
        """
        self.peers = peers
        self.liveness = Liveness(peers, self._on_notice, reopened=self._note_reopened_watch)
        self.broker = Broker(
            peers, lambda lane_id: self.engine.group(lane_id), self.liveness.view, self.break_everywhere
        )
        self.engine: Engine = self._make_engine()
        self.diagnosis = Diagnosis(peers, self.liveness, self.inspect)
        # Set once calls are refused, for whatever reason.
        self.stopped = asyncio.Event()
        # Set once the rank has left, and all that it held is freed.
        self.ended = asyncio.Event()
        self._unregister = unregister
        self._broke = broke
        self._abstain = abstain
        self._loop = asyncio.get_running_loop()
        self._tasks = Tasks()
        self._cleaning: asyncio.Task[None] | None = None
        self._ending: asyncio.Task[None] | None = None
        self._tasks.spawn(self._watch_for_stalls())
        infos = peers.membership.members
        if infos[peers.rank].HasField("past") and not all(info.HasField("past") for info in infos):
            self._tasks.spawn(self._confirm_newcomers())

    @property
    def is_ending(self) -> bool:
        """Whether the rank has begun to leave or to abort."""
        return bool(self._ending)

    @property
    def _is_broken(self) -> bool:
        """Whether calls have been failed, or are about to be for a loss that has just been heard of."""
        return bool(self.engine.failure or self.liveness.view.losses)

    @property
    def status(self) -> str:
        """One of "ready", "suspended", "cleaned" and "broken"."""
        if isinstance(self.engine.failure, SuspendedError):
            return "cleaned" if self.engine.is_closed else "suspended"
        return "broken" if self.engine.failure else "ready"

    async def start(self, timeout_s: float) -> None:
        """Starts failure detection. After a rendezvous, raises ConnectError if a neighbour cannot be reached."""
        started = await self.liveness.start(timeout_s)
        if self.peers.is_reconfigured:
            return  # There is no way back to the last epoch. If this one is broken, its calls will say so.
        if not started:
            silent = self.liveness.missing_neighbours()
            raise ConnectError(
                f"{name_ranks(silent)} joined, but did not answer or call rank {self.peers.rank}", silent
            )
        if isinstance(self.engine.failure, ConnectError | AuthError):
            raise self.engine.failure

    async def leave(self, *, is_replaced: bool = False) -> None:
        """Finishes transfers, delivers what was sent, and says goodbye. `is_replaced` if it goes on in a new epoch."""
        self._ending = self._ending or asyncio.create_task(self._leave(is_replaced))
        await asyncio.shield(self._ending)

    def suspend(self) -> None:
        """Ends calls with SuspendedError, here and then on every rank."""
        self.check_not_ending()
        if not isinstance(self.engine.failure, SuspendedError):
            broken = self._is_broken
            self._fail(self._suspended_by(self.peers.rank))
            if not broken:
                self.liveness.publish(Notice(suspension=self.inspect(InspectRequest())))

    async def clean(self) -> None:
        """Frees the links of a suspended communicator."""
        self.check_not_ending()
        if not isinstance(self.engine.failure, SuspendedError):
            raise NotSupportedError(f"{self.peers.membership.name} is {self.status}; suspend it before you clean it")
        await self._drop_links()

    async def quiesce(self, *, is_resuming: bool = False) -> None:
        """Ends this epoch's traffic for a reconfiguration, without spoiling a call that peers are still finishing."""
        if not self.engine.failure:
            await at_most(self._finish_calls(leaving=not is_resuming), _CATCH_UP_S)
        if not self.engine.failure and is_resuming:
            self.suspend()
        elif not self.engine.failure:
            self._say_goodbye()
            self._fail(self._suspended_by(self.peers.rank))
        await self._drop_links()

    def break_everywhere(self, error: HcommError) -> None:
        """Fails the communicator with `error` on every rank, unless it is broken already."""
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

    def abort(self, reason: str, error: HcommError | None = None, *, because_of: HcommError | None = None) -> None:
        """Ends this rank at once, and tells the others. `ended` is set when that is done.

        Args:
            reason: What the other ranks' error messages say.
            error: What calls on this rank raise. The default is a ClosedError.
            because_of: The failure that led to the abort, if any. It may shift the blame: see `abort_notice`.
        """
        reason = printable(reason)[:REASON_CHARS_MAX]
        broken = self._is_broken
        self._fail(error or ClosedError(f"rank {self.peers.rank} of {self.peers.membership.name} is over: {reason}"))
        # A rank that gives up on a broken communicator must not take the blame from the one that broke it.
        if not broken:
            self.liveness.publish(abort_notice(self.peers, reason, because_of))
        self._ending = self._ending or asyncio.create_task(self._end(LAST_NEWS_S_MAX))

    def inspect(self, request: InspectRequest) -> RankReport:
        return reports.inspect(self.peers, self.engine, request)

    def describe(self) -> dict[str, Any]:
        return reports.describe(self.peers, self.engine, self.broker.reconnections.counts.copy())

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
            peers.has_long_links,
        )
        geometry = Geometry.for_buffer(
            peers.rank, peers.size, settings.buffer_size, has_long_links=peers.has_long_links
        )
        context = Context(
            peers.membership.epoch,
            layout,
            geometry,
            settings.timeout,
            settings.liveness_timeout,
            self._report,
            peers.name,
            peers.first_sequences(),
            peers.identity,
            # Long links share half of the buffer.
            settings.buffer_size // 2 // max(peers.size - 1, 1) if peers.has_long_links else 0,
        )
        return Engine(context, self.broker.request, share=peers.cpu_share)

    async def _watch_for_stalls(self) -> None:
        while True:
            await asyncio.sleep(self.engine.report_stalls())
            self.broker.check_links()
            if self.peers.rank not in self.liveness.view.shortages and (shortage := current_shortage()):
                self.liveness.publish(Notice(shortage=Shortage(rank=self.peers.rank, description=shortage)))

    async def _confirm_newcomers(self) -> None:
        """Once a call has finished, lets the newcomers count in full. `Quorum.is_quorum` says why they do not before.

        It is cancelled when calls fail, and so never confirms after this rank has asked to shrink.
        """
        view = self.liveness.view
        await poll_until(lambda: view.is_confirmed or any(lane.sequence for lane in self.engine.lanes))
        self.liveness.publish(Notice(confirmation=self.peers.rank))

    def _note_reopened_watch(self, peer: int, reason: str, was_reset: bool) -> None:
        # Silence is no fault of the network if either rank was only paused.
        self.broker.reconnections.note("control", peer, reason, logging.WARNING if was_reset else logging.INFO)

    def _report(self, trouble: Trouble) -> None:
        """Passes a problem from one of the engine's threads to the control loop."""
        self._loop.call_soon_threadsafe(self._on_trouble, trouble)

    def _on_trouble(self, trouble: Trouble) -> None:
        if trouble.shortage:
            rank, shortage = self.peers.rank, f"{trouble.shortage} ({trouble.detail} in {trouble.call})"
            self.break_everywhere(resource_error(shortage[:REASON_CHARS_MAX], rank, self.peers.name(rank)))
        elif trouble.symptom is Symptom.INTERRUPT:
            self.abort(f"it was interrupted in {trouble.call} by {trouble.detail}")
        elif not self.engine.failure:
            self._tasks.spawn(self._diagnose(trouble))

    async def _diagnose(self, trouble: Trouble) -> None:
        try:
            verdict = await self.diagnosis.judge(trouble)
        except Exception as error:  # The lane waits for a verdict, so there must be one.
            verdict = HcommError(f"rank {self.peers.rank} could not diagnose {trouble}: {error!r}")
        if verdict:
            self.break_everywhere(verdict)

    def _on_notice(self, notice: Notice) -> None:
        """Acts on a new notice, whether it came from another rank or from this one."""
        if notice.HasField("goodbye"):
            self.broker.peer_gone(notice.goodbye.rank)
            # After a loss, it probably left because of that, and calls are about to fail with the loss instead.
            if not self.liveness.view.losses:
                self.engine.peer_left(notice.goodbye.rank)
        elif notice.HasField("loss"):
            self._loop.call_later(LOSS_SETTLE_S, self._break_for_losses)
        elif notice.HasField("suspension"):
            self._tasks.spawn(self._follow_suspension(notice.suspension))
        elif notice.HasField("failure") and not self.liveness.view.losses:
            self._break(error_from_proto(notice.failure))

    async def _follow_suspension(self, report: RankReport) -> None:
        """Suspends this rank too, once it has finished the calls that the suspending rank had finished."""

        def has_caught_up() -> bool:
            if (mailbox := self.engine.started_mailbox) and mailbox.report():
                return False
            completed = self.past().completed
            return all(completed.get(stream.name, 0) >= stream.finished for stream in report.streams)

        await asyncio.sleep(LOSS_SETTLE_S)  # Time for sends and receives, which have no count to catch up with.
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
        """Fails calls, and reports the failure to the daemon. Only the first failure counts."""
        if not self.engine.failure:
            self._fail(error)
            self._broke(error)

    def _fail(self, error: HcommError) -> None:
        """Ends running calls with `error`, and refuses later ones."""
        self.engine.fail(error)
        self._tasks.abandon()
        self.stopped.set()

    async def _finish_calls(self, *, leaving: bool = True) -> None:
        await poll_until(lambda: not any(lane.is_running for lane in self.engine.lanes))
        if leaving and (mailbox := self.engine.started_mailbox):
            mailbox.leave()
            await poll_until(mailbox.finished.is_set)

    async def _leave(self, is_replaced: bool) -> None:
        await self._finish_calls()
        self.broker.stop_accepting()
        self._depart(abstains=not is_replaced and self._abstain())
        if not self.engine.failure:
            await at_most(self._deliver(), self.peers.settings.timeout)
            self._warn_of_lost_frames()
        self._fail(ClosedError(f"communicator {self.peers.membership.name} was destroyed"))
        await self._end(0 if is_replaced else self.peers.settings.liveness_timeout)

    def _depart(self, *, abstains: bool = False) -> None:
        self._say_goodbye()  # This is ignored if the rank has already reported itself lost.
        self.liveness.publish(Notice(departure=Departure(rank=self.peers.rank, abstains=abstains)))

    def _say_goodbye(self) -> None:
        self.liveness.publish(Notice(goodbye=self.inspect(InspectRequest(latest_calls=_GOODBYE_CALLS))))

    async def _deliver(self) -> None:
        """Waits until what was sent has been delivered, or its receiver is gone, or there is a new failure."""
        links = [link for group in self.engine.groups for link in group.links.values()]
        failure = self.engine.failure

        def delivered() -> bool:
            links[:] = [link for link in links if not link.finish() and not self.liveness.view.is_gone(link.peer)]
            return not links or self.engine.failure is not failure

        await poll_until(delivered)

    def _warn_of_lost_frames(self) -> None:
        """Only a receiver can tell whether it needed them, so this breaks nothing."""
        links = [link for group in self.engine.groups for link in group.links.values()]
        peers = {link.peer for link in links if not self.liveness.view.is_gone(link.peer) and link.has_lost_frames()}
        if peers and not self.engine.failure:
            logger.warning(
                "rank %d of %s is leaving, but what it sent last may not have reached %s: the link was cut, or was not "
                "read within `timeout`",
                self.peers.rank,
                self.peers.membership.name,
                name_ranks(peers),
            )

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

    async def _end(self, hand_over_s: float) -> None:
        """Frees all that the rank holds. It is the last step of both leaving and aborting.

        `hand_over_s` is how long it may take to pass on its news.
        """
        self._depart()
        await self._tasks.cancel()
        if hand_over_s:
            await self.liveness.hand_over(hand_over_s)
        await self.liveness.close()
        await self._drop_links()
        await self._unregister()
        self.ended.set()


def abort_notice(peers: Peers, reason: str, because_of: HcommError | None) -> Notice:
    """What an aborting rank tells the others. Usually that is that it is lost.

    A transfer with a rank that has left fails without breaking the communicator. If that error then ends this rank,
    the rank that left is the one to blame. The error may come from another communicator, where rank numbers mean
    other processes, so a culprit counts only if it is the same process under the same number here.
    """
    culprits = because_of.culprits if because_of and because_of.cause is Cause.PEER_LEFT else ()
    others = (each for each in culprits if each.rank != peers.rank and each.rank < peers.size)
    if leavers := [each for each in others if each == peers.identity(each.rank)]:
        complaint = f"{name_ranks(each.rank for each in leavers)} left while rank {peers.rank} needed it, so {reason}"
        return Notice(failure=error_to_proto(peer_left_error(complaint, *leavers)))
    return Notice(loss=Loss(rank=peers.rank, reason=reason))
