"""What a communicator and its process know."""
