"""This package reads and writes JSON Lines. A worker loads only `rows`, `packing` and `adapter`."""
