"""Turns the arguments of an operation into checked work that a stream can run.

A collective becomes a job, and a send or receive becomes a batch of transfers. Nothing here queues or waits, so the
blocking, stream, asyncio and torch forms all share it. `collectives` has the collectives whose parts are of one size,
`scans` the prefix reduction, `uneven` the `_v` forms, `objects` the `_object` forms, `presized` the forms that torch
needs, and `transfers` and `object_transfers` sends and receives. They are built from `arrays` and `foreign` (checking
arguments), `integers` (Python ints), `jobs` (calls and jobs), `outputs` (where results are written), `pickling` and
`object_messages` (objects as bytes), and `row_types` (dtypes as bytes).

This package may import `hcomm_proto`, and nothing else of `hcomm`.
"""
