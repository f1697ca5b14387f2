"""The client of a rank daemon that runs in a separate process.

`session` implements `hcomm_proto.session` by calling the daemon, over the gRPC channel in `connection`, and `heartbeat`
notices a daemon that has frozen. Data takes one of two ways. To a daemon on this machine it goes through shared memory:
`ring_lane` for collectives, and `ring_mailbox` for sends and receives. To any other it goes in gRPC messages:
`grpc_lane` and `grpc_mailbox`, helped by `python_mailbox`. All four see their session as an `owner`. `thread_reports`
answers `hcomm status --stacks`. v1/daemon.proto has the protocol. This package may import `hcomm_proto` and, in
compiled code, the engine's types. It imports nothing else of `hcomm`.
"""

from hcomm._remote.session import RemoteDaemon

__all__ = ["RemoteDaemon"]
