"""Detecting lost ranks, and finding out who is at fault when a call stalls or fails.

`watch` follows one peer, and decides when it can no longer be reached. `liveness` keeps a few watches, reports lost
ranks, and spreads what it learns. `view` has its rules, and records who is gone. `peer_client` makes their calls.
`diagnosis` turns a problem that the engine reports into an error that names the right ranks, and `chains`
follows waits from rank to rank for it.
It may import `bootstrap`, `net`, `tasks` and the data path.
"""
