"""Streams, which run calls in order: on the caller's thread if nothing is ahead, and otherwise on the stream's worker
thread. The blocking and the queued methods for every operation are declared here too. It may import `_ops` and
`_remote`.
"""
