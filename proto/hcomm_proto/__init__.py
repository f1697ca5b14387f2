"""What the client and the rank daemon share. Not public: import from `hcomm`."""
