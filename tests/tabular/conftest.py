from contextlib import closing

import pytest

import flexiq_mp as fq
from flexiq_mp._formats.csv.reading import CsvReader
from flexiq_mp._formats.files import text_reader
from flexiq_mp._formats.files.contracts import scan_here


@pytest.fixture
def save(tmp_path):
    def save(content, name="in.csv"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


@pytest.fixture
def read(save):
    """The rows of a CSV file with the given content."""
    return lambda content, name="in.csv", **options: list(
        fq.rows(save(content, name), format="csv", **options)
    )


@pytest.fixture
def convert(save, tmp_path):
    """Runs a job on a CSV file with the given content, collecting failures. Gives the report."""

    def convert(fn, content, target="out.csv", **options):
        target = target if target == "-" else tmp_path / target
        return fq.map_csv(fn, save(content), target, on_error="collect", workers=0, **options)

    return convert


@pytest.fixture
def cut_at(monkeypatch):
    """Makes readers cut text after so many characters, or with `by_ranges` so many bytes."""

    def cut_at(size, by_ranges=False):
        monkeypatch.setattr(text_reader, "CHUNK_SIZE", size)
        monkeypatch.setattr(text_reader, "RANGE_SIZE", size)
        monkeypatch.setattr(text_reader, "MIN_RANGES", 0 if by_ranges else 1 << 40)
        monkeypatch.setattr("flexiq_mp._formats.csv.reading.SAMPLE_LINES", 1)

    return cut_at


@pytest.fixture
def records_of():
    """Reads a CSV file. Gives its reader, each record with its line, and the error at the end."""

    def records_of(path, keeps_blanks=True, **options):
        def scan_ahead(scans):  # As workers do, before the earlier parts are known.
            return scan_here(list(scans))

        found, failure = [], None
        with closing(CsvReader(str(path), **options)) as reader:
            reader.layout["keeps_blanks"] = keeps_blanks
            try:
                for rows, line in reader.pieces(scan_ahead):
                    found += zip([line + n for n in rows.offsets()], rows.records, strict=True)
            except fq.CsvError as error:
                failure = str(error)
        return reader, found, failure

    return records_of
