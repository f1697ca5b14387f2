"""What the processes of one machine use to share memory and to wait for each other."""
