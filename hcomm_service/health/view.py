"""Who is gone, and whom to watch: the rules of liveness, with no network and no clock."""

from hcomm_proto.v1.peer_pb2 import Notice, RankReport

# How far to look for a rank to watch in place of one that is gone. With no limit, all would pick the first after a gap.
_STAND_INS_MAX = 2


class LivenessView:
    """What one rank knows about which ranks are gone."""

    def __init__(self, rank: int, size: int) -> None:
        # Every notice so far, in order. Each rank that watches this one is sent all of them.
        self.notices: list[Notice] = []
        # Ranks that died, fell silent or aborted, each with the reason.
        self.losses: dict[int, str] = {}
        # Ranks that left in good order, each with its last report.
        self.goodbyes: dict[int, RankReport] = {}
        # Ranks that did not answer when we came to watch them. They may have left, with the news still on its way.
        self.unanswering: set[int] = set()
        # For each stream (None for sends and receives), the rank that it last stalled on.
        self.awaited: dict[str | None, int] = {}
        self._rank = rank
        self._size = size
        self.heard_failure = False

    def is_gone(self, rank: int) -> bool:
        """Whether a rank is lost, or has left in good order."""
        return rank in self.losses or rank in self.goodbyes

    def hear(self, notice: Notice) -> bool:
        """Records a notice, and returns whether it was new.

        Only the first loss or goodbye of each rank counts, and only the first failure or suspension of the
        communicator.
        """
        match notice.WhichOneof("kind"):
            case "loss" if notice.loss.rank < self._size and not self.is_gone(notice.loss.rank):
                self.losses[notice.loss.rank] = notice.loss.reason
            case "goodbye" if notice.goodbye.rank < self._size and not self.is_gone(notice.goodbye.rank):
                self.goodbyes[notice.goodbye.rank] = notice.goodbye
            case "failure" | "suspension" if not self.heard_failure:
                self.heard_failure = True
            case _:
                return False
        self.notices.append(notice)
        return True

    def to_watch(self) -> set[int]:
        """The ranks that this one should be watching now.

        They are the next rank that is not gone, so that notices reach everyone; one at each power of two ahead, so that
        they take O(log n) hops; and any rank that a call has stalled on.
        """
        ranks = {rank for rank in self.awaited.values() if not self.is_gone(rank)}
        spans = [range(distance, min(distance + _STAND_INS_MAX + 1, 2 * distance)) for distance in self._distances()]
        for span in (range(1, self._size), *spans):
            for distance in span:
                rank = (self._rank + distance) % self._size
                if distance < self._size and not self.is_gone(rank) and rank not in self.unanswering:
                    ranks.add(rank)
                    break
        return ranks - {self._rank}

    def first_watchers(self) -> set[int]:
        """The ranks that watch this one while no rank is gone."""
        return {(self._rank - distance) % self._size for distance in self._distances()}

    def _distances(self) -> list[int]:
        return [1 << power for power in range((self._size - 1).bit_length())]
