"""send_object and recv_object."""

import pickle
import queue
import resource
import threading
import weakref
from unittest import mock

import numpy as np
import psutil
import pytest

import hcomm
from harness import Setup, assert_same, each_hosting, each_path, in_threads, raises, setups, values
from hcomm._ops.jobs import Place
from hcomm._ops.object_messages import unpacked
from hcomm._ops.object_transfers import recv_object
from hcomm._remote.grpc_mailbox import GrpcMailbox
from hcomm_proto.v1 import daemon_pb2

each_pair = setups(*(Setup(2, hosting=hosting) for hosting in ("embedded", "unix", "remote")))


def objects(seed):
    """They lie on both sides of each size at which an object travels differently."""
    return [
        None,
        {"seed": seed, "small": values(seed, 5)},
        *(values(seed, count, np.uint8).tobytes() for count in (65_500, 65_536, 700_001)),
        values(seed, 40_001, np.uint8).copy(),
        [values(seed + index, 33_001 + index, np.uint8).copy() for index in range(9)],
        (seed, values(seed, 400_001, np.float64).copy(), np.asfortranarray(values(seed, (301, 200), np.float64))),
        values(seed, 90_000)[::3],
    ]


def assert_equal(got, expected):
    assert type(got) is type(expected)
    if isinstance(got, np.ndarray):
        assert_same(got, expected)
        assert got.flags.aligned and (got.flags.writeable or not expected.flags.writeable)
    elif isinstance(got, list | tuple):
        for pair in zip(got, expected, strict=True):
            assert_equal(*pair)
    elif isinstance(got, dict):
        assert_equal(list(got.items()), list(expected.items()))
    else:
        assert got == expected


def pass_objects_round(comm):
    after, before, stream = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size, comm.stream()
    ours, theirs = objects(comm.rank), objects(before)
    sends = [stream.send_object(each, after, tag=-tag) for tag, each in enumerate(ours)]
    for tag, expected in enumerate(theirs):
        assert_equal(comm.recv_object(tag=None), hcomm.Received(expected, before, -tag))
    assert hcomm.wait_all(sends) == [None] * len(ours)

    receives = [stream.recv_object(before, tag=tag) for tag in range(len(theirs))]
    for tag, each in reversed(list(enumerate(ours))):
        comm.send_object(each, after, tag=tag)
    assert_equal([got.value for got in hcomm.wait_all(receives)], theirs)

    to_self = stream.send_object(ours, comm.rank, tag=99)
    assert_equal(comm.recv_object(comm.rank, tag=99).value, ours)
    to_self.wait()


@each_path
def test_objects_of_every_size_arrive_with_their_sender_and_tag(cluster, setup):
    cluster.run(pass_objects_round, setup)


def receive_in_threads(comm):
    def task(sender, tag):
        return [values(100 * sender + tag, count).copy() for count in (10, 20_000 * (tag % 3), 9000 * (tag % 2))]

    if comm.rank:
        in_threads(
            lambda start: [comm.send_object(task(comm.rank, tag), 0, tag=tag) for tag in start], [[0, 1, 2], [4, 5]]
        )
        return
    got = [each for some in in_threads(lambda _: [comm.recv_object(tag=None) for _ in "ab"], range(5)) for each in some]
    assert sorted((each.src, each.tag) for each in got) == [(src, tag) for src in (1, 2) for tag in (0, 1, 2, 4, 5)]
    for each in got:
        assert_equal(each.value, task(each.src, each.tag))


@each_hosting
def test_threads_that_receive_anything_each_get_whole_objects(cluster, setup):
    cluster.run(receive_in_threads, setup)


class Unloadable:
    def __reduce__(self):
        return int, ("not a number",)


def send_what_cannot_travel(comm):
    for call in (
        lambda name, *args: getattr(comm, name)(*args),
        lambda name, *args: getattr(comm.stream(), name)(*args).wait(),
    ):
        if comm.rank:
            with raises(hcomm.InvalidArgumentError, "cannot be pickled", "lock"):
                call("send_object", threading.Lock(), 0)
            with raises(hcomm.InvalidArgumentError, "dst", 2):
                call("send_object", 1, 2)
            for each in (Unloadable(), [Unloadable(), np.ones(50_000)], "next"):
                call("send_object", each, 0)
        else:
            for _ in range(2):
                with raises(hcomm.InvalidArgumentError, "cannot be unpickled", "not a number", ranks=[1]):
                    call("recv_object")
            assert call("recv_object") == ("next", 1, 0)
    with raises(hcomm.CommTimeoutError, "recv_object from any rank (tag=3)"):
        comm.recv_object(tag=3, timeout=0.01)
    comm.barrier()


@each_pair
def test_an_object_that_cannot_travel_is_an_error_and_the_next_one_arrives(cluster, setup):
    cluster.run(send_what_cannot_travel, setup)


def fail_to_pickle_and_raise(comm):
    if comm.rank:
        with raises(hcomm.InvalidArgumentError, "cannot be pickled"), comm:
            comm.send_object(threading.Lock(), 0)
    else:
        with raises(hcomm.PeerLostError, "cannot be pickled", ranks=[1]):
            comm.recv_object(timeout=30)


@each_pair
def test_a_receiver_hears_why_its_sender_stopped_at_an_object_that_cannot_be_pickled(cluster, setup):
    cluster.run(fail_to_pickle_and_raise, setup)


def pass_buffers(comm):
    for size_bytes in (8, 32 << 10, 200_000):
        array = values(0, (size_bytes // 4, 4), np.uint8).copy()
        sources = [array.tobytes(), bytearray(array), array, np.asfortranarray(array)]
        sent = [*map(pickle.PickleBuffer, sources), array, *map(pickle.PickleBuffer, sources), bytearray(array)]
        expected = pickle.loads(pickle.dumps(sent, 5))
        sending = comm.stream().send_object(sent, 0)
        assert_equal(comm.recv_object().value, expected)
        sending.wait()
        assert_equal(comm.all_gather_object(sent), [expected])


def test_a_pickle_buffer_of_any_size_arrives_as_pickle_gives_it(cluster):
    cluster.run(pass_buffers, Setup(1))


class Sending:
    """Pickling it sends another object."""

    def __init__(self, comm):
        self.comm = comm

    def __reduce__(self):
        self.comm.send_object(["inner"], 0)
        return str, ("outer",)


def pickle_one_after_another(comm):
    shared = ["first"]
    for _ in range(2):
        comm.send_object([shared, Sending(comm), shared], 0)
        assert [comm.recv_object().value for _ in "ab"] == [["inner"], [shared, "outer", shared]]
        shared.append("changed")
    for count in (1, 1000, 5000):
        reference = weakref.ref(array := np.ones(count))
        comm.send_object(array, 0)
        del array
        assert reference() is None
        assert_same(comm.recv_object().value, np.ones(count))


def test_pickling_keeps_nothing_of_an_earlier_object_and_may_itself_send(cluster):
    cluster.run(pickle_one_after_another, Setup(1))


waiting_comms = {}


def receive_while_unpickled(key):
    return waiting_comms.pop(key).stream().recv_object(tag=1).wait(20).value, threading.get_ident()


class Waiting:
    """Unpickling it waits for another queued receive. It can be unpickled only once."""

    def __init__(self, key):
        self.key = key

    def __reduce__(self):
        return receive_while_unpickled, (self.key,)


def unpickle_what_waits(comm):
    waiting_comms[id(comm)] = comm
    first, second, failing = (comm.stream().recv_object() for _ in range(3))
    for each in (Waiting(id(comm)), "second", Unloadable()):
        comm.send_object(each, comm.rank)
    assert second.wait(10).value == "second"
    comm.send_object("inner", comm.rank, tag=1)
    assert first.wait().value == ("inner", threading.get_ident())
    assert first.exception() is None and first.wait() is first.wait()
    assert isinstance(hcomm.wait_any([failing]).exception(), hcomm.InvalidArgumentError)
    comm.barrier()  # A receive from any rank fails once every other rank has left.


@each_pair
def test_a_queued_receive_is_unpickled_once_by_the_thread_that_asks_for_it(cluster, setup):
    cluster.run(unpickle_what_waits, setup)


interrupted_works = []


def wait_for_own_receive():
    """Does what a signal handler may do while its thread is unpickling."""
    return interrupted_works.pop().wait().value if interrupted_works else ["value"]


class WaitingForItself:
    def __reduce__(self):
        return wait_for_own_receive, ()


def wait_within_a_wait(comm):
    interrupted_works.append(work := comm.stream().recv_object(0))
    comm.send_object(WaitingForItself(), 0)
    assert work.wait(10) == (["value"], 0, 0)
    assert work.wait() is work.wait()


def test_a_queued_receive_may_be_waited_for_while_the_same_thread_unpickles_it(cluster):
    cluster.run(wait_within_a_wait, Setup(1))


def hash_what_is_received(comm):
    comm.send_object("key", 0, tag=7)
    assert comm.recv_object(tag=7) in {hcomm.Received("key", 0, 7)}


def test_what_is_received_hashes_as_an_equal_tuple_does(cluster):
    """From Python 3.14 on, a tuple stores its hash, which is wrong unless the tuple's constructor has run."""
    cluster.run(hash_what_is_received, Setup(1))


def receive_more_than_fits(comm):
    size_bytes = 128 << 20
    for receive in (comm.recv_object, lambda: comm.stream().recv_object().wait()):
        if comm.rank:
            for each in (np.zeros(1 << 20), np.zeros(size_bytes, np.uint8), "next"):
                comm.send_object(each, 0)
            continue
        receive()  # It starts the threads and makes the link.
        limits = resource.getrlimit(resource.RLIMIT_AS)
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + size_bytes * 3 // 4, limits[1]))
        try:
            with raises(hcomm.ResourceError, "dropped an object", "from rank 1", "out of memory", ranks=[0]):
                receive()
        finally:
            resource.setrlimit(resource.RLIMIT_AS, limits)
        assert receive().value == "next"
    comm.barrier()


@each_pair
def test_an_object_that_does_not_fit_in_memory_is_dropped_and_the_next_one_arrives(cluster, setup):
    cluster.run(receive_more_than_fits, setup)


def mix_arrays_and_objects(comm, sends_object):
    pickle_of_none = np.frombuffer(b"\x80\x05N.", np.uint8)
    with raises(hcomm.MismatchError, "only recv_object can" if sends_object else "only recv can"):
        if comm.rank:
            comm.send_object(None, 0) if sends_object else comm.send(pickle_of_none, 0)
            comm.recv_object(0)
        else:
            comm.recv(np.zeros_like(pickle_of_none), 1) if sends_object else comm.recv_object(1)


@pytest.mark.parametrize("sends_object", [False, True])
@setups(Setup(2), Setup(2, hosting="unix"))
def test_an_array_and_an_object_do_not_match(cluster, setup, sends_object):
    cluster.run(mix_arrays_and_objects, setup, sends_object)


def leave_with_a_receive_queued(comm):
    if comm.rank:
        comm.barrier()
        comm.send_object(values(1, 100_000), 0)
        return
    receive = comm.stream().recv_object(1)
    comm.barrier()
    comm.destroy()
    assert_same(receive.wait().value, values(1, 100_000))


@each_pair
def test_destroy_finishes_the_receive_of_a_large_object(cluster, setup):
    cluster.run(leave_with_a_receive_queued, setup)


@pytest.mark.parametrize("message", [bytes(3), bytes(16), bytes(8) + b"\xff" * 8])
def test_a_message_with_a_broken_table_names_its_sender(message):
    with raises(hcomm.InvalidArgumentError, "does not hold an object", ranks=[4]):
        unpacked(message, 4)


@pytest.mark.parametrize("size_bytes", [2**62, 2**63, 2**64 - 1])
def test_a_client_of_a_remote_daemon_drops_an_object_that_no_memory_can_hold(size_bytes):
    pipe, owner, replies = mock.Mock(), mock.Mock(), queue.SimpleQueue()
    pipe.receive = lambda _: replies.get(timeout=30)
    owner.why_ended.return_value = hcomm.ClosedError("ended")
    mailbox, batch = GrpcMailbox(pipe, owner), recv_object(Place(0, 2))
    mailbox.post(batch.transfers)
    transfer_id, span = pipe.send.call_args.args[0].transfer.id, daemon_pb2.Span(size_bytes=1)
    replies.put(daemon_pb2.TransferReply(id=transfer_id, store=span, data=b"x", size_bytes=size_bytes))
    replies.put(daemon_pb2.TransferReply(id=transfer_id, done=1))
    assert batch.transfers[0].outcome.result(30) == 1
    with raises(hcomm.ResourceError, f"{size_bytes} bytes from rank 1"):
        batch.result()
    owner.abort_interrupted.assert_not_called()
    replies.put(None)
    assert mailbox.join(30)
