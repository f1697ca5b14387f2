"""The rendezvous, in which ranks that share root info find each other and get their first membership.

`rendezvous` has the rules, and `first_join` runs them over gRPC, as host and as joiner. `peers` is the result: the
membership as one rank sees it. `client` makes the same service's calls later, for reconfiguration. It may import `net`,
`tasks` and the data path.
"""
