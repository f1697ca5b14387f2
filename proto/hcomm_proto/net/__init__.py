"""Addresses, and how connections are set up and secured.

`address` parses addresses. `auth` proves a secret, `tls` loads certificates, and `certificates` says what is wrong with
one. `rpc` has gRPC's options and the way that errors cross it. `monitors` names the local sockets that `hcomm status`
asks. This package may import `v1`, `errors`, `limits`, `ops`, `dtypes` and `ipc`.
"""
