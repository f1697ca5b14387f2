"""The ranks that this daemon runs. A member is one rank of one communicator in one epoch.

`member` ties a rank's engine to its failure detection, and handles leaving, suspending and aborting. `reports` and
`client_threads` say what it is doing. `broker` opens the links that the engine asks for, `tcp_links` and `grpc_links`
keep them connected, and `reconnections` decides for how long to dial. `shortages` decides what happens if a link takes
more than the process has left. `registry` finds the member that an incoming call or link is for. It may import
`reconfiguration`, `health`, `bootstrap`, `net`, `tasks` and the data path.
"""
