"""Rules of the repository: layering, packaging, the manual and the benchmarks."""
