"""The rendezvous, in which ranks that share root info find each other and get their first membership.

`rendezvous` has the rules, and `first_join` runs them over gRPC, as host and as joiner. `peers` is the result: the
membership as one rank sees it. `client` makes the same service's calls later, for reconfiguration. `round_trips`
measures how far a joining rank is from its host. It may import `net`, `tasks` and the data path.
"""
