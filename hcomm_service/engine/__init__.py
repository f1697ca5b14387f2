"""The data plane: runs collectives and transfers over links, on the threads that ask for them."""
