"""Collective algorithms as pure schedules, and the choice among them."""
