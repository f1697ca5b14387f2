"""Ties each member of a separate daemon to the client that uses it.

A client holds its lease by keeping its joining call open. If that call ends early, the client has died. A client on
TCP is also lost if its host falls silent. The rank is then aborted, or, with `reattach_timeout`, its place is kept for
a restarted client to take over.
"""

import asyncio
import secrets
import time
from dataclasses import asdict, dataclass, field, replace

from hcomm_proto import clock
from hcomm_proto.config.settings import Settings
from hcomm_proto.errors import ClosedError, DaemonLostError, HcommError, InvalidArgumentError, NotFoundError, name_ranks
from hcomm_proto.ipc.regions import Region
from hcomm_proto.limits import DATA_PROTOCOL_VERSION
from hcomm_proto.v1.daemon_pb2 import ClientState, CommInfo
from hcomm_service.frontend.client_hosts import wait_while_host_answers
from hcomm_service.frontend.errors import ClientSilentError
from hcomm_service.frontend.pipes import Pipe, StreamPipe
from hcomm_service.membership.member import Member
from hcomm_service.net import interceptor
from hcomm_service.net.calls import shielded
from hcomm_service.tasks import at_most, poll_until

_HANDLE_BYTES = 16
# The threads that serve a client end at once when it goes, unless they are in a call.
_PIPES_END_S = 0.5
# A daemon that wakes from a freeze notices within this time that its client has hung up.
_WAKING_S = 1.0


@dataclass(eq=False)
class Lease:
    """A member, and its client's state. `pipes` has one pipe for each stream, and one under "" for transfers."""

    member: Member
    state: ClientState = field(default_factory=ClientState)
    workspaces: dict[str, tuple[Region, int]] = field(default_factory=dict)  # Each with its size in bytes.
    pipes: dict[str, Pipe] = field(default_factory=dict, init=False)
    # The client destroyed or reconfigured the communicator, so the lease ends with OK.
    ended_well: bool = field(default=False, init=False)
    # Once the client has gone: the task that decides whether its place is kept.
    releasing: asyncio.Task[None] | None = field(default=None, init=False)

    def abort(self, reason: str, error: HcommError | None = None, *, because_of: HcommError | None = None) -> None:
        """Aborts the member, with the arguments of `Member.abort`, and stops serving its client."""
        self.member.abort(reason, error, because_of=because_of)
        self.stop_pipes()

    def stop_pipes(self) -> None:
        for pipe in list(self.pipes.values()):
            pipe.stop_receiving()


class Leases:
    """A daemon's leases. Clients name theirs by a random handle. Indexing by an unknown one raises ClosedError."""

    def __init__(self) -> None:
        self._held: dict[bytes, Lease] = {}
        self._releasing: set[Lease] = set()
        self._kept: dict[Lease, asyncio.TimerHandle] = {}

    def get(self, handle: bytes) -> Lease | None:
        lease = self._held.get(handle)
        return None if lease and lease.releasing else lease

    def __getitem__(self, handle: bytes) -> Lease:
        if lease := self.get(handle):
            return lease
        raise ClosedError("the daemon has no such communicator: it was destroyed or aborted")

    def abort_all(self, reason: str, error: HcommError) -> None:
        for lease in self._held.values():
            lease.abort(reason, error)

    async def hold(self, lease: Lease, context: interceptor.RpcContext, daemon_settings: Settings) -> None:
        """Sends the client its handle, and holds the lease until the member ends or the client is lost."""
        member, handle = lease.member, secrets.token_bytes(_HANDLE_BYTES)
        self._held[handle] = lease
        info = CommInfo(
            handle=handle,
            name=member.peers.membership.name,
            previous=[info.past for info in member.peers.membership.members],
            config=member.peers.settings.to_proto(),
            client_state=lease.state,
            data_protocol_version=DATA_PROTOCOL_VERSION,
            **asdict(member.engine.share),
            **member.engine.context.geometry._asdict(),
        )
        reason, peer, listen = "", context.peer(), daemon_settings.listen
        try:
            await shielded(context.write(info))
            if listen and peer.startswith("ipv"):
                await wait_while_host_answers(member.ended, peer, listen.port, daemon_settings.liveness_timeout)
            else:
                await member.ended.wait()
        except ClientSilentError as silence:
            reason = f"its client {silence}"
            for pipe in list(lease.pipes.values()):
                if isinstance(pipe, StreamPipe):
                    pipe.abandon(silence)
            raise DaemonLostError(f"the daemon gave up on this client, which {silence}") from None
        finally:
            del self._held[handle]
            self.release(lease, reason or _why_client_went(member.peers.settings.liveness_timeout))
        if not lease.ended_well and member.engine.failure:
            raise member.engine.failure

    def release(self, lease: Lease, reason: str, because_of: HcommError | None = None) -> None:
        """Handles the end of a client: keeps its place if `reattach_timeout` allows, and otherwise aborts the rank."""
        member = lease.member
        if lease.releasing:
            return
        if member.peers.settings.reattach_timeout and not member.is_ending:
            self._releasing.add(lease)
            lease.releasing = asyncio.create_task(self._keep_if_idle(lease, reason, because_of))
        elif not member.ended.is_set():
            member.abort(reason, because_of=because_of)
        lease.stop_pipes()

    async def take_over(self, name: str, rank: int | None) -> Lease:
        """Gives a new client the place that was kept for `rank` of the communicator `name`."""

        def matching(leases: list[Lease]) -> list[Lease]:
            named = (each for each in leases if each.member.peers.membership.name == name and not each.member.is_ending)
            return [each for each in named if rank in (None, each.member.peers.rank)]

        def kept() -> list[Lease]:
            return matching(list(self._kept))

        def in_use() -> list[Lease]:
            return matching([*filter(None, map(self.get, self._held)), *self._releasing])

        # The new client may arrive before this daemon has noticed that the old one died.
        if waits_s := [each.member.peers.settings.liveness_timeout for each in in_use()]:
            await at_most(poll_until(lambda: bool(kept()) or not in_use()), max(waits_s) + 2 * _PIPES_END_S)
        if len(found := kept()) > 1:
            ranks = name_ranks(each.member.peers.rank for each in found)
            raise InvalidArgumentError(f"this daemon keeps {ranks} of {name!r}; say which with `rank`")
        if not found and in_use():
            raise InvalidArgumentError(f"the client of {name!r} on this daemon is still running; end it first")
        if not found:
            raise NotFoundError(
                f"this daemon keeps no place{f' for rank {rank}' * (rank is not None)} in {name!r}; it does so only "
                "for `reattach_timeout` seconds, after a client died between calls, "
                "and never for one that has registered an array for one-sided access"
            )
        self._kept.pop(found[0]).cancel()
        return replace(found[0])

    async def _keep_if_idle(self, lease: Lease, reason: str, because_of: HcommError | None) -> None:
        """Keeps the place for `reattach_timeout`, unless the client died in a call, which cannot be taken over."""
        member, timeout_s = lease.member, lease.member.peers.settings.reattach_timeout
        await at_most(poll_until(lambda: not lease.pipes), _PIPES_END_S)
        self._releasing.remove(lease)
        reports = [lane.report() for lane in member.engine.lanes]
        is_in_call = not member.engine.failure and any(report.started != report.finished for report in reports)
        if lease.pipes or is_in_call:
            member.abort(f"{reason}, in the middle of a call", because_of=because_of)
            return

        def give_up() -> None:
            del self._kept[lease]
            member.abort(
                f"{reason}, and none attached within {timeout_s:g} s (reattach_timeout)", because_of=because_of
            )

        self._kept[lease] = asyncio.get_running_loop().call_later(timeout_s, give_up)


def _why_client_went(liveness_timeout_s: float) -> str:
    """A client also hangs up on a daemon that is frozen for `liveness_timeout`. Its death would look the same."""
    if clock.paused_since_s(time.monotonic() - liveness_timeout_s - _WAKING_S) >= liveness_timeout_s:
        return "its daemon was frozen, and its client gave up on it, or else exited or was killed"
    return "its client exited or was killed"
