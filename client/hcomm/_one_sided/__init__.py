"""One-sided access, as a thin layer over sends and receives that users' own never match.

The origin sends a request. The target checks it, answers, and holds the array registered until the access ends. Then
the data moves as one message. An origin that has mapped the array passes the target's gate instead (`mapping`).
"""
