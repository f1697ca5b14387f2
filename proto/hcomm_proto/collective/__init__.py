"""What a client and its daemon both need to know about a collective call.

`call` describes a call, and `parts` its data. `staging` lays out data that has to be copied through a buffer, and
`staging_ring` does so for memory shared with a separate daemon. `buffers` allocates what is not shared. `lane` is the
compiled base of everything that runs calls, and `replay` runs a plan's recorded calls. This package may import all of
`hcomm_proto` but `session`.
"""
