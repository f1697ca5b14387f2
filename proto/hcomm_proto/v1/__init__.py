"""Version 1 of the wire protocol: the .proto files, and the stubs that `make proto` generates from them."""
