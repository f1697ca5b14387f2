"""Pickles a function and its arguments, with whatever code a new interpreter could not import."""

import contextlib
import functools
import io
import marshal
import pickle
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from hcomm_proto.errors import InvalidArgumentError
from hcomm_proto.locks import process_lock

_registering = process_lock()  # cloudpickle has one registry for the whole process.


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Keeps the file names of code, which cloudpickle drops, and without which a traceback shows no lines.

    It also lists, in `definitions`, the classes and functions that it meets of the modules in `sent_modules`.
    """

    def __init__(self, file: io.BytesIO, sent_modules: set[str]) -> None:
        super().__init__(file)
        self.definitions: list[Any] = []
        self._sent_modules = sent_modules

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, type | FunctionType) and value.__module__ in self._sent_modules:
            # A notebook may define a name twice. What the name means at present comes last, and so keeps it.
            is_current = getattr(sys.modules.get(value.__module__), value.__qualname__, None) is value
            self.definitions.insert(len(self.definitions) if is_current else 0, value)
        return super().reducer_override(value)


def pickle_call(function: Callable[..., object], args: tuple[object, ...]) -> bytes:
    """What `load_call` takes. Only this version of Python can load it."""
    try:
        with _sending_module_of(function) as sent_modules:
            pickler = _Pickler(pickled := io.BytesIO(), sent_modules)
            pickler.dump((function, args, pickler.definitions))  # The list is complete by the time that it is reached.
    except Exception as error:
        raise InvalidArgumentError(
            f"the function, a variable that it uses or an argument cannot be pickled ({error}); "
            "make such things as files, locks and communicators inside the function"
        ) from error
    return pickled.getvalue()


def load_call(pickled_call: bytes) -> tuple[Callable[..., object], tuple[object, ...]]:
    """The function and its arguments, in a rank.

    The classes and functions that came with them get their names in their modules. `pickle` looks for them there, so
    `send_object` could not otherwise send an instance of a class from a notebook's cell.
    """
    function, args, definitions = pickle.loads(pickled_call)
    for definition in definitions:
        if definition.__qualname__.isidentifier():
            setattr(_module_named(definition.__module__), definition.__qualname__, definition)
    return function, args


def _module_named(name: str) -> ModuleType:
    """Makes an empty module, and its packages, if this process has none of that name."""
    if name not in sys.modules:
        if package := name.rpartition(".")[0]:
            _module_named(package)
        sys.modules[name] = ModuleType(name)
        cloudpickle.register_pickle_by_value(sys.modules[name])  # The caller's module lacks the local classes' names.
    return sys.modules[name]


@contextlib.contextmanager
def _sending_module_of(function: Callable[..., object]) -> Iterator[set[str]]:
    """Has cloudpickle send the code of a module that no rank could import, such as a test that was loaded by path.

    It gives the names of the modules that ranks will lack: that one, and `__main__`.
    """
    while isinstance(function, functools.partial):
        function = function.func
    name = getattr(function, "__module__", None) or ""
    package = name.partition(".")[0]
    with _registering, contextlib.ExitStack() as registered:
        is_sent = name in sys.modules and not any(finder.find_spec(package, None) for finder in sys.meta_path)
        if is_sent and name not in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(sys.modules[name])
            registered.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
        yield {"__main__", name} if is_sent else {"__main__"}
