"""Tells a file's format and compression from its name."""

import os
from pathlib import Path

COMPRESSIONS = (".gz", ".bz2", ".xz")
# Any other suffix, such as .txt or .dat, promises nothing that CSV would break.
OTHER_FORMATS = frozenset(
    """
    .7z .br .lz .lz4 .lzma .rar .snappy .sz .tar .tbz .tbz2 .tgz .txz .z .zip .zst .zstd .bgz
    .gzip .bzip2 .numbers .ods .xls .xlsb .xlsm .xlsx .doc .docx .pdf .htm .html .xml
    .geojson .json .jsonl .ndjson .toml .yaml .yml .msgpack
    .arrow .avro .feather .ipc .orc .parq .parquet .pq .db .dbf .duckdb .sqlite .sqlite3
    .dta .h5 .hdf .hdf5 .mat .nc .npy .npz .pickle .pkl .rdata .rds .sas7bdat .sav
    """.split()  # noqa: SIM905
)


def split_name(path: str) -> tuple[str, str, str]:
    """Split a path into stem, format suffix and compression suffix: `out`, `.csv`, `.gz`."""
    stem, suffix = os.path.splitext(path)
    if suffix.lower() in COMPRESSIONS:
        return *os.path.splitext(stem), suffix
    return stem, suffix, ""


def numbered(path: str, number: int) -> str:
    """Add a number to a path's stem, as in `out-2.csv.gz`."""
    stem, suffix, compression = split_name(path)
    return f"{stem}-{number}{suffix}{compression}"


def compression_of(path: str) -> str:
    return split_name(path)[2].lower()


def other_format_of(path: str) -> str | None:
    """Return the suffix if it names a format that is not CSV, and else None."""
    suffix = split_name(path)[1]
    return suffix if suffix.lower() in (*OTHER_FORMATS, *COMPRESSIONS) else None


def absolute_path(path: str) -> str:
    """Do as `os.path.abspath`, which would drop a `..` after a link, and so name another file."""
    return str(Path(path).absolute())
