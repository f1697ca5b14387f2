"""The "hcomm" backend of `ray.util.collective`. It is the only part of `hcomm` that needs Ray."""

from ray.util import collective

from hcomm.ray._group import BACKEND_NAME, Group

__all__ = ["register"]


def register() -> None:
    """Makes "hcomm" a backend of `ray.util.collective` in this process. It is safe to repeat."""
    if not collective.is_backend_available(BACKEND_NAME):
        collective.register_collective_backend(BACKEND_NAME, Group)
