"""Tests of the compiled engine that need threads, sockets or other processes."""
