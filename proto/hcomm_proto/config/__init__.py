"""A communicator's settings.

`settings` has `Config`, which users write, and `Settings`, which adds the environment and the defaults.
`hccl_variables` reads HCCL's environment variables, and `routes` chooses the local address that the settings call for.
This package may import `v1`, `errors`, `limits`, `ops`, `dtypes`, `ipc` and `net`.
"""

# A `Config` that an earlier release pickled names its class as `hcomm_proto.config.Config`.
from hcomm_proto.config.settings import Config

__all__ = ["Config"]
