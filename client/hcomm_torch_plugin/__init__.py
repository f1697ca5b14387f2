"""The entry point through which torch learns of the "hcomm" backend. It is for torch alone to call.

Every `import torch` runs it. So it lies outside `hcomm`, which is imported only when a group is made.
"""

from typing import Any

BACKEND_NAME = "hcomm"


def register() -> None:
    import torch.distributed as dist

    if not dist.is_available() or BACKEND_NAME in dist.Backend.backend_list:
        return
    dist.Backend.register_backend(BACKEND_NAME, _create, extended_api=True, devices=["cpu"])
    if not hasattr(dist.Backend, "_ensure_backend_registered"):
        dist.Backend._plugins = _UnlistedPlugins(dist.Backend._plugins)  # noqa: SLF001


class _UnlistedPlugins(dict[str, Any]):
    """torch 2.13 leaves a "cpu:gloo" group without a default backend if it sees any plugin among the keys.

    Installing hcomm must not change programs that do not use it.
    """

    def keys(self) -> Any:
        return [name for name in self if name != BACKEND_NAME.upper()]


def _create(options: Any, config: Any) -> Any:
    from hcomm.torch._creation import create

    return create(options, config)
