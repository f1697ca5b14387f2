"""The addresses that a daemon listens on.

`endpoint` runs the servers at one address, and routes each call to its rendezvous or member. `placement` chooses the
address that a rank listens on, and the one that it gives the others. It may import `observability`, `membership` and
whatever those may import.
"""
