import subprocess
import sys
from pathlib import Path

import pytest
from support import MAX_SCRIPT_SECONDS, run_script

import flexiq_mp as fq

SCRIPT = """
    import flexiq_mp as fq
    import rates

    fq.map(lambda x: rates.SHARE // x, [1, 0], run_id="job", on_error="collect")
"""


def resume(*options):
    command = [sys.executable, "-m", "flexiq_mp", "resume", "job", *options]
    return subprocess.run(command, capture_output=True, text=True, timeout=MAX_SCRIPT_SECONDS)


def test_a_run_does_not_go_on_silently_with_an_edited_module():
    Path("rates.py").write_text("SHARE = 10\n")
    run_script(SCRIPT)
    Path("rates.py").write_text("# Only a comment is new.\n\nSHARE = 10\n")
    assert "ZeroDivisionError" in resume().stderr

    Path("rates.py").write_text("import numpy\n\nSHARE = numpy.int64(20)\n")
    refusal = resume()
    assert refusal.returncode and "rates.py changed" in refusal.stderr
    with fq.Client() as client:
        with pytest.raises(fq.RunMismatchError, match="fixed function"):
            client.run("job").retry()
        assert resume("--on-change", "keep").returncode == 0
        assert client.run("job").result() == [10, 0]
