"""Sends and receives.

A client with a separate daemon uses `request`, `progress` and `transfer_lane` too, over its link to that daemon. The
rest is the daemon's: `matching`, a `channel` with each peer, and the `exchange` that holds them.
"""
