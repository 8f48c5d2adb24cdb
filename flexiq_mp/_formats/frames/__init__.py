"""Frames, series, groups and arrays as a map's input, and its results as a series or a frame.

Workers import `adapters`, `columns` and `slices`, and a library's module only if a block needs it.
"""
