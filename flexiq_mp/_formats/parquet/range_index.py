"""Handles pandas' `RangeIndex`, which a Parquet file has in its metadata and in no column."""

from __future__ import annotations

import json
from typing import Any

_KEY = b"pandas"


def labelled_rows(schema: Any) -> int | None:
    """Return how many rows the metadata labels, or None if it just numbers them from 0."""
    try:
        (index,) = json.loads(schema.metadata[_KEY])["index_columns"]
        is_numbering = (index["name"], index["start"], index["step"]) == (None, 0, 1)
        return None if is_numbering else len(range(index["start"], index["stop"], index["step"]))
    except (KeyError, TypeError, ValueError):  # There is no index, or it is in columns.
        return None


def without_index(schema: Any) -> Any:
    """Return a schema that keeps the rest of pandas' metadata, such as its dtypes."""
    described = json.loads(schema.metadata[_KEY]) | {"index_columns": []}
    return schema.with_metadata(schema.metadata | {_KEY: json.dumps(described).encode()})
