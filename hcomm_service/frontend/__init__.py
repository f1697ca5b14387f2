"""How a separate daemon serves its clients. An embedded daemon does not use it.

`service` implements the gRPC service of daemon.proto, and `leases` tracks which client holds which rank.
`client_hosts` notices a client on TCP whose host has vanished.

A client's calls arrive through one of the `pipes` and are run by `attachments`; or, from a client on this machine,
through a ring in shared memory, which the compiled `ring_collectives` and `ring_transfers` serve. A client can write
anything into that memory, and can die at any moment, so every field is copied out once and then checked, and a client
that breaks the protocol ends only its own communicator (see `errors`). It may import all of this package but `embedded`
and `server`.
"""
