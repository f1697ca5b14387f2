"""What the processes of one machine use to share memory, and to wait for each other.

`regions` makes and passes shared memory, which compiled code looks up in a `region_table`. `packets` is the socket
between a client and its daemon, and `ring` a message queue in shared memory. `waiting` spins or sleeps, as `cores` says
it can afford to. `forks` keeps a forked child out of its parent's connections, `grpc_copy` gives it a gRPC of its own,
and `descriptors` finds gRPC's sockets. The other `.pxd` and `.h` files wrap atomics, copies and system calls. This
package may import `v1`, `errors`, `limits`, `resources`, `ops` and `dtypes`.
"""
