"""The rank daemon. Not public: import from `hcomm`."""
