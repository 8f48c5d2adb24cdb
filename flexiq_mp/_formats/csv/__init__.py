"""This package reads and writes CSV and TSV.

    CsvReader, CsvPacker  == CsvRows ==>  RowTask, in workers  == Lines ==>  CsvWriter
    (reading, packing)       (rows)       (adapter)                          (writing)

Nothing is imported here, so that a worker loads only what `packing` and `adapter` need.
"""
