"""What the threads of a rank's process are doing, for `hcomm status` and for diagnosis.

It reads only the names of files and functions. Variables and lines of source may hold secrets.
"""

import gc
import itertools
import os
import sys
import threading
import traceback
from collections.abc import Collection
from types import FrameType

from hcomm_proto.errors import printable
from hcomm_proto.v1.peer_pb2 import Stack, ThreadsReport

STACKS_MAX = 32
FRAMES_MAX = 48
TEXT_CHARS_MAX = 200
_OUR_PACKAGES = {"hcomm", "hcomm_proto", "hcomm_service"}
_SUPPORTING_PACKAGES = {*_OUR_PACKAGES, *sys.stdlib_module_names, "grpc", "google", "numpy"}

# The frames of one thread, innermost first, each with its line number.
_Frames = list[tuple[FrameType, int]]

# Held while garbage collection is off, so that no other thread turns it on, and no child is forked with it off.
_reading = threading.Lock()
os.register_at_fork(before=_reading.acquire, after_in_parent=_reading.release, after_in_child=_reading.release)


def describe_threads(blocked_ids: Collection[int], *, with_stacks: bool) -> ThreadsReport:
    """Reports the program's own threads. `blocked_ids` are in the rank's compiled calls, which no stack shows."""
    known = {thread.ident: thread for thread in threading.enumerate()}
    report, stacks = ThreadsReport(), _read_other_stacks()
    for ident in sorted(stacks, key=lambda ident: ident != threading.main_thread().ident):
        thread, frames = known.get(ident), stacks[ident]
        if thread and _is_helper(thread, frames):
            continue
        if ident in blocked_ids:
            report.blocked_count += 1
        elif _is_in(frames, "threading", "wait") and _packages(frames) & _OUR_PACKAGES:
            report.awaiting_count += 1
        else:
            report.other_count += 1
            report.has_idle_event_loop |= _is_in(frames, "selectors", "select") and "asyncio" in _packages(frames)
        if with_stacks and len(report.stacks) < STACKS_MAX:
            report.stacks.append(_stack(thread.name if thread else f"thread {ident}", frames))
    return report


def _read_other_stacks() -> dict[int, _Frames]:
    """The frames of every thread but this one.

    Python 3.11 may collect garbage as it makes a frame's object. If a finalizer then lets the frame's thread return,
    the interpreter reads freed memory. So collection is off meanwhile.
    """
    with _reading:
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            innermost = sys._current_frames()  # noqa: SLF001
            del innermost[threading.get_ident()]
            return {ident: list(traceback.walk_stack(frame)) for ident, frame in innermost.items()}
        finally:
            if was_collecting:
                gc.enable()


def _is_helper(thread: threading.Thread, frames: _Frames) -> bool:
    """Whether hcomm started the thread, itself or through a library, and it is not running a callback of the user's."""
    target_module = getattr(getattr(thread, "_target", None), "__module__", None) or ""
    is_ours = thread.name.startswith("hcomm-") or target_module.startswith("grpc.")
    is_idle_resolver = thread.name.startswith("asyncio_") and _is_in(frames, "concurrent", "_worker")
    return is_idle_resolver or (is_ours and _packages(frames) <= _SUPPORTING_PACKAGES)


def _packages(frames: _Frames) -> set[str]:
    return {str(frame.f_globals.get("__name__")).partition(".")[0] for frame, _ in frames}


def _is_in(frames: _Frames, package: str, function: str) -> bool:
    return _packages(frames[:1]) == {package} and frames[0][0].f_code.co_name == function


def _stack(name: str, frames: _Frames) -> Stack:
    lines = [
        _bounded(f"{frame.f_code.co_filename}:{line} in {frame.f_code.co_qualname}")
        for frame, line in itertools.islice(frames, FRAMES_MAX)
    ]
    return Stack(thread=_bounded(name), frames=lines[::-1], omitted_count=len(frames) - len(lines))


def _bounded(text: str) -> str:
    return printable(text[-TEXT_CHARS_MAX:])[-TEXT_CHARS_MAX:]
