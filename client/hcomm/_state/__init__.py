"""The state behind each `Communicator`, and the process's registry of them. It may import `_one_sided`, `_plans`,
`_streams`, `_ops` and `_remote`, but not the `Communicator` class.
"""
