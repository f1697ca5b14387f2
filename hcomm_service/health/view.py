"""Who is gone, and whom to watch: the rules of liveness, with no network and no clock."""

from collections.abc import Iterable, Iterator

from hcomm_proto.v1.peer_pb2 import Notice, RankReport

# How far to look for a rank to watch in place of one that is gone. With no limit, all would pick the first after a gap.
_STAND_INS_MAX = 2


class LivenessView:
    """What one rank knows about which ranks are gone."""

    def __init__(self, rank: int, size: int) -> None:
        # Every notice so far, in order. They are always passed on in that order. So whoever has heard of a rank's
        # departure has also heard all that the rank knew until then.
        self.notices: list[Notice] = []
        # Ranks that died, fell silent or aborted, each with the reason.
        self.losses: dict[int, str] = {}
        # Ranks that will make no more calls, each with its last report. They have left, or are in a reconfiguration.
        self.goodbyes: dict[int, RankReport] = {}
        # Ranks that pass on no more news, and those of them that a majority need not include.
        self.departures: set[int] = set()
        self.abstainers: set[int] = set()
        # Ranks that have run out of something, each with what it is.
        self.shortages: dict[int, str] = {}
        # Ranks that did not answer when we came to watch them. They may have left, with the news still on its way.
        self.unanswering: set[int] = set()
        # For each stream (None for sends and receives), the rank that it last stalled on.
        self.awaited: dict[str | None, int] = {}
        self.heard_failure = False
        # Whether the newcomers of this epoch count in full. See `Notice.confirmation`.
        self.is_confirmed = False
        self._rank = rank
        self._size = size

    def is_gone(self, rank: int) -> bool:
        """Whether a rank will make no more calls: it is lost, or has said goodbye."""
        return rank in self.losses or rank in self.goodbyes

    def carries_news(self, rank: int) -> bool:
        """Whether a rank can be relied on to keep notices and pass them on."""
        return rank not in self.losses and rank not in self.departures

    def hear(self, notice: Notice) -> bool:
        """Records a notice, and returns whether it was new.

        Only the first loss or goodbye of each rank counts, and only the first failure or suspension of the
        communicator.
        """
        kind, rank = _subject_of(notice)
        if rank >= self._size:
            return False
        match kind:
            case "loss" if not self.is_gone(rank):
                self.losses[rank] = notice.loss.reason
            case "goodbye" if not self.is_gone(rank):
                self.goodbyes[rank] = notice.goodbye
            case "departure" if rank not in self.departures:
                self.departures.add(rank)
                if notice.departure.abstains:
                    self.abstainers.add(rank)
            case "shortage" if rank not in self.shortages:
                self.shortages[rank] = notice.shortage.description
            # Whoever has heard that a rank left must have heard of its confirmation too, so none may come after.
            case "confirmation" if not self.is_confirmed and notice.confirmation not in self.departures:
                self.is_confirmed = True
            case "failure" | "suspension" if not self.heard_failure:
                self.heard_failure = True
            case _:
                return False
        self.notices.append(notice)
        return True

    def notices_beyond(self, known: Iterable[Notice]) -> list[Notice]:
        """The notices that would be new to a rank which has `known`."""
        subjects = set(map(_subject_of, known))
        return [notice for notice in self.notices if _subject_of(notice) not in subjects]

    def to_watch(self) -> set[int]:
        """The ranks that this one should be watching now.

        They are the next rank that carries news, so that notices reach everyone; one at each power of two ahead, so
        that they take O(log n) hops; and any rank that a call has stalled on.
        """
        ranks = {rank for rank in self.awaited.values() if not self.is_gone(rank)}
        spans = [range(distance, min(distance + _STAND_INS_MAX + 1, 2 * distance)) for distance in self._distances()]
        for span in (range(1, self._size), *spans):
            for distance in span:
                rank = (self._rank + distance) % self._size
                if distance < self._size and self.carries_news(rank) and rank not in self.unanswering:
                    ranks.add(rank)
                    break
        return ranks - {self._rank}

    def successors(self, rank: int) -> Iterator[int]:
        """The other ranks that carry news, in ring order after `rank`.

        They go on past this rank: if it was out of reach when `rank` left, the news went to a later one.
        """
        for distance in range(1, self._size):
            if (successor := (rank + distance) % self._size) != self._rank and self.carries_news(successor):
                yield successor

    def first_watchers(self) -> set[int]:
        """The ranks that watch this one while no rank is gone."""
        return {(self._rank - distance) % self._size for distance in self._distances()}

    def _distances(self) -> list[int]:
        return [1 << power for power in range((self._size - 1).bit_length())]


def _subject_of(notice: Notice) -> tuple[str | None, int]:
    """A notice's kind, and the rank that it is about. That is 0 for a notice about the whole communicator."""
    kind = notice.WhichOneof("kind")
    return kind, getattr(notice, kind).rank if kind in ("loss", "goodbye", "departure", "shortage") else 0
