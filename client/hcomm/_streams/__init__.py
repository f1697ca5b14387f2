"""Running one stream's calls in order: on the caller's thread, or on the stream's worker."""
