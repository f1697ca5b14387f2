"""A repeated blocking call takes a shortcut past its checks. It must still end as it would have the general way.

Queued calls never take shortcuts, so the same call on another stream shows what the general way gives.
"""

import resource
import sys

import numpy as np
import psutil
import pytest

import hcomm
from harness import Setup, assert_same, hear, raises, reduced, setups, tell, values, wait_until
from hcomm._ops import collectives

SHAPE = (4, 6)
COUNT = 24
REDUCING, ROOTED = ("all_reduce", "reduce", "reduce_scatter"), ("reduce", "broadcast", "gather", "scatter")

# The arguments lie in one block of memory. Offsets are in bytes, and `out_offset` counts from the start of `x`.
USUAL = {"x_offset": 1024, "out_offset": 512, "dtype": "f4", "out_dtype": None, "shape": SHAPE, "extra_count": 0}
LAYOUT_CHANGES = [
    {},
    {"x_offset": 1028, "out_offset": -512},
    {"x_offset": 1025},
    {"out_offset": 513},
    *({"out_offset": offset} for offset in (0, 4, -4, 48, -48, 92, 96, -92, -96, -188, -192)),
    {"dtype": "i4"},
    {"dtype": ">f4"},
    {"dtype": "f8"},
    {"out_dtype": "i4"},
    {"shape": (6, 4)},
    {"shape": (3, 8)},
    {"shape": (COUNT,)},
    {"shape": (2, 1, 1, 1, 1, 1, 12)},
    {"extra_count": 1},
]
VIEWS = {
    "read-only": lambda array: np.lib.stride_tricks.as_strided(array, writeable=False),
    "reversed": lambda array: array[::-1],
    "transposed": lambda array: array.reshape(array.shape[::-1]).T,
    "expanded": lambda array: np.lib.stride_tricks.as_strided(array, strides=(0,) * array.ndim),
    "subclass": lambda array: array.view(np.recarray),
    "masked": np.ma.MaskedArray,
    "buffer": memoryview,
    "none": lambda array: None,
}
KEYWORD_CHANGES = [
    *({"op": op} for op in ("sum", "max", "band", "unknown", "", None, 1)),
    *({"root": root} for root in (0, 1, True, np.int64(1), 1.0, -1, 2, 2**32, 2**64, None)),
    *({"label": label} for label in (None, "", "another", "x" * 1000, 5, b"bytes")),
    *({"timeout": timeout} for timeout in (None, 30, 30.5, 1e12, 0, -1, np.nan, np.inf, "1", 10**400)),
    {"out": None},
    {"x": None},
    {"unknown": 1},
]


def out_counts(size):
    """Each operation, and the number of elements in its `out`."""
    return {
        **dict.fromkeys(["all_reduce", "reduce", "broadcast", "all_to_all"], COUNT),
        **dict.fromkeys(["all_gather", "gather"], COUNT * size),
        **dict.fromkeys(["scatter", "reduce_scatter"], COUNT // size),
    }


def outcome(call, seed, name, out_count, layout=None, views=None, keywords=None):
    """All that a caller can see of one call: its result or error, and the memory of its arguments."""
    layout, views = USUAL | (layout or {}), views or {}
    memory = values(seed, 1024).copy().view(np.uint8)
    x = np.ndarray(layout["shape"], layout["dtype"], memory, layout["x_offset"])
    x[...] = values(seed + 10, layout["shape"])
    arguments = {"x": x}
    if out_count:
        count, start = out_count + layout["extra_count"], layout["x_offset"] + layout["out_offset"]
        arguments["out"] = np.ndarray(count, layout["out_dtype"] or layout["dtype"], memory, start)
    arguments |= {key: VIEWS[view](arguments[key]) for key, view in views.items() if key in arguments}
    x = arguments.pop("x")
    arguments |= (
        ({"op": "sum"} if name in REDUCING else {}) | ({"root": 0} if name in ROOTED else {}) | (keywords or {})
    )
    try:
        result = call(x, **arguments)
    except Exception as error:
        return type(error), str(error), memory.tobytes()
    array = np.asarray(result)
    return result is x, result is arguments.get("out"), array.dtype, array.shape, repr(array.tolist()), memory.tobytes()


def compare_with_the_general_way(comm, name):
    general = comm.stream("general")

    def queued(*args, **keywords):
        return getattr(general, name)(*args, **keywords).wait()

    def compare(turn, has_out, **change):
        arguments = 2 * turn + comm.rank, name, has_out * out_counts(comm.size)[name]
        assert outcome(getattr(comm, name), *arguments, **change) == outcome(queued, *arguments, **change), change

    changes = [
        *({"layout": layout} for layout in LAYOUT_CHANGES),
        *({"views": {key: view}} for key in ("x", "out") for view in VIEWS),
        *({"keywords": keywords} for keywords in KEYWORD_CHANGES),
    ]
    for has_out in [True] if name == "scatter" else [False, True] if name != "broadcast" else [False]:
        compare(0, has_out)
        for change in changes:
            if comm.size == 1 or not (name in ROOTED and can_be_refused_by_one_rank(name, **change)):
                compare(1, has_out, **change)
                compare(2, has_out, **change)  # Now by a shortcut of its own, if it can have one.
                compare(3, has_out)


def can_be_refused_by_one_rank(name, layout=(), views=None, keywords=()):
    """The root checks some arguments that the others ignore. A refusal there would put the ranks out of step."""
    bad_views = {"read-only", "expanded", "masked", "none"}.intersection((views or {}).values())
    bad_layouts = {"out_dtype", "extra_count"}.intersection(layout) or (name == "scatter" and "shape" in layout)
    return bad_views or bad_layouts or (name == "scatter" and "out" in keywords)


def functions_entered_by(function, *args):
    entered = []
    sys.setprofile(lambda frame, *_: entered.append(frame.f_code))
    try:
        function(*args)
    finally:
        sys.setprofile(None)
    return entered


def compare_every_operation(comm):
    for name in out_counts(comm.size):
        compare_with_the_general_way(comm, name)
        arguments = getattr(comm, name), 0, name, (name != "broadcast") * out_counts(comm.size)[name]
        entered = functions_entered_by(outcome, *arguments)
        assert getattr(collectives, name).__code__ not in entered, f"{name} takes no shortcut, so none was tested"


@setups(Setup(1), Setup(2, "shm"))
def test_a_repeated_call_notices_whatever_has_changed(cluster, setup):
    cluster.run(compare_every_operation, setup)


def repeat_with_numbers(comm):
    for kind in (float, int):
        for turn in range(3):
            result = comm.all_reduce(kind(10 * turn + comm.rank), op="max")
            assert (type(result), result) == (kind, 10 * turn + comm.size - 1)
        assert collectives.all_reduce.__code__ not in functions_entered_by(
            lambda x: comm.all_reduce(x, op="max"), result
        )
    assert comm.all_reduce(np.array([0.5]) if comm.rank else 1.0) == 1.5


def test_a_repeated_all_reduce_of_a_number_takes_a_shortcut(cluster):
    cluster.run(repeat_with_numbers, Setup(2, "shm"))


def repeat_a_barrier(comm):
    for _ in range(2):
        assert comm.barrier() is None
        for args, keywords in [((None,), {}), ((), {"out": None}), ((), {"root": 0}), ((), {"op": "sum"})]:
            with raises(TypeError):
                comm.barrier(*args, **keywords)
        with raises(hcomm.InvalidArgumentError, "timeout"):
            comm.barrier(timeout=-1)


def test_a_repeated_barrier_takes_no_more_arguments(cluster):
    cluster.run(repeat_a_barrier, Setup(2))


def add_up(comm, turn, **keywords):
    xs = [values(10 * turn + rank, SHAPE) for rank in range(comm.size)]
    assert_same(comm.all_reduce(xs[comm.rank].copy(), **keywords), reduced(xs, keywords.get("op", "sum")))


def keep_results(comm):
    results = [comm.all_gather(values(10 * turn + comm.rank, SHAPE)) for turn in range(4)]
    for turn, result in enumerate(results):
        assert_same(result, np.stack([values(10 * turn + rank, SHAPE) for rank in range(comm.size)]))


def test_each_repeat_has_a_result_of_its_own(cluster):
    cluster.run(keep_results, Setup(2))


def disagree_then_resume(comm, keyword, choices):
    for turn, choice in enumerate(choices * 2):
        add_up(comm, turn, **{keyword: choice})
    with raises(hcomm.MismatchError, *choices):
        add_up(comm, 4, **{keyword: choices[comm.rank]})
    with raises(hcomm.MismatchError):
        add_up(comm, 5, **{keyword: choices[0]})
    comm.resume()
    for turn, choice in enumerate(choices * 2):
        add_up(comm, turn, **{keyword: choice})


@pytest.mark.parametrize(("keyword", "choices"), [("label", ["first", "second"]), ("op", ["min", "max"])])
def test_repeated_calls_that_differ_are_a_mismatch_and_work_again_after_resume(cluster, keyword, choices):
    cluster.run(disagree_then_resume, Setup(2), keyword, choices)


def time_out(comm):
    add_up(comm, 0)
    add_up(comm, 1, timeout=25)
    if comm.rank == 0:
        with raises(hcomm.CommTimeoutError, "0.2 s"):
            add_up(comm, 2, timeout=0.2)
    wait_until(lambda: comm.status == "broken")


def test_a_repeated_call_has_its_own_timeout(cluster):
    cluster.run(time_out, Setup(2))


def call_after(comm, ending):
    add_up(comm, 0)
    add_up(comm, 1)
    getattr(comm, ending)()
    with raises(hcomm.SuspendedError if ending == "suspend" else hcomm.ClosedError):
        add_up(comm, 2)
    if ending == "suspend":
        comm.resume()
        add_up(comm, 3)
        add_up(comm, 4)


@pytest.mark.parametrize("ending", ["destroy", "abort", "suspend"])
def test_a_repeated_call_notices_that_its_communicator_has_stopped(cluster, ending):
    cluster.run(call_after, Setup(1), ending)


def follow_queued_work(comm):
    x = np.ones(5)
    comm.all_reduce(x.copy())
    if comm.rank:
        hear()
    # They differ from the blocking call, so if that overtook them on one rank it would be a mismatch.
    works = [comm.stream().all_reduce(x, label="ahead") for _ in range(20)]
    if comm.rank:
        works[-1].wait()
    else:
        tell()
    assert_same(comm.all_reduce(x), np.full(5, 2.0**21))
    assert all(work.done() for work in works)


def test_a_repeated_call_waits_for_queued_work(cluster):
    job = cluster.start(follow_queued_work, Setup(2))
    job.hear([0])
    job.tell(ranks=[1])
    job.results()


def run_out_of_memory(comm):
    x = np.zeros(48 << 20, np.uint8)
    comm.all_gather(x)
    if comm.rank == 0:
        limits = resource.getrlimit(resource.RLIMIT_AS)
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + x.nbytes, limits[1]))
        try:
            with pytest.raises(MemoryError):
                comm.all_gather(x)
        finally:
            resource.setrlimit(resource.RLIMIT_AS, limits)
    # Rank 0 is now one call ahead.
    with raises(hcomm.MismatchError, "refused"):
        comm.all_gather(x)


def test_a_repeated_call_with_no_memory_for_its_result_keeps_its_place(cluster):
    cluster.run(run_out_of_memory, Setup(2))
