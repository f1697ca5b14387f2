"""What runs inside a worker: its main loop, and helpers for the functions that it is given."""

import asyncio
import contextlib
import inspect
import os
import pickle
import reprlib
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path

import hcomm
import hcomm.aio

TESTS = Path(__file__).parents[1]

_test = None  # The connection to the test's process.


def tell(value=None):
    """Sends `value` to the test, which gets it from `hear`."""
    _test.send(("told", value, ""))


def hear():
    """Waits for the test to `tell` this rank something."""
    return _test.recv()


@contextlib.contextmanager
def raises(error_type, *words, ranks=None):
    """Expects exactly that type, with all of `words` in its message. Afterwards, the list holds the error."""
    caught = []
    try:
        yield caught
    except error_type as error:
        if type(error) is not error_type:
            raise
        assert all(str(word) in str(error) for word in words), f"expected {words} in the message"
        assert ranks is None or error.ranks == tuple(ranks), f"expected ranks {ranks}, not {error.ranks}"
        caught.append(error)
    else:
        raise AssertionError(f"{error_type.__name__} was not raised")


def in_threads(function, arguments):
    """`function` of each argument, all at once."""
    with ThreadPoolExecutor(len(arguments)) as threads:
        return list(threads.map(function, arguments))


def as_rank(function, args, *joining):
    """Calls `function(comm, *args)` in a communicator, which is of `hcomm.aio` if the function is async."""

    async def on_a_loop():
        async with hcomm.aio.comm_init_root_info(*joining) as comm:
            return await function(comm, *args)

    if inspect.iscoroutinefunction(function):
        return asyncio.run(on_a_loop())
    with hcomm.comm_init_root_info(*joining) as comm:
        return function(comm, *args)


def serve():
    global _test
    _test = Connection(int(sys.argv[1]))
    os.set_inheritable(_test.fileno(), False)
    while True:
        try:
            request = _test.recv_bytes()
        except EOFError:
            return
        _test.send_bytes(_answer(request))


def _answer(request):
    try:
        function, args = pickle.loads(request)
        result = function(*args)
        return pickle.dumps(("returned", asyncio.run(result) if inspect.iscoroutine(result) else result, ""))
    except BaseException as error:
        try:
            portable = pickle.loads(pickle.dumps(error))
        except Exception:
            portable = AssertionError(repr(error))
        return pickle.dumps(("raised", portable, _describe(error)))


def _describe(error):
    """The traceback, and the variables of the test's own frames: pytest does not explain an assert in a worker."""
    lines = traceback.format_exception(error)
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if Path(frame.f_code.co_filename).match("tests/*/test_*.py"):
            shown = (f"{name}={reprlib.repr(value)}" for name, value in frame.f_locals.items() if not callable(value))
            lines.append(f"In {frame.f_code.co_name}: {', '.join(shown)}\n")
    return "".join(lines)
