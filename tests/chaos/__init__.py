"""The chaos run. docs/explanation/testing.md says what it does.

`__main__` starts one process for each job, which does what `run` says: it strikes the job with `faults` and `harmless`
events in turn. `job` follows the ranks, which `processes` forks. Each is a `rank` that does `work`. `connections`
resets their connections. The rules that need no process are in `blame` and `growth`.
"""


class ChaosError(Exception):
    """hcomm broke a promise."""
