"""A blocking send or receive on a plain array takes a shortcut. It must still end as it would have the general way.

Queued calls never take it, so the same call on a stream shows what the general way gives.
"""

import itertools
import operator

import numpy as np
import pytest

import hcomm
from engine.test_shortcuts import VIEWS, functions_entered_by
from harness import Setup, assert_same, setups, values
from harness.arrays import LAYOUTS, Framed
from hcomm._ops import transfers

# `peer` makes the argument from the other rank's number.
USUAL = {"peer": int, "tag": 0, "timeout": None, "shape": (4, 6), "dtype": "f4", "layout": "plain", "view": None}
ACCEPTED = [
    {},
    *({"peer": kind} for kind in (bool, np.int64, np.uint8, np.array)),
    *({"tag": tag} for tag in (True, False, np.int32(-7), np.uint64(2**63 - 1), -1, 2**32, 2**63 - 1, 1 - 2**63)),
    *({"timeout": timeout} for timeout in (30, 30.5, np.float64(30), 999_999_999, 1e12, 10**400)),
    *({"shape": shape} for shape in ((), (0,), (3, 0), (16_384,), (16_385,), (300, 300))),
    *({"dtype": dtype} for dtype in (">f4", ">i8", "?", "c16", "M8[s]", "S3", "i2,f8")),
    *({"layout": layout, "shape": shape} for layout in LAYOUTS for shape in ((4, 6), (300, 300))),
    *({"view": view} for view in ("subclass", "buffer")),
]
REFUSED = [
    *({"peer": lambda _, peer=peer: peer} for peer in (-1, 2, 2**32, 2**32 + 1, 2**64, np.int64(2), "1")),
    {"peer": float},
    *({"tag": tag} for tag in (2**63, -(2**63), 2**64, -(2**64), 10**30, np.uint64(2**63), 0.0, "0")),
    *({"timeout": timeout} for timeout in (0, -1, -0.5, np.nan, True, "1")),
    *({"view": view} for view in ("masked", "none")),
    {"view": "objects"},
]
ONLY_SENT = [{"view": "read-only"}, {"view": "read-only", "shape": (300, 300)}]
ONLY_RECEIVED = [{"peer": lambda _: None}, {"tag": None}]
ALL_VIEWS = VIEWS | {None: lambda array: array, "objects": lambda array: array.astype(object)}

WAYS = {
    "send": lambda caller, x, peer, tag, timeout: caller.send(x, peer, tag=tag, timeout=timeout),
    "send by keyword": lambda caller, x, peer, tag, timeout: caller.send(x, timeout=timeout, tag=tag, dst=peer),
    "send in a batch": lambda caller, x, *to, timeout: caller.batch_send_recv([hcomm.Send(x, *to)], timeout=timeout),
    "recv": lambda caller, out, peer, tag, timeout: caller.recv(out, peer, tag=tag, timeout=timeout),
    "recv by keyword": lambda caller, out, peer, tag, timeout: caller.recv(out, timeout=timeout, tag=tag, src=peer),
    "recv in a batch": lambda caller, x, *to, timeout: caller.batch_send_recv([hcomm.Recv(x, *to)], timeout=timeout),
}


def content(seed, shape, dtype):
    dtype = np.dtype(dtype)
    if dtype == np.bool_:
        return values(seed, shape, dtype)
    return values(seed, int(np.prod(shape)) * dtype.itemsize, np.uint8).view(dtype).reshape(shape)


def outcome(comm, caller, way, turn, change, is_accepted):
    """The call's result or error. Both ranks make it, and each queues the plain call that matches the other's."""
    case, peer, is_send = USUAL | change, 1 - comm.rank, way.startswith("send")
    ours, theirs = (content(2 * turn + rank, case["shape"], case["dtype"]) for rank in (comm.rank, peer))
    framed, matching_array = Framed(ours, case["layout"]), ours.copy()
    if is_accepted:
        stream = comm.stream("matching")
        tag = 5 if case["tag"] is None else operator.index(case["tag"])
        matching = (stream.recv if is_send else stream.send)(matching_array, peer, tag=tag)
    arguments = ALL_VIEWS[case["view"]](framed.array), case["peer"](peer), case["tag"]
    try:
        result = WAYS[way](caller, *arguments, timeout=case["timeout"])
        result = result if caller is comm else result.wait()
    except (hcomm.InvalidArgumentError, hcomm.NotSupportedError) as error:
        assert not is_accepted, change
        framed.assert_holds(ours)
        return type(error), str(error)
    assert is_accepted, change
    matching.wait()
    framed.assert_holds(ours if is_send else theirs)
    assert_same(matching_array, theirs if is_send else ours)
    expected = None if is_send else peer
    assert repr(result) == repr([expected] if "batch" in way else expected), change
    return result


def compare_with_the_general_way(comm, way):
    general, turns = comm.stream("general"), itertools.count()
    also_accepted, also_refused = (ONLY_SENT, ONLY_RECEIVED) if way.startswith("send") else (ONLY_RECEIVED, ONLY_SENT)
    for changes, is_accepted in [(ACCEPTED + also_accepted, True), (REFUSED + also_refused, False)]:
        for change in changes:
            first, repeated, expected = (
                outcome(comm, caller, way, next(turns), change, is_accepted) for caller in (comm, comm, general)
            )
            assert first == repeated == expected, change
            outcome(comm, comm, way, next(turns), {}, True)  # This would get a message that a refused call had sent.
    entered = functions_entered_by(outcome, comm, comm, way, next(turns), {}, True)
    general_step = transfers._sending if way.startswith("send") else transfers._receiving
    assert general_step.__code__ not in entered, f"{way} takes no shortcut, so none was tested"


@pytest.mark.parametrize("way", WAYS)
@setups(Setup(2, "shm"), Setup(2, "shm", "unix"))
def test_odd_arguments_end_as_they_do_the_general_way(cluster, setup, way):
    cluster.run(compare_with_the_general_way, setup, way)


def pass_a_small_object(comm):
    def exchange():
        comm.send_object({"from": comm.rank}, dst=1 - comm.rank, tag=4, timeout=30)
        assert comm.recv_object(tag=None) == ({"from": 1 - comm.rank}, 1 - comm.rank, 4)

    exchange()
    assert {code.co_name for code in functions_entered_by(exchange)} <= {"exchange", "functions_entered_by", "rank"}


@setups(Setup(2, "shm"), Setup(2, "shm", "unix"))
def test_a_small_object_takes_the_shortcut(cluster, setup):
    cluster.run(pass_a_small_object, setup)


def receive_the_other_byte_order(comm):
    x = values(0, 10).copy()
    for _ in range(2):
        (comm.recv if comm.rank else comm.send)(x, 1 - comm.rank)
    if comm.rank == 0:
        comm.send(x.astype(">f4"), 1)
        with pytest.raises(hcomm.MismatchError):
            comm.recv(x, 1)
        return
    with pytest.raises(hcomm.MismatchError):
        comm.recv(x, 0)
    assert_same(x, values(0, 10))


@setups(Setup(2, "shm"), Setup(2, "shm", "unix"))
def test_a_repeated_call_notices_a_change_of_byte_order(cluster, setup):
    cluster.run(receive_the_other_byte_order, setup)
