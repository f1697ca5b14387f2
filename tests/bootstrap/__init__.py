"""The ways in which ranks find each other and join."""
