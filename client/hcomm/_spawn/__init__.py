"""`spawn`, which runs a function on ranks that it starts.

The caller starts one new interpreter, the supervisor, which imports hcomm once and forks the ranks. `api` checks the
arguments and finds the first cause of a failure, and `calls` pickles the function. `job` is the caller's side of the
processes, `output` shows what they print, and `environment` gives their variables. `supervisor` and `rank` run in those
processes, and `messages` is what passes between them and the caller.
"""

from hcomm._spawn.api import spawn

__all__ = ["spawn"]
