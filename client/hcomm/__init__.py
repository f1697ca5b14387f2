"""Collective communication on host memory.

Start with `init`, which gives a `Communicator`. Only what this module, `hcomm.aio`, `hcomm.torch` and `hcomm.ray`
export is public.
"""

import logging

from hcomm import aio
from hcomm._communicator import Communicator
from hcomm._init.api import (
    alloc_com_resource_by_tiling,
    comm_destroy,
    comm_init_all,
    comm_init_cluster_info,
    comm_init_root_info,
    get_comm_handle_by_group,
    get_comm_name,
    get_l0_topo_type,
    get_root_info,
    init,
)
from hcomm._init.rejoining import attach, join, recover
from hcomm._one_sided.access import Get, Put
from hcomm._one_sided.service import OneSided
from hcomm._one_sided.tiling import Tiling, TilingContext
from hcomm._one_sided.windows import Window
from hcomm._ops.object_transfers import Received
from hcomm._ops.transfers import Envelope, Recv, Send
from hcomm._plans.plan import Plan
from hcomm._recovery.suspending import suspend_all
from hcomm._spawn import spawn
from hcomm._streams.stream import Event, Stream
from hcomm._streams.waiting import wait_all, wait_any
from hcomm._streams.work import Work
from hcomm_proto.config.settings import Config
from hcomm_proto.errors import (
    AuthError,
    ClosedError,
    CommTimeoutError,
    ConnectError,
    DaemonLostError,
    HcommError,
    InvalidArgumentError,
    MismatchError,
    NotFoundError,
    NotSupportedError,
    PeerLostError,
    ResourceError,
    SuspendedError,
)
from hcomm_proto.root_info import RootInfo
from hcomm_proto.session import Explanation
from hcomm_proto.topology.graph import Topology
from hcomm_proto.topology.table import RankTable

__all__ = [
    "AuthError",
    "ClosedError",
    "CommTimeoutError",
    "Communicator",
    "Config",
    "ConnectError",
    "DaemonLostError",
    "Envelope",
    "Event",
    "Explanation",
    "Get",
    "HcommError",
    "InvalidArgumentError",
    "MismatchError",
    "NotFoundError",
    "NotSupportedError",
    "OneSided",
    "PeerLostError",
    "Plan",
    "Put",
    "RankTable",
    "Received",
    "Recv",
    "ResourceError",
    "RootInfo",
    "Send",
    "Stream",
    "SuspendedError",
    "Tiling",
    "TilingContext",
    "Topology",
    "Window",
    "Work",
    "aio",
    "alloc_com_resource_by_tiling",
    "attach",
    "comm_destroy",
    "comm_init_all",
    "comm_init_cluster_info",
    "comm_init_root_info",
    "get_comm_handle_by_group",
    "get_comm_name",
    "get_l0_topo_type",
    "get_root_info",
    "init",
    "join",
    "recover",
    "spawn",
    "suspend_all",
    "wait_all",
    "wait_any",
]

# Types print and pickle under the name that users import them by, wherever they are defined.
for _name in __all__:
    if isinstance(_public := globals()[_name], type):
        _public.__module__ = __name__

logging.getLogger("hcomm").addHandler(logging.NullHandler())
