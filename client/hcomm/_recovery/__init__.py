"""Carrying on after a failure: suspending, reconfiguring (resume, shrink and grow) and snapshots. It works on a
`CommunicatorState`, and may import `_state` and what that may, but not the `Communicator` class.
"""
