"""send, recv and batch_send_recv."""

import numpy as np

import hcomm
from harness import Setup, assert_same, covering_setups, each_path, raises, setups, values
from hcomm import Recv, Send

EAGER, LARGE = 100, 50_000  # Elements of float32. Only a send of more than 64 KiB waits for its receive.


def message(sender, receiver, tag, count):
    return values(1000 * tag + 10 * sender + receiver, count)


def receive_tags_out_of_order(comm):
    rank, after, before = comm.rank, (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    counts = {1: EAGER, 2: LARGE, 3: 0, 4: LARGE, 2**63 - 1: EAGER}
    sends = [comm.stream().send(message(rank, after, tag, count), after, tag=tag) for tag, count in counts.items()]
    for tag, count in reversed(counts.items()):
        out = np.zeros(count, np.float32)
        assert comm.recv(out, before, tag=tag) == before
        assert_same(out, message(before, rank, tag, count))
    assert [send.wait() for send in sends] == [None] * len(counts)


def post_receives_first(comm):
    peers = [peer for peer in range(comm.size) if peer != comm.rank]
    for count in (EAGER, LARGE):
        outs = {peer: np.zeros(count, np.float32) for peer in peers}
        receives = [comm.stream().recv(outs[peer], peer) for peer in peers]
        comm.barrier()
        for peer in peers:
            comm.send(message(comm.rank, peer, 0, count), peer)
        assert [receive.wait() for receive in receives] == peers
        for peer in peers:
            assert_same(outs[peer], message(peer, comm.rank, 0, count))


def exchange_in_a_pair_then_meet(comm):
    rank, last = comm.rank, comm.size - 1
    if last and rank in (0, last):
        out = np.zeros(LARGE, np.float32)
        if rank == 0:
            comm.send(message(0, last, 0, LARGE), last)
        assert comm.recv(out, last - rank) == last - rank
        if rank == last:
            comm.send(message(last, 0, 0, LARGE), 0)
        assert_same(out, message(last - rank, rank, 0, LARGE))
    comm.barrier()


def receive_from_anyone(comm):
    if comm.rank:
        for count in (EAGER, LARGE):
            comm.send(message(comm.rank, 0, 7, count), 0, tag=count)
        return
    for count in (EAGER, LARGE):
        senders = []
        for _ in range(1, comm.size):
            out = np.zeros(count, np.float32)
            senders.append(comm.recv(out, tag=count))
            assert_same(out, message(senders[-1], 0, 7, count))
        assert sorted(senders) == list(range(1, comm.size))


def batch_with_every_rank_and_self(comm):
    ranks = range(comm.size)
    counts = [(EAGER, LARGE)[(comm.rank + peer) % 2] for peer in ranks]
    outs = [np.zeros(count, np.float32) for count in counts]
    batch = [Recv(outs[peer], peer, tag=9) for peer in ranks]
    batch += [Send(message(comm.rank, peer, 9, counts[peer]), peer, tag=9) for peer in ranks]
    assert comm.batch_send_recv(batch) == [*ranks, *[None] * comm.size]
    for peer in ranks:
        assert_same(outs[peer], message(peer, comm.rank, 9, counts[peer]))
    assert comm.batch_send_recv([]) == []


def follow_every_pattern(comm):
    receive_tags_out_of_order(comm)
    post_receives_first(comm)
    exchange_in_a_pair_then_meet(comm)
    receive_from_anyone(comm)
    batch_with_every_rank_and_self(comm)


@covering_setups
def test_messages_are_matched_by_peer_and_tag(cluster, setup):
    cluster.run(follow_every_pattern, setup)


def flood_one_tag(comm):
    # Far more than any credit for eager sends, while the receiver is held back.
    counts = [(1, 16_384, 16_385, EAGER)[index % 4] for index in range(300)]
    if comm.rank == 0:
        sends = [comm.stream().send(values(index, count), 1) for index, count in enumerate(counts)]
        comm.send(np.ones(1), 1, tag=1)
        for send in sends:
            send.wait()
    elif comm.rank == 1:
        comm.recv(np.zeros(1), 0, tag=1)
        for index, count in enumerate(counts):
            out = np.zeros(count, np.float32)
            comm.recv(out, 0)
            assert_same(out, values(index, count))


@each_path
def test_order_holds_within_a_tag_and_a_backlog_blocks_no_other_tag(cluster, setup):
    cluster.run(flood_one_tag, setup)


def send_before_receiving(comm):
    after, before = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    x = values(comm.rank, 16_384)
    comm.send(x, after)
    x[:] = 0
    comm.barrier()
    comm.recv(x, before)
    assert_same(x, values(before, 16_384))


@each_path
def test_a_send_of_64_kib_returns_before_its_receive_and_frees_its_array(cluster, setup):
    cluster.run(send_before_receiving, setup)


def overtake_a_collective(comm):
    x = np.zeros(LARGE, np.float32)
    if comm.rank == 0:
        pending = comm.stream().all_reduce(1)
        comm.send(values(0, LARGE), 1)
        return pending.wait()
    if comm.rank == 1:
        comm.recv(x, 0)
        assert_same(x, values(0, LARGE))
    return comm.all_reduce(1)


@each_path
def test_a_send_does_not_queue_behind_a_collective(cluster, setup):
    assert cluster.run(overtake_a_collective, setup) == [3] * 3


def let_a_receive_expire(comm):
    expired, out = np.zeros(4), np.zeros(4)
    if comm.rank == 1:
        with raises(hcomm.CommTimeoutError, ranks=[0]):
            comm.recv(expired, 0, timeout=0.05)
    comm.barrier()
    if comm.rank == 0:
        comm.send(np.arange(4.0), 1)
    elif comm.rank == 1:
        comm.recv(out, 0)
        assert (expired.tolist(), out.tolist()) == ([0] * 4, [0, 1, 2, 3])
    return comm.all_reduce(1)


@each_path
def test_a_receive_that_expires_breaks_nothing(cluster, setup):
    assert cluster.run(let_a_receive_expire, setup) == [3] * 3


def receive_something_else(comm, out):
    if comm.rank == 0:
        comm.send(np.ones(4, np.float32), 1)
        return
    with raises(hcomm.MismatchError, "float32"):
        comm.recv(out, 0)
    assert not out.any()


@setups(Setup(2), Setup(2, "tcp", "unix"), Setup(2, "grpc", "remote"))
def test_a_receive_of_another_dtype_or_size_is_an_error(cluster, setup):
    for out in (np.zeros(4, np.int32), np.zeros(5, np.float32), np.zeros(3, np.float32)):
        sent, received = cluster.start(receive_something_else, setup, out).outcomes()
        assert received is None
        assert sent is None or isinstance(sent, hcomm.MismatchError)


def leave_with_transfers_open(comm):
    stream, after, before = comm.stream(), (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    out = np.zeros(LARGE, np.float32)
    matched = [stream.recv(out, before), stream.send(values(comm.rank, LARGE), after)]
    unmatched = [stream.recv(np.zeros(1), before, tag=1), stream.recv(np.zeros(1), tag=2)]
    unmatched.append(stream.send(np.zeros(LARGE), after, tag=3))
    comm.destroy()
    assert all(work.done() for work in matched + unmatched)
    assert [work.wait() for work in matched] == [before, None]
    assert_same(out, values(before, LARGE))
    assert [type(work.exception()) for work in unmatched] == [hcomm.PeerLostError] * 3


@each_path
def test_destroy_finishes_matched_transfers_and_fails_those_that_never_can_be(cluster, setup):
    cluster.run(leave_with_transfers_open, setup)
