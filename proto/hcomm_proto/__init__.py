"""What the client and the rank daemon share. Not public: import from `hcomm`."""

from hcomm_proto.ipc import forks  # noqa: F401  It must set up gRPC's environment before anything imports gRPC.
