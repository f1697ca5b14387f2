"""Who is gone, and whom to watch: the rules of liveness, with no network and no clock."""

from hcomm_proto.v1.peer_pb2 import Notice, RankReport

# How far to look for a rank to watch in place of one that is gone. With no limit, all would pick the first after a gap.
_STAND_INS_MAX = 2


class LivenessView:
    def __init__(self, rank: int, size: int) -> None:
        # Everything heard, in order. Those who watch us are sent all of it.
        self.notices: list[Notice] = []
        self.losses: dict[int, str] = {}
        self.goodbyes: dict[int, RankReport] = {}
        # Ranks that did not answer when we came to watch them. They may have left, with the news still on its way.
        self.unanswering: set[int] = set()
        # For each lane, the rank that it last stalled on.
        self.awaited: dict[str | None, int] = {}
        self._rank = rank
        self._size = size
        self.heard_failure = False

    def is_gone(self, rank: int) -> bool:
        return rank in self.losses or rank in self.goodbyes

    def hear(self, notice: Notice) -> bool:
        """Whether it is news. The first word on a rank stands, and so does the first failure or suspension."""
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
        """The next rank, so that news reaches all, and one at each power of two ahead, so that it takes log n hops."""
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
        return {(self._rank - distance) % self._size for distance in self._distances()}

    def _distances(self) -> list[int]:
        return [1 << power for power in range((self._size - 1).bit_length())]
