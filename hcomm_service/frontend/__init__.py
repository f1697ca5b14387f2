"""Serves a client on this machine through a ring in shared memory, with no Python for a repeated call.

The client can write anything into that memory, and can die at any moment. Every field is copied out once and then
checked, and a client that breaks the protocol ends only its own communicator. It may import `engine` and `links`.
"""
