"""The backend of `torch.distributed`. A folder called `torch` would hide torch itself from the ranks."""
