"""One-sided access, in which one rank (the origin) reads or writes an array of another (the target). It is built on
sends and receives that users' own never match: the origin sends a request, the target checks it and answers, and the
data moves as one message. An origin on the same host may instead map the array and copy the data itself (see
`mapping`). It may import `_plans`, `_streams`, `_ops` and `_remote`.
"""
