"""Detecting lost ranks, and finding out who is at fault when a call stalls or fails.

`liveness` is where a lost rank is detected: it watches a few peers, and spreads what it learns. `view` has its rules,
and records who is gone. `diagnosis` turns a problem that the engine reports into an error that names the right ranks.
It may import `bootstrap`, `net`, `tasks` and the data path.
"""
