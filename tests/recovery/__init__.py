"""Carrying on after a failure."""
