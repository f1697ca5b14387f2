"""Addresses, and how hcomm uses gRPC and TLS."""
