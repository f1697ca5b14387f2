"""What a client and its daemon both know of a collective call. It may import `ipc`."""
