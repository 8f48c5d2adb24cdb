"""Races flexiq-mp against its peers. Run `python -m benchmarks --help`."""
