"""This package reads and writes Parquet. Importing any of its modules imports pyarrow."""
