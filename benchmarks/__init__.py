"""hcomm's benchmarks. From the top of the checkout: `python -m benchmarks --help`."""
