"""The control plane on a simulated network, with a virtual clock. A seed decides every event of a run.

`scheduler` has the clock and each process's event loop. `network` has the connections, and `clients` the daemon's calls
over them. `node` is one rank, and `world` the job. `events` lists what can happen to a job. `liveness_scenarios` and
`agreement_scenarios` say what must hold then, and `seeds` picks one of them. `python -m simulation` runs many seeds.
"""
