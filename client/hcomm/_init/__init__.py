"""The ways to join a communicator."""
