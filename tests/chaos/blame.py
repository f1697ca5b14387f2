"""Which errors are true, given the faults that struck. Processes are known by their pids, and times are monotonic.

A frozen or cut-off rank is *isolated*. It cannot tell its own fault from that of the others, so it may name any rank,
but only with a cause that isolation can mimic. Every other rank must name only ranks that a fault had struck by then,
with a cause that fits that fault, and must stay in the job.

There is one more true thing to say of a healthy rank: that it has left the epoch, once it has gone to `shrink` after an
error of its own.
"""

import re
from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple

from chaos import ChaosError


class Fate(StrEnum):
    KILLED = "killed"
    FROZEN = "frozen"
    CUT_OFF = "cut off"
    LEFT = "left"


class Strike(NamedTuple):
    """What a fault did to one rank. `pid` is the client's, even if the fault struck its daemon."""

    fate: Fate
    pid: int
    time_s: float


class Complaint(NamedTuple):
    """An error that rank `pid` got from `call`, which is "work", "shrink" or "join". `blamed` has pids too."""

    pid: int
    time_s: float
    epoch: int | None
    call: str
    error: str
    message: str
    blamed: Sequence[int]


class Cause(NamedTuple):
    """Words of an error message, and the fates that make them true."""

    words: str
    fates: set[Fate]
    # Whether an isolated rank may say so of any rank. It may not if only the named rank or its daemon could know.
    isolation_mimics: bool = True


_ISOLATING = {Fate.FROZEN, Fate.CUT_OFF}
_ERRORS = {"PeerLostError", "ConnectError"}
# The first that matches counts.
CAUSES = (
    Cause("its client exited or was killed", {Fate.KILLED}, isolation_mimics=False),
    Cause("its client gave up on it, or else", {Fate.FROZEN, Fate.KILLED}, isolation_mimics=False),
    Cause("it aborted|it is excluded", _ISOLATING, isolation_mimics=False),
    Cause("is excluded from", _ISOLATING),
    Cause("gone or out of reach|cannot grow .* without|gave up on grow", set(Fate)),
    Cause("killed, or its network is cut", {Fate.KILLED, Fate.CUT_OFF}),
    Cause("was killed", {Fate.KILLED}, isolation_mimics=False),
    Cause("was silent", _ISOLATING),
    Cause("has no link to|cannot reach", _ISOLATING),
    Cause(r"\bleft\b", {Fate.LEFT}),
)


def check(complaints: Sequence[Complaint], strikes: Sequence[Strike]) -> None:
    """Raises ChaosError for the first untrue complaint. Both lists start from a moment when the job was healthy."""
    for complaint in sorted(complaints, key=lambda complaint: complaint.time_s):
        if verdict := _verdict(complaint, complaints, [each for each in strikes if each.time_s <= complaint.time_s]):
            raise ChaosError(
                f"{verdict}. At {complaint.time_s:.3f}, pid {complaint.pid} got this from {complaint.call}: "
                f"{complaint.error}: {complaint.message}"
            )


def _verdict(complaint: Complaint, complaints: Sequence[Complaint], strikes: Sequence[Strike]) -> str | None:
    if not strikes:
        return "a false alarm: no fault had struck"
    own_fates = _fates(complaint.pid, strikes)
    is_isolated = bool(own_fates & _ISOLATING)
    if complaint.error not in _ERRORS and not (complaint.error == "DaemonLostError" and Fate.FROZEN in own_fates):
        return "no fault explains an error of this type"
    if not is_isolated and complaint.call != "work":
        return "a healthy rank was kept out of the job"
    if not is_isolated and not complaint.blamed:
        return "an error names no rank"
    for pid in complaint.blamed:
        words = next((line for line in complaint.message.splitlines() if f"pid {pid})" in line), complaint.message)
        cause = next((cause for cause in CAUSES if re.search(cause.words, words)), None)
        fates = _fates(pid, strikes)
        if not cause:
            return "chaos.blame.CAUSES lacks the cause that an error states"
        if cause.fates & fates or (is_isolated and cause.isolation_mimics):
            continue
        if cause.fates == {Fate.LEFT} and _has_gone_to_shrink(pid, complaint, complaints):
            continue
        if not fates:
            return f"a wrong name: no fault had struck pid {pid}"
        return f"a wrong cause: pid {pid} was only {' and '.join(sorted(fates))}"
    return None


def _fates(pid: int, strikes: Sequence[Strike]) -> set[Fate]:
    return {strike.fate for strike in strikes if strike.pid == pid}


def _has_gone_to_shrink(pid: int, later: Complaint, complaints: Sequence[Complaint]) -> bool:
    return any((each.pid, each.epoch) == (pid, later.epoch) and each.time_s <= later.time_s for each in complaints)
