"""HCCL's rank tables, and the graph of ranks that they describe. Nothing here dials an address.

`table` has the public `RankTable`, and `graph` the public `Topology`. Every format is read into the types of `model`:
versions 1.x by `server_lists`, version 2.0 by `rank_lists`, and topo files by `topo_files`. They use `document` to
check JSON, and `ranks` to check the numbering. `changes` replaces some ranks of a table. This package may import all of
`hcomm_proto` but `collective` and `session`.
"""
