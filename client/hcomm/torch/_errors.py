"""hcomm's errors in the form that torch programs catch.

Each type has a subclass here of the same name, which is also torch's `DistBackendError`, and so a `RuntimeError`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

from torch.distributed import DistBackendError

from hcomm_proto import errors

E = TypeVar("E", bound=BaseException | None)

_TIMEOUT_ADVICE = "; if ranks are only slow, give a longer timeout to init_process_group or new_group"
_BASES: list[type] = [errors.HcommError, *errors.HcommError.__subclasses__()]
_SUBCLASSES = {
    base: type(base.__name__, (base, DistBackendError), {"__module__": __name__, "__doc__": base.__doc__})
    for base in _BASES
    if base.__module__ == "hcomm"
}
globals().update({subclass.__name__: subclass for subclass in _SUBCLASSES.values()})  # pickle looks for them here.


def for_torch(error: E) -> E:
    """A copy of an hcomm error that is a `RuntimeError` too. Anything else is given back as it is."""
    if not isinstance(error, errors.HcommError) or type(error) not in _SUBCLASSES:
        return error
    advice = _TIMEOUT_ADVICE if isinstance(error, errors.CommTimeoutError) and error.ranks else ""
    converted: E = _SUBCLASSES[type(error)](f"{error}{advice}").with_traceback(error.__traceback__)
    vars(converted).update(vars(error))
    return converted


@contextmanager
def raising_for_torch() -> Iterator[None]:
    """Small calls catch the error themselves, since entering this would add a third to their time."""
    try:
        yield
    except errors.HcommError as error:
        raise for_torch(error) from error.__cause__
