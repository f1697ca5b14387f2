"""The `hcomm` command, and the daemon that it runs."""
