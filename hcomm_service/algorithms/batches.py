"""Batches: how the executor keeps several rounds in flight over long links.

A schedule is cut into *stages*. The executor runs a stage for every round of a *batch* before it starts the next stage,
so a rank waits for the network once a stage, and not once a round. Each round still takes the same steps on the same
blocks, so no result changes.

A stage uses each direction of a link at most once. So frames cross a link by step and then by round, wherever its two
ends have cut their schedules. Every link must take `LINK_WINDOW_FRAMES` unread frames for each round of a batch.
"""

from collections.abc import Iterable

from hcomm_service.algorithms.schedule import Fold, Receive, ReceiveReduce, Send, Step


def stages_of(steps: Iterable[Step]) -> list[list[Step]]:
    """In each stage the receives come before the sends, so a rank passes a round on as soon as it has come."""
    stages: list[list[Step]] = []
    sent_to: set[int] = set()
    heard_from: set[int] = set()
    for step in steps:
        targets, sources = step.peers if isinstance(step, Send) else (), _sources_of(step)
        if not stages or (sources and sent_to) or sent_to.intersection(targets) or heard_from.intersection(sources):
            stages.append([])
            sent_to, heard_from = set(), set()
        stages[-1].append(step)
        sent_to.update(targets)
        heard_from.update(sources)
    return stages


def _sources_of(step: Step) -> tuple[int, ...]:
    if isinstance(step, Receive | ReceiveReduce):
        return (step.peer,)
    return step.ranks if isinstance(step, Fold) else ()
