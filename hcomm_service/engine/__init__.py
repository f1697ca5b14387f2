"""The data plane: it runs collectives, sends and receives over links, on the threads that ask for them.

`engine` holds one rank's lanes. A *lane* is one stream of collectives, or all sends and receives, with links of its
own. `compiler` turns a call and its schedule into a `program`, and `executor` runs that without the GIL, reducing with
`kernel` and the vector code in simd/. `lane` adds the program cache and the errors to the executor, `recorder` keeps
the latest calls, and `stalls` reports those that wait long. `context` is the engine's interface to the control plane.
Sends and receives are in `p2p`. Of hcomm_service, this package may import only `algorithms` and `links`.
"""
