"""Tests of one module each. It is a package so that workers can import its files by name."""
