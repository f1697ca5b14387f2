"""Showing operators what the ranks are doing, without slowing their calls.

`monitor` answers `hcomm status` and `hcomm trace`, and `metrics` serves Prometheus. It may import `membership` and
whatever that may import.
"""
