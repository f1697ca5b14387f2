"""Listening, dialling and authentication between daemons, with no knowledge of ranks or communicators.

`dialing` makes a gRPC call to another daemon, and `interceptor` checks the secret on calls that arrive. `strangers`
hangs up on callers that never prove it, and `health_service` answers gRPC's health checks and watches. `sockets` dials
plain sockets, `listener` accepts them, and `handshake` authenticates the shm and tcp links that come through them.
`encryption` puts TLS under that. `ends` tells where a connection of gRPC's leads, and `calls` keeps a cancelled call
from leaking. Of this package, it may import only `tasks` and the data path (`engine`, `links`, `algorithms`).
"""
