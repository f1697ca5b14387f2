"""The functions that join a communicator: at the start of a job (`api`), or one that is under way (`rejoining`). It may
import `_communicator` and all that lies below it, but not `aio`, `torch` or `cli`.
"""
