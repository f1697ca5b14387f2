"""Pickles a function and its arguments, with whatever code a new interpreter could not import."""

import contextlib
import io
import marshal
import sys
import threading
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

import cloudpickle

from hcomm_proto.errors import InvalidArgumentError

_registering = threading.RLock()  # cloudpickle has one registry for the whole process.


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Keeps the file names of code, which cloudpickle drops, and without which a traceback shows no lines."""

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def pickle_call(function: Callable[..., object], args: tuple[object, ...]) -> bytes:
    """The pickle of the pair, which only this version of Python can load."""
    try:
        with _sending_module_of(function):
            _Pickler(pickled := io.BytesIO()).dump((function, args))
    except Exception as error:
        raise InvalidArgumentError(
            f"the function, a variable that it uses or an argument cannot be pickled ({error}); "
            "make such things as files, locks and communicators inside the function"
        ) from error
    return pickled.getvalue()


@contextlib.contextmanager
def _sending_module_of(function: Callable[..., object]) -> Iterator[None]:
    """Has cloudpickle send the code of a module that no rank could import, such as a test that was loaded by path."""
    name = getattr(function, "__module__", None) or ""
    package = name.partition(".")[0]
    with _registering, contextlib.ExitStack() as registered:
        is_by_name = name in sys.modules and name not in cloudpickle.list_registry_pickle_by_value()
        if is_by_name and not any(finder.find_spec(package, None) for finder in sys.meta_path):
            cloudpickle.register_pickle_by_value(sys.modules[name])
            registered.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
        yield
