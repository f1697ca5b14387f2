"""Shrink, grow and resume: agreeing on the membership of a communicator's next epoch.

Each rank has a `participant`, which sends its request to a `coordinator`, normally the lowest rank that answers. The
coordinator waits until the rules in `quorum` are met, and then has the new membership decided by `paxos`. Newcomers
wait in `admission` until a grow takes them in. It may import `health`, `bootstrap`, `net`, `tasks` and the data path.
"""
