"""A client that misuses its rings to a separate daemon, or dies, harms only its own communicator.

Each test runs in a worker, so that a crash or a hang fails only that test.
"""

import itertools
import os
import random
import resource
import signal
import time
from contextlib import ExitStack, contextmanager
from unittest import mock

import numpy as np
import psutil
import pytest

import hcomm
from fuzz import clients, raw_client
from fuzz.clients import LARGE_BYTES
from fuzz.raw_client import CONTENTS, REGION_BYTES, REGION_ID, CollectiveClient, Kind, TransferClient, Verb
from fuzz.rig import BODY_BYTES, DEADLINE_S, FIRST_BODY, FIRST_CELL, SIDE_BYTES, Rig
from fuzz.scribbling import in_thread
from harness import Checker, Setup, hear, tell, wait_until
from harness.faults import LARGE, SMALL, assert_others_lose, await_random_moment, work_until_stopped
from hcomm._remote import session
from hcomm_proto.collective.call import Call
from hcomm_proto.collective.parts import Transfer
from hcomm_proto.limits import EAGER_BYTES_MAX
from hcomm_proto.ops import Op
from hcomm_service.frontend.errors import BadClientError, ClientGoneError

GONE = repr(ClientGoneError())
NONSENSE = "a request makes no sense"
UNMAPPED = "the daemon could not map the client's shared memory"
BAD_PLACES = [(REGION_ID + 1, 0), (REGION_ID, REGION_BYTES - LARGE_BYTES + 1), (REGION_ID, 2**64 - 8)]


def run_seeds_and_mutations(target):
    generator, seeds = random.Random(0), clients.SEEDS[target]
    inputs = [bytearray(seed) for seed in seeds + generator.choices(seeds, k=120)]
    for data in inputs[len(seeds) :]:
        for _ in range(generator.randint(1, 3)):
            data[generator.randrange(len(data))] = generator.randrange(256)
    outcomes = []
    for data in inputs:
        try:
            outcomes.append(target(bytes(data)))
        except Exception as error:
            error.add_note(f"The input was {data.hex()}")
            raise
    return outcomes


@pytest.mark.parametrize("target", clients.SEEDS, ids=lambda target: target.__name__)
def test_the_server_ends_and_keeps_to_its_outputs_whatever_it_is_sent(cluster, target):
    complaints, replies = zip(*cluster.call(run_seeds_and_mutations, target), strict=True)
    assert any(complaints) and any(replies), "the inputs did not reach the server"


@contextmanager
def served(kind, size=1):
    """A client that is hung up on leaving, and the rig. Rank 1 of a mailbox has a link, and is `rig.honest`."""
    with raw_client.nothing_swallowed(), ExitStack() as stack:
        rig = stack.enter_context(Rig(size if kind is CollectiveClient else 2, algorithm=None, timeout_s=DEADLINE_S))
        if kind is TransferClient:
            (mailbox, group), (rig.honest, honest_group) = rig.mailbox(0), rig.mailbox(1)
            clients.join(stack, group, honest_group)
        client = stack.enter_context(CollectiveClient(rig) if kind is CollectiveClient else TransferClient(mailbox))
        try:
            yield client, rig
        finally:
            client.hang_up()
        client.await_server()
    client.check_memory()


def ask(client, *args, **keywords):
    """Makes a request, and gives the next reply."""
    count = len(client.replies)
    client.request(*args, **keywords)
    return wait_until(lambda: client.read_replies()[count:], DEADLINE_S)[0]


def note(count=LARGE_BYTES, op=Op.ALL_REDUCE, **fields):
    return Call(op, "uint8", count=count, reduction="sum", **fields).proto.SerializeToString()


def start_segments(client):
    assert ask(client, Verb.RUN_STAGED, note(1 << 20))[0] == Verb.SEGMENT_DONE


def start_send(client, rig):
    rig.honest.post([Transfer(False, 0, 0, "uint8", LARGE_BYTES, np.zeros(LARGE_BYTES, np.uint8), None)])
    fetch = ask(client, Kind.SEND, 0, LARGE_BYTES)
    assert fetch.kind == Kind.FETCH and fetch.whole_bytes >= LARGE_BYTES
    wait_until(client.is_server_asleep, DEADLINE_S)


def piece(size_bytes, source=None):
    return lambda c, rig: (start_send(c, rig), c.request(Kind.PIECE, payload_bytes=size_bytes, source=source))


def send_unasked(client, _):
    """It sends to itself and reads nothing, so the server soon stops asking for pieces."""
    client.request(Kind.RECEIVE, 1, 1 << 30, peer=0)
    assert ask(client, Kind.SEND, 0, 1 << 30, peer=0).kind == Kind.FETCH
    while wait_until(lambda: client.has_room() or client.serving.done(), DEADLINE_S) and not client.serving.done():
        client.request(Kind.PIECE, payload_bytes=REGION_BYTES)


def asking(*args, **keywords):
    return lambda c, _: c.request(*args, **keywords)


def run_out_of_memory(client, rig):
    """The server keeps room for the data of each small receive."""
    before = resource.getrlimit(resource.RLIMIT_AS)
    assert ask(client, Kind.SYNC).kind == Kind.ENDED
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (4 << 20), before[1]))
    try:
        deadline_s = time.monotonic() + DEADLINE_S
        while not rig.troubles and time.monotonic() < deadline_s:
            if client.has_room():
                client.request(Kind.RECEIVE, 0, EAGER_BYTES_MAX)
            else:
                time.sleep(1e-4)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


# What the client does, and the complaint.
COLLECTIVE_FAULTS = {
    "unknown verb": (asking(Verb.SEGMENT_DONE), NONSENSE),
    "slot": (asking(Verb.RUN_STAGED, note(), slot=raw_client.KNOWN_CALLS), NONSENSE),
    "negative timeout": (asking(Verb.RUN_STAGED, note(), timeout_ns=-1), NONSENSE),
    "long timeout": (asking(Verb.RUN_STAGED, note(), timeout_ns=raw_client.FOR_EVER_NS + 1), NONSENSE),
    "long refusal": (asking(Verb.REFUSE, note_bytes=BODY_BYTES + 1), NONSENSE),
    "undescribed": (asking(Verb.RUN_STAGED), "it named a call that it had not described"),
    "garbled": (asking(Verb.RUN_STAGED, b"\xff"), "it described a call that cannot be decoded"),
    "many parts": (asking(Verb.RUN_IN_PLACE, note(1, Op.ALL_TO_ALL)), "it placed more parts than a request holds"),
    "unfinished": (lambda c, _: (start_segments(c), c.request(Verb.RUN_STAGED)), "it left a call unfinished"),
    "gone in a call": (lambda c, _: (start_segments(c), c.hang_up()), GONE),
}
TRANSFER_FAULTS = {
    "unknown kind": (asking(Kind.FETCH), "it sent a frame of an unknown kind"),
    "short options": (asking(Kind.OPTIONS, payload_bytes=8), "it sent a frame of an unknown kind"),
    "purpose": (asking(Kind.RECEIVE, purpose=4), NONSENSE),
    # The flags and the action lie above the purpose's eight bits.
    "a send with any tag": (asking(Kind.SEND, purpose=1 << 8), NONSENSE),
    "any size, and a size": (asking(Kind.RECEIVE, 0, 8, purpose=1 << 9), NONSENSE),
    "action": (asking(Kind.RECEIVE, purpose=4 << 10), NONSENSE),
    "peer": (asking(Kind.RECEIVE, peer=2), NONSENSE),
    "send to any": (asking(Kind.SEND, peer=-1), NONSENSE),
    "short payload": (asking(Kind.SEND, 0, 8, payload_bytes=7), NONSENSE),
    "receive with payload": (asking(Kind.RECEIVE, 0, 8, payload_bytes=8), NONSENSE),
    "sync with size": (asking(Kind.SYNC, 0, 8), NONSENSE),
    "timeout": (lambda c, _: (c.options(-1), c.request(Kind.RECEIVE)), NONSENSE),
    "long piece": (piece(LARGE_BYTES + 1), "it sent a piece that does not fit"),
    "unasked piece": (send_unasked, "it sent a piece that does not fit"),
    "empty piece": (piece(0), "it sent a piece that does not fit"),
    "unmapped piece": (piece(LARGE_BYTES, BAD_PLACES[1]), "it sent a piece that cannot be mapped"),
    "memory": (run_out_of_memory, "it asked for more memory than there is"),
    "gone in a send": (lambda c, rig: (start_send(c, rig), c.hang_up()), GONE),
}
FAULTS = COLLECTIVE_FAULTS | TRANSFER_FAULTS


def commit_fault(name):
    # A cell holds 512 places, and an all-to-all has two for each rank.
    size = 257 if name == "many parts" else 1
    with served(CollectiveClient if name in COLLECTIVE_FAULTS else TransferClient, size) as (client, rig):
        FAULTS[name][0](client, rig)
        return wait_until(lambda: rig.troubles, DEADLINE_S)[0].detail


@pytest.mark.parametrize("name", FAULTS)
def test_the_server_says_what_the_client_did(cluster, name):
    if name == "memory" and "ASAN_OPTIONS" in os.environ:
        pytest.skip("AddressSanitizer reserves its heap at the start, so no later limit can make malloc fail")
    complaint = FAULTS[name][1]
    # A new process has little freed memory to use up first.
    found = cluster.call(commit_fault, name, fresh=name == "memory")
    assert found == (GONE if complaint == GONE else repr(BadClientError(complaint)))


def have_collectives_refused():
    with served(CollectiveClient) as (client, rig):
        ask(client, Verb.RUN_STAGED, note(root=1))
        assert "root=1 is out of range" in client.refusal().message
        for place in BAD_PLACES:
            ask(client, Verb.RUN_IN_PLACE, note(), places=[(REGION_ID, 0), place])
            assert UNMAPPED in client.refusal().message
        places = [(REGION_ID, 0), (REGION_ID, REGION_BYTES - LARGE_BYTES)]
        assert ask(client, Verb.RUN_IN_PLACE, note(), places=places)[0] == Verb.SEGMENT_DONE
        assert np.array_equal(client.shared[-LARGE_BYTES:], CONTENTS[0, :LARGE_BYTES])
        return list(rig.troubles)


def have_transfers_refused():
    with served(TransferClient) as (client, rig):
        client.request(Kind.PIECE, payload_bytes=8)  # Its send may have failed, so it is only dropped.
        for place, kind in itertools.product(BAD_PLACES, (Kind.SEND, Kind.RECEIVE)):
            client.options(place=place)
            ask(client, kind, 0, LARGE_BYTES)
            assert UNMAPPED in client.refusal().message
        rig.honest.post([Transfer(True, 0, 0, "uint8", LARGE_BYTES, CONTENTS[1, :LARGE_BYTES], None)])
        client.options(place=(REGION_ID, REGION_BYTES - LARGE_BYTES))
        assert ask(client, Kind.RECEIVE, 0, LARGE_BYTES).kind == Kind.ENDED
        assert np.array_equal(client.shared[-LARGE_BYTES:], CONTENTS[1, :LARGE_BYTES])
        return list(rig.troubles)


@pytest.mark.parametrize("function", [have_collectives_refused, have_transfers_refused])
def test_a_request_that_cannot_be_run_is_refused_and_the_next_is_served(cluster, function):
    assert cluster.call(function) == []


def start_on(cluster, daemons, function, *args, **keywords):
    """Another job on the same daemons."""
    rank_config = {rank: {"daemon": daemon.address("unix")} for rank, daemon in daemons.items()}
    return cluster.start(function, Setup(len(daemons), "shm"), *args, rank_config=rank_config, **keywords)


def check_when_told(comm):
    checker = Checker(comm)
    while count := hear():
        checker.check(count, operations=("all_reduce", "all_to_all", "send_recv"))
        tell()


def scribble_on_own_rings(comm, seed):
    """Rank 0 scribbles until it is killed. Rank 1 tells the error that ends its calls."""

    def create_and_keep():
        rings.append(create_ring())
        return rings[-1]

    def work(rounds):
        for count in itertools.islice(itertools.cycle((SMALL, 100_000)), rounds):
            x, out = np.ones(count, np.float32), np.empty(count, np.float32)
            sub.all_reduce(x, out=out)
            sub.batch_send_recv([hcomm.Send(x, 1 - sub.rank), hcomm.Recv(out, 1 - sub.rank)])

    rings, create_ring, generator = [], session.create_ring, random.Random(seed)
    with mock.patch.object(session, "create_ring", create_and_keep):
        sub = comm.create_sub_comm(range(comm.size))
        work(2)
    tell(len(rings))
    hear()
    working = in_thread(work, None)
    if comm.rank == 1:
        tell(working.exception())
        hear()
    while True:
        memory = memoryview(generator.choice(rings).as_array())
        # Most of a ring is payloads, so the counters and the cells get more than their share.
        reach = generator.choice((FIRST_CELL, FIRST_BODY, FIRST_BODY, SIDE_BYTES))
        start, size_bytes = generator.choice((0, SIDE_BYTES)) + generator.randrange(reach), 4 ** generator.randrange(5)
        memory[start : start + size_bytes] = generator.randbytes(size_bytes)
        time.sleep(0.001)


@pytest.mark.parametrize("seed", range(2))
def test_a_client_that_scribbles_on_its_rings_harms_no_other_communicator(cluster, seed):
    bystanders = cluster.start(check_when_told, Setup(2, "shm", "unix"))
    scribblers = start_on(cluster, bystanders.daemons, scribble_on_own_rings, seed, config={"timeout": 3})

    def check():
        for count in (SMALL, 100_000) * 3:
            bystanders.tell(count)
            bystanders.hear()

    assert min(scribblers.hear()) >= 2
    scribblers.tell()
    check()
    assert isinstance(scribblers.hear([1])[0], hcomm.HcommError)
    check()
    for worker in scribblers.workers:
        worker.signal(signal.SIGKILL)
        worker.wait()
    check()
    bystanders.tell(0)
    bystanders.results()


def check_once(comm):
    Checker(comm).check(100_000, operations=("all_reduce", "send_recv"))
    return comm.rank


@pytest.mark.parametrize("shared", [False, True], ids=["staged", "shared"])
@pytest.mark.parametrize("call", ["all_reduce", "send_recv"])
def test_a_client_that_is_killed_is_named_and_its_daemon_serves_on(cluster, call, shared):
    daemons = {rank: cluster.daemon() for rank in range(2)}
    for victim in range(2):
        job = start_on(cluster, daemons, work_until_stopped, call, LARGE, shared)
        await_random_moment(job, call, shared, victim)
        job.workers[victim].signal(signal.SIGKILL)
        assert_others_lose(job, victim)
    assert start_on(cluster, daemons, check_once).results() == [0, 1]
