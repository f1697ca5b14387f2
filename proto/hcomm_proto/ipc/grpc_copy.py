"""Gives a forked child a gRPC of its own.

The inherited one cannot be used or shut down: its threads are gone, perhaps with locks held, and it shares its epoll
sets with the parent. But grpcio's wheels keep all of gRPC's state in one extension module. So the child loads a second
copy of that module, which starts as in a new process, and points grpcio's Python modules at it. The inherited copy
stays mapped, and its gRPC is not called again.
"""

import importlib.machinery
import importlib.util
import sys
import threading
from pathlib import Path
from types import ModuleType

from hcomm_proto.errors import NotSupportedError
from hcomm_proto.ipc.regions import new_memfd
from hcomm_proto.resources import resource_error, shortage_behind

_EXTENSION = "grpc._cython.cygrpc"
_RLOCK_TYPE = type(threading.RLock())
_ADVICE = "use hcomm.spawn, or start this process with multiprocessing's 'spawn' or 'forkserver' method"

_replaced: list[ModuleType] = []  # Freeing one would run its code.


def replace_inherited() -> None:
    """Makes gRPC work again, for channels and servers that are made from here on."""
    inherited = sys.modules[_EXTENSION]
    try:
        fresh = _load_copy(inherited)
    except (OSError, ImportError, MemoryError) as error:
        if shortage := shortage_behind(error):
            raise resource_error(shortage, None) from error
        raise NotSupportedError(
            "this process was forked from one that uses hcomm, and cannot load a copy of gRPC for itself "
            f"({error}); {_ADVICE}"
        ) from error
    _replaced.append(inherited)
    # Modules have bound an earlier `grpc.aio.BaseError`, in order to catch it. The copy's own classes cannot be swapped
    # for the earlier ones, since it has bound some of them too.
    for error_type in fresh.BaseError.__subclasses__():
        error_type.__bases__ += tuple(earlier.BaseError for earlier in _replaced)
    sys.modules[_EXTENSION] = fresh
    for module_name, module in sys.modules.copy().items():
        if module_name.partition(".")[0] == "grpc":
            _rebind(vars(module), inherited, fresh)


def _rebind(variables: dict[str, object], inherited: ModuleType, fresh: ModuleType) -> None:
    """Brings the globals of one of grpcio's Python modules over to the copy."""
    for name, value in variables.copy().items():
        if value is inherited:
            variables[name] = fresh
        elif not name.startswith("__") and value is getattr(inherited, name, None):
            variables[name] = getattr(fresh, name, value)
        elif isinstance(value, _RLOCK_TYPE):  # Every blocking call takes one, so a thread that is gone may hold it.
            variables[name] = threading.RLock()


def _load_copy(inherited: ModuleType) -> ModuleType:
    code = Path(str(inherited.__file__)).read_bytes()
    if b"\0libgrpc.so" in code:  # The name of a library that it needs. Every copy would share that one.
        raise ImportError("this grpcio keeps gRPC in a shared library, unlike the wheels on PyPI")
    with open(new_memfd("hcomm-grpc"), "wb") as copy:
        copy.write(code)
        copy.flush()
        # The loader reuses a library whose path it has seen, so each generation of forks spells the path differently.
        path = f"/proc/self/fd/{'./' * len(_replaced)}{copy.fileno()}"
        loader = importlib.machinery.ExtensionFileLoader(_EXTENSION, path)
        fresh = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(_EXTENSION, loader, origin=path))
        loader.exec_module(fresh)
    fresh.__file__ = inherited.__file__
    return fresh
