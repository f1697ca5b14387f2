"""The calls that the ranks make, and their right results. Every rank draws the same ones for an epoch and round."""

import random
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import hcomm

# Of int64. They travel in a ring's cell, in a ring, in an eager send or a link's buffer, and in a send that is offered.
_COUNTS = (1, 1, 500, 500, 5000, 5000, 20_000)
# Now and then, an all-reduce or a send takes several frames.
_LONG_COUNT, _LONG_SHARE = 150_000, 0.05
_SHARED_SHARE, _STREAM_SHARE = 0.3, 0.25


class Step(NamedTuple):
    """One call at one rank. Data of another member, epoch, step or position would change its result."""

    comm: hcomm.Communicator
    pids: list[int]
    epoch: int
    number: int
    count: int
    is_shared: bool

    def values(self, ranks: range | list[int], part: int = 0) -> np.ndarray:
        """The sum of those ranks' inputs."""
        offset = (self.epoch << 40) + (self.number << 20) + (part << 12)
        return sum(self.pids[rank] for rank in ranks) * np.arange(1, self.count + 1) + len(ranks) * offset

    def array(self, values: np.ndarray) -> np.ndarray:
        if not self.is_shared:
            return values
        shared = self.comm.empty(values.shape, values.dtype)
        shared[:] = values
        return shared

    def own(self) -> np.ndarray:
        return self.array(self.values([self.comm.rank]))

    def own_parts(self) -> np.ndarray:
        return self.array(np.stack([self.values([self.comm.rank], part) for part in self.ranks]))

    def output(self, *parts: int) -> np.ndarray:
        return self.array(np.full((*parts, self.count), -1))

    @property
    def ranks(self) -> range:
        return range(self.comm.size)


class Started(NamedTuple):
    """`returned` is a `Work` if the call is queued. Once it is done, `result` must equal `expected`."""

    returned: Any
    result: np.ndarray
    expected: np.ndarray


Caller = hcomm.Communicator | hcomm.Stream


def all_reduce(caller: Caller, step: Step) -> Started:
    x = step.own()
    return Started(caller.all_reduce(x), x, step.values(step.ranks))


def broadcast(caller: Caller, step: Step) -> Started:
    x, root = step.own(), (step.epoch + step.number) % step.comm.size
    return Started(caller.broadcast(x, root=root), x, step.values([root]))


def all_gather(caller: Caller, step: Step) -> Started:
    out, expected = step.output(step.comm.size), np.stack([step.values([rank]) for rank in step.ranks])
    return Started(caller.all_gather(step.own(), out=out), out, expected)


def reduce_scatter(caller: Caller, step: Step) -> Started:
    out = step.output()
    return Started(caller.reduce_scatter(step.own_parts(), out=out), out, step.values(step.ranks, step.comm.rank))


def all_to_all(caller: Caller, step: Step) -> Started:
    out, expected = step.output(step.comm.size), np.stack([step.values([rank], step.comm.rank) for rank in step.ranks])
    return Started(caller.all_to_all(step.own_parts(), out=out), out, expected)


def send_and_receive(caller: Caller, step: Step) -> Started:
    out, (ahead, behind) = step.output(), ((step.comm.rank + way) % step.comm.size for way in (1, -1))
    transfers = [hcomm.Send(step.own(), ahead, tag=step.number), hcomm.Recv(out, behind, tag=step.number)]
    return Started(caller.batch_send_recv(transfers), out, step.values([behind]))


_WEIGHTS = {all_reduce: 4, broadcast: 1, all_gather: 1, reduce_scatter: 1, all_to_all: 1, send_and_receive: 3}


def run_round(
    comm: hcomm.Communicator, pids: list[int], epoch: int, round_number: int, checked: Callable[[str, bool], None]
) -> None:
    """Makes a blocking call, at times beside a queued one. `checked` gets each one's kind, and whether it was right."""
    dice = random.Random(f"{epoch} {round_number}")
    callers: list[Caller] = [comm.stream("side"), comm] if dice.random() < _STREAM_SHARE else [comm]
    calls: list[tuple[str, Started]] = []
    for number, caller in enumerate(callers, 2 * round_number):
        (operation,) = dice.choices(list(_WEIGHTS), list(_WEIGHTS.values()))
        is_long = operation in (all_reduce, send_and_receive) and dice.random() < _LONG_SHARE
        count = _LONG_COUNT if is_long else dice.choice(_COUNTS)
        step = Step(comm, pids, epoch, number, count, dice.random() < _SHARED_SHARE)
        calls.append((operation.__name__, operation(caller, step)))
    for name, (returned, result, expected) in reversed(calls):
        if isinstance(returned, hcomm.Work):
            returned.wait()
        checked(name, np.array_equal(result, expected))
