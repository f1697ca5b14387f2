"""Rank tables and the rank graph. Pure: nothing here dials an address."""
