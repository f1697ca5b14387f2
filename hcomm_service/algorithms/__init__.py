"""Collective algorithms, written as schedules: lists of what one rank sends, receives and reduces. They do no I/O.

`schedule` defines the steps. `ring`, `mesh`, `doubling`, `nhr`, `rooted`, `all_to_all`, `scans` and `two_level` each
hold one family of algorithms, and `phases` has what they share. `compose` builds whole collectives from them, and
`choice` picks the algorithm for a call. For long links, `direct` has forms with fewer steps, and `batches` cuts a
schedule into stages. This package may import hcomm_proto, and nothing else from hcomm_service.
"""
