"""What the client and the rank daemon share. It is not public: import from `hcomm`.

Each part may import only those before it in this list: `v1` (the gRPC protocol), `errors`, `interrupts` (their
wording), `limits`, `clock` (time without pauses), `garbage` (freeing ended epochs), `resources` (shortages), `threads`
(stacks), `ops` (the names of operations), `dtypes`, `ipc` (shared memory), `net` (addresses and security), `config`,
`root_info`, `topology` (rank tables), `collective` (call descriptors and their data), and `session` (the interface
between a client and its daemon).
None of them imports `hcomm` or `hcomm_service`.
"""

from hcomm_proto.ipc import forks  # noqa: F401  It must set up gRPC's environment before anything imports gRPC.
