"""Executes the example notebooks in a real kernel."""

import re
from pathlib import Path

import nbformat
import pytest
from jupyter_client.manager import AsyncKernelManager
from nbclient import NotebookClient

NOTEBOOKS = Path(__file__).parents[2] / "notebooks"


@pytest.fixture(autouse=True)
def own_folders(monkeypatch, tmp_path):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.setenv("TMPDIR", str(tmp_path))


def outputs_of(name):
    notebook = nbformat.read(NOTEBOOKS / f"{name}.ipynb", 4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(cell.outputs or cell.execution_count for cell in cells)
    manager = AsyncKernelManager(ip="127.0.0.1")
    NotebookClient(notebook, manager, shutdown_kernel="immediate").execute(cleanup_kc=True)
    return [output for cell in cells for output in cell.outputs]


def text_of(outputs):
    return "\n".join(each.get("text") or each.data["text/plain"] for each in outputs)


def test_quickstart():
    text = text_of(outputs_of("quickstart"))
    assert "17984 primes" in text and "[1.5, 2.5, 4.0]" in text and "reus" in text


def test_monte_carlo():
    outputs = outputs_of("monte_carlo")
    text = text_of(outputs)
    assert "<Failure price[0] item=0.0: ZeroDivisionError" in text
    assert re.findall("pricing at volatility (.*)", text) == ["0.0"]
    black_scholes = 7.128
    assert float(re.search(r"\n0\.2 +(\S+)", text)[1]) == pytest.approx(black_scholes, abs=0.1)
    assert "image/png" in outputs[-1].data


def test_csv_job():
    text = text_of(outputs_of("csv_job"))
    assert "is there a target? False" in text and "reus" in text
    assert "rows_read=600, rows_written=599, rows_rejected=1" in text
    assert re.search(r"00450 +islands +1 +4\.50", text)


def test_frames():
    text = text_of(outputs_of("frames"))
    assert "<Failure row 77 item={'raw': 'offline'}" in text and "<Failure row 1200" in text
    assert re.search(r"0\.009 MWh +9\.0+ +MWh", text)
    assert "reusing 39 results; running 1 new item" in text
    assert "#77: M01 used 8.1 kWh | as pandas: True" in text
