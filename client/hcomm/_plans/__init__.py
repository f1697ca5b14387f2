"""Plans: collectives on fixed arrays that are recorded once and replayed. `plan` records and runs them, `steps` fuses
the recorded calls, `handoffs` batches the steps for the daemon, and `claims` keeps running plans apart. It may import
`_streams`, `_ops` and `_remote`.
"""
