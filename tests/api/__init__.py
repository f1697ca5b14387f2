"""The public calls, with real processes, against NumPy."""
