"""The transports that carry frames between two ranks.

`link` is their common interface, and `frames` the header of a frame. `shm` implements it over shared memory, staging
large payloads in an `outbox`; `grpc_link` over gRPC streams of `chunks`; and `loopback` to the same rank. `tcp` does so
over a `connection` that can be replaced, with a `send_log` and a `receive_buffer`, and `striped` joins several of those
into one link. `tls` encrypts a connection, with the library that `openssl` finds. `windows` says how much a link keeps
in flight, and `queued` lets a ring take as much as a long tcp link. `group` holds one lane's links, and lets its thread
sleep until one of them is ready. `descriptors` receives a peer's shared memory even if descriptors are scarce. The
control plane makes the connections. This package may import hcomm_proto, and nothing from `engine` or the control
plane.
"""
