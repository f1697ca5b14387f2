"""Ranks that die, freeze, are late or make the wrong call, and networks that fail."""
