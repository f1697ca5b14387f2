"""Receives of any tag, probe, Work.cancel, wait_any and wait_all."""

import concurrent.futures
from unittest import mock

import numpy as np

import hcomm
from harness import Setup, assert_same, each_path, raises, setups, values, wait_until
from hcomm._ops.transfers import probe
from hcomm._streams.work import WITHDRAWN, Receive, running_future
from hcomm_proto.collective.parts import NO_MATCH

LARGE = 50_000  # Elements of float32, which are too many to be sent before their receive.
each_pair = setups(*(Setup(2, hosting=hosting) for hosting in ("embedded", "unix", "remote")))


def neighbours(comm):
    return (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size


def match_any_tag_in_order(comm):
    (after, before), stream, outs = neighbours(comm), comm.stream(), np.zeros((4, 3), np.float32)
    wanted = [(before, 8), (None, None), (before, None), (None, 7)]
    receives = [stream.recv(out, src, tag=tag) for out, (src, tag) in zip(outs, wanted, strict=True)]
    comm.probe(wait=False)  # A separate daemon answers it only when it has the receives.
    comm.barrier()
    for index, tag in enumerate((7, 7, 7, 8)):
        comm.send(values(index, 3), after, tag=tag)
    assert hcomm.wait_all(receives) == [before] * 4
    assert_same(outs, np.stack([values(index, 3) for index in (3, 0, 1, 2)]))

    out = np.zeros(LARGE, np.float32)
    assert (
        comm.batch_send_recv([hcomm.Recv(out, tag=None), hcomm.Send(values(comm.rank, LARGE), after, -5)])[0] == before
    )
    assert_same(out, values(before, LARGE))


def look_before_receiving(comm):
    (after, before), stream = neighbours(comm), comm.stream()
    assert comm.probe(tag=None, wait=False) is None
    early = [stream.probe(before, tag=None), stream.probe(tag=2)]
    comm.barrier()
    sent = {1: values(1, LARGE), 2: values(2, 7, np.int16), 3: values(3, 0), 4: np.ones(2, ">i8")}
    sends = [stream.send(x, after, tag=tag) for tag, x in sent.items()]
    sends += stream.send(np.ones(3, "i2,f8"), after, tag=5), stream.send_object("text", after, tag=6)
    assert hcomm.wait_all(early) == [(before, 1, np.float32, LARGE), (before, 2, np.int16, 7)]
    wait_until(lambda: comm.probe(before, tag=6, wait=False))
    for tag, x in sent.items():
        seen = comm.probe(tag=None)
        assert seen == comm.probe(before, tag=tag, wait=False) == hcomm.Envelope(before, tag, x.dtype, x.size)
        comm.recv(out := np.zeros(seen.count, seen.dtype), seen.src, tag=seen.tag)
        assert_same(out, x)
    assert comm.probe(tag=5) == (before, 5, None, 30)
    assert comm.probe(tag=6) == (before, 6, np.dtype(object), 1)
    assert comm.recv(np.zeros(3, "i2,f8"), tag=None) == before
    assert comm.recv_object(tag=None).value == "text"
    with raises(hcomm.CommTimeoutError, "probe from any rank (any tag)"):
        comm.probe(tag=None, timeout=0.01)
    hcomm.wait_all(sends)


def withdraw_receives(comm):
    (after, before), stream = neighbours(comm), comm.stream()
    outs = [np.zeros(3, np.float32), np.zeros(LARGE, np.float32), comm.empty(LARGE, np.float32)]
    unwanted = [*(stream.recv(out, before) for out in outs), stream.recv_object(tag=None), stream.probe()]
    event = stream.record()
    for index in (2, 0, 4, 1, 3):
        work = unwanted[index]
        assert not work.cancelled() and work.cancel() and work.done() and work.cancelled() and work.cancel()
        with raises(concurrent.futures.CancelledError):
            work.wait()
    event.wait()
    stream.synchronize()
    comm.barrier()
    send = stream.send(values(comm.rank, LARGE), after)
    assert not send.cancel()
    comm.probe(before)
    matched = stream.recv(out := np.zeros(LARGE, np.float32), before)
    assert not matched.cancel()
    assert matched.wait() == before and not matched.cancel()
    assert_same(out, values(before, LARGE))
    assert not any(each.any() for each in outs)
    send.wait()


def in_turn(comm):
    for step in (match_any_tag_in_order, look_before_receiving, withdraw_receives):
        step(comm)
        comm.barrier()


@each_path
def test_any_tag_probe_and_cancel(cluster, setup):
    cluster.run(in_turn, setup)


def race_with_the_sender(comm):
    if comm.rank:
        for number in range(100):
            comm.recv_object(0)
            comm.send_object(number, 0)
        return
    for number in range(100):
        comm.send_object(None, 1)
        while (receive := comm.stream().recv_object(1)).cancel():
            pass
        assert receive.wait().value == number


@each_pair
def test_a_cancel_that_races_with_a_message_loses_nothing(cluster, setup):
    cluster.run(race_with_the_sender, setup)


def withdraw_a_held_receive(comm):
    first, second = comm.stream("first"), comm.stream("second")
    gate = first.recv_object(tag=1)
    second.wait(first.record())
    unwanted, wanted = second.recv_object(), second.recv_object()
    assert unwanted.cancel() and unwanted.done()
    comm.send_object("kept", 0)
    comm.send_object(None, 0, tag=1)
    assert [got.value for got in hcomm.wait_all([gate, wanted])] == [None, "kept"]
    second.synchronize()


def test_a_receive_behind_an_event_can_be_cancelled(cluster):
    cluster.run(withdraw_a_held_receive, Setup(1))


def probe_a_rank_that_leaves(comm):
    if comm.rank == 0:
        with raises(hcomm.PeerLostError, "probe from rank 1", ranks=[1]):
            comm.probe(1)
        assert comm.probe(1, wait=False) is None


@each_pair
def test_a_probe_does_not_wait_for_a_rank_that_has_left(cluster, setup):
    cluster.run(probe_a_rank_that_leaves, setup)


def wait_for_several(comm):
    works = [comm.stream().recv_object(tag=tag) for tag in range(3)]
    with raises(hcomm.CommTimeoutError, "none of 3"):
        hcomm.wait_any(works, timeout=0.01)
    comm.send_object("b", 0, tag=1)
    assert hcomm.wait_any(iter(works)) is works[1]
    with raises(hcomm.CommTimeoutError, "2 of 3"):
        hcomm.wait_all(works, timeout=0)
    comm.send_object("c", 0, tag=2)
    comm.send_object("a", 0, tag=0)
    assert [got.value for got in hcomm.wait_all([*works, works[0]])] == list("abca")
    failing = comm.stream().recv_object(timeout=0.01)
    assert hcomm.wait_any([failing]) is failing
    with raises(hcomm.CommTimeoutError, "no matching send"):
        hcomm.wait_all([*works, failing])
    assert hcomm.wait_all([]) == []
    for wrong in ([], works[0], [None]):
        with raises(hcomm.InvalidArgumentError, "Work"):
            hcomm.wait_any(wrong)


def test_wait_any_and_wait_all(cluster):
    cluster.run(wait_for_several, Setup(1))


def test_a_cancel_just_behind_another_says_that_the_receive_is_withdrawn(monkeypatch):
    (receive,), future, too_late = probe(mock.Mock()).transfers, running_future(), running_future()
    receive.outcome.set_result(NO_MATCH)
    too_late.set_result(NO_MATCH)
    # The thread that has ended the receive gets to its future only once somebody waits for that.
    monkeypatch.setattr(concurrent.futures, "wait", lambda _: future.set_result(WITHDRAWN))
    assert hcomm.Work(future, Receive(receive, lambda _: too_late)).cancel()
