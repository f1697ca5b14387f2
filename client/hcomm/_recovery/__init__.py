"""Carrying on after a failure. docs/recovery.md is its manual."""
