"""The client of a separate daemon. v1/daemon.proto has the protocol."""

from hcomm._remote.session import RemoteDaemon

__all__ = ["RemoteDaemon"]
