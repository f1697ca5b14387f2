"""Sends and receives without the GIL, in great numbers, from several threads, and in signal handlers."""

import ctypes
import operator
import os
from functools import partial
from itertools import chain, repeat

import numpy as np
import pytest

import hcomm
from engine.test_signals import alarms
from harness import Setup, assert_same, in_threads, raises, reduced, setups, values

SMALL, LARGE = 100, 300_000  # Elements of float32. A large message waits for its receive, and moves in pieces.
HELD_S_MAX = 10
RECEIVE_COUNT = 10_000

PATHS = [(link, hosting) for hosting in ("embedded", "unix") for link in ("shm", "tcp")]
each_pair = setups(*(Setup(2, *path) for path in PATHS))
each_trio = setups(*(Setup(3, *path) for path in PATHS))


@pytest.fixture
def fifo(tmp_path):
    """Rank 0 writes to it once it holds the GIL. Keeping it open here keeps that byte until rank 1 comes for it."""
    os.mkfifo(path := tmp_path / "fifo")
    with path.open("r+b", buffering=0):
        yield path


def hold_the_gil_until_equal(fifo, array, expected):
    """Fails unless `array` has come to equal `expected` before the GIL is let go."""
    libc = ctypes.PyDLL(None)
    addresses = [ctypes.c_void_p(each.ctypes.data) for each in (array, expected)]
    compare = partial(libc.memcmp, *addresses, ctypes.c_size_t(array.nbytes))
    assert compare() != 0
    with fifo.open("wb") as writer:
        announce = partial(libc.write, writer.fileno(), b"!", ctypes.c_size_t(1))
        differences = map(operator.call, chain([announce], repeat(compare, 100 * HELD_S_MAX)))
        pauses = map(libc.usleep, repeat(10_000))
        # No bytecode runs inside `all`, so no other thread can take the GIL.
        still_differs = all(map(operator.itemgetter(0), zip(differences, pauses, strict=False)))
    assert not still_differs, "the data did not arrive while the GIL was held"


def await_the_hold(fifo):
    with fifo.open("rb", buffering=0) as reader:
        assert reader.read(1) == b"!"


def transfer_behind_a_c_call(comm, fifo, shape):
    """Rank 1 answers only when it has all of rank 0's messages, so its answers show that those have finished too."""
    stream, peer = comm.stream(), 1 - comm.rank
    for turn, is_held in enumerate([False, True]):  # Making links and mapping a peer's memory do need the GIL.
        x, expected = (values(10 * turn + rank, shape) for rank in (comm.rank, peer))
        out = np.zeros_like(x)
        if comm.rank == 0:
            works = [stream.send(row, peer) for row in x] + [stream.recv(row, peer) for row in out]
            if is_held:
                hold_the_gil_until_equal(fifo, out, expected)
            assert [work.wait() for work in works] == [None] * len(x) + [peer] * len(x)
        else:
            if is_held:
                await_the_hold(fifo)
            for row in out:
                comm.recv(row, peer)
            for row in x:
                comm.send(row, peer)
        assert_same(out, expected)


# The second is more than the credit for small messages, so that some of them have yet to be sent.
@pytest.mark.parametrize("shape", [(1, SMALL), (200, 16_384), (3, LARGE)], ids=["small", "many small", "large"])
@each_pair
def test_queued_transfers_finish_while_the_caller_holds_the_gil(cluster, setup, fifo, shape):
    cluster.run(transfer_behind_a_c_call, setup, fifo, shape)


def reduce_behind_a_c_call(comm, fifo, shape):
    stream = comm.stream()
    for turn, is_held in enumerate([False, True]):
        xs = [values(10 * turn + rank, shape) for rank in range(comm.size)]
        x = xs[comm.rank].copy()
        if is_held and comm.rank == 1:
            await_the_hold(fifo)
        works = [stream.all_reduce(row) for row in x]
        if is_held and comm.rank == 0:
            hold_the_gil_until_equal(fifo, x, reduced(xs))
        for work in works:
            work.wait()
        assert_same(x, reduced(xs))


@pytest.mark.parametrize("shape", [(20, SMALL), (2, 3_000_000)], ids=["small", "large"])
@setups(Setup(2, "shm", "unix"), Setup(2, "tcp", "unix"))
def test_queued_all_reduces_pass_through_a_daemon_while_the_caller_holds_the_gil(cluster, setup, fifo, shape):
    cluster.run(reduce_behind_a_c_call, setup, fifo, shape)


def access_behind_a_c_call(comm, fifo, count):
    """Rank 1 gets the first row of rank 0's array, and only then puts the second."""
    service, array = comm.one_sided, np.zeros((2, count), np.float32)
    window = service.exchange(service.register(array))[0]
    for turn, is_held in enumerate([False, True]):
        offered, answer = values(10 * turn, count), values(10 * turn + 1, count)
        array[0] = offered
        comm.barrier()
        if comm.rank == 1:
            if is_held:
                await_the_hold(fifo)
            assert_same(service.get(np.zeros_like(offered), window), offered)
            service.put(answer, window, count)
        elif is_held:
            hold_the_gil_until_equal(fifo, array[1], answer)
        comm.barrier()
        assert_same(array, np.stack([offered, np.zeros_like(answer) if comm.rank else answer]))


@pytest.mark.parametrize("count", [SMALL, LARGE])
@setups(Setup(2, "tcp"), Setup(2, "tcp", "unix"))
def test_a_get_and_a_put_finish_while_their_target_holds_the_gil(cluster, setup, fifo, count):
    cluster.run(access_behind_a_c_call, setup, fifo, count)


def match_in_reverse(comm, has_third_left):
    messages = np.arange(3 * RECEIVE_COUNT).reshape(RECEIVE_COUNT, 3)
    # They differ in their low bits, their high bits and their sign.
    tags = [(2 * index + 1 << index % 48) * (-1) ** index for index in range(RECEIVE_COUNT)]
    assert len(set(tags)) == RECEIVE_COUNT
    go = np.zeros(1)
    if comm.rank == 2:
        comm.recv(go, 0)
    elif comm.rank == 1:
        comm.recv(go, 0)
        for tag, message in zip(tags[::-1], messages[::-1], strict=True):
            comm.send(message, 0, tag=tag)
    else:
        stream, outs = comm.stream(), np.zeros_like(messages)
        works = [stream.recv(outs[index], 1 if index % 3 else None, tag=tag) for index, tag in enumerate(tags)]
        if has_third_left:
            comm.send(go, 2)
            with raises(hcomm.PeerLostError, "left", ranks=[2]):
                comm.recv(go, 2)
        assert not any(work.done() for work in works)
        comm.send(go, 1)
        assert [work.wait() for work in works] == [1] * RECEIVE_COUNT
        assert_same(outs, messages)
        if not has_third_left:
            comm.send(go, 2)


@pytest.mark.parametrize("has_third_left", [False, True], ids=["all present", "one has left"])
@setups(Setup(3, "shm"), Setup(3, "tcp", "unix"))
def test_10_000_receives_matched_in_reverse_each_get_their_own_message(cluster, setup, has_third_left):
    cluster.run(match_in_reverse, setup, has_third_left)


def transfer_in_threads(comm):
    after, before = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size

    def send_or_receive(role):
        tag, is_sender = role
        for turn in range(30):
            count = LARGE if (turn + tag) % 5 == 0 else SMALL + turn
            caller = comm.stream(f"{tag}-{is_sender}") if tag == 0 else comm
            message = values(1000 * turn + 10 * tag + (comm.rank if is_sender else before), count)
            # Some of the arrays are strided, so that they are copied by Python on another caller's thread.
            array = np.zeros((count, 1 + tag % 2), np.float32)[:, 0]
            if is_sender:
                array[:] = message
            result = caller.send(array, after, tag=tag) if is_sender else caller.recv(array, before, tag=tag)
            assert (result if caller is comm else result.wait()) == (None if is_sender else before)
            assert_same(array, message)

    in_threads(send_or_receive, [(tag, is_sender) for tag in range(4) for is_sender in (False, True)])


@each_trio
def test_several_threads_send_and_receive_at_once(cluster, setup):
    cluster.run(transfer_in_threads, setup)


def transfer_in_a_handler(comm, count):
    """Rank 1 sends what rank 0 is blocked on only after it has had the handler's message."""
    awaited, question, answer = (values(seed, count) for seed in range(3))
    out, inner_out, senders = np.zeros_like(awaited), np.zeros_like(answer), []
    comm.batch_send_recv([hcomm.Send(np.ones(1), 1 - comm.rank), hcomm.Recv(np.ones(1))])

    def handler(*_):
        if senders or not comm._queue._mailbox.is_in_interrupted_call:
            return
        senders.append(None)
        comm.send(question, 1, tag=1)
        senders[0] = comm.recv(inner_out, tag=2)

    if comm.rank == 0:
        with alarms(handler, 0.02):
            assert comm.recv(out, 1) == 1
        assert senders == [1]
        assert_same(inner_out, answer)
        assert_same(out, awaited)
    else:
        comm.recv(out, 0, tag=1)
        assert_same(out, question)
        comm.send(awaited, 0)  # So the interrupted call's message arrives while the handler is waiting for its own.
        comm.send(answer, 0, tag=2)


@pytest.mark.parametrize("count", [SMALL, LARGE])
@each_pair
def test_a_handler_that_interrupted_a_receive_can_send_and_receive(cluster, setup, count):
    cluster.run(transfer_in_a_handler, setup, count)
