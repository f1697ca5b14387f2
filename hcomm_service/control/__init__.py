"""The control plane, on asyncio and gRPC: meeting, liveness, diagnosis, and serving clients."""
