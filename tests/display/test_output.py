import contextlib
import io
import logging
import os
import sys
import warnings
from pathlib import Path

import pytest
from support import INTERRUPTIBLE, notes, run_script, start_script

import flexiq_mp as fq

PRELUDE = "import logging, sys, warnings; import flexiq_mp as fq; from support import *\nif True:"


@pytest.fixture(autouse=True)
def buffered(monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)


def test_lines_arrive_whole_on_the_current_streams():
    def talk(item):
        print(item, "é" * (item * 37 % 9_000), "end")
        print(item, "err", file=sys.stderr)

    with (
        contextlib.redirect_stdout(io.StringIO()) as out,
        contextlib.redirect_stderr(io.StringIO()) as err,
    ):
        fq.map(talk, range(2_000), workers=2)
    expected = {f"{item} {'é' * (item * 37 % 9_000)} end" for item in range(2_000)}
    lines = out.getvalue().splitlines()
    assert (len(lines), len(set(lines) - expected)) == (2_000, 0)
    assert sorted(err.getvalue().splitlines()) == sorted(f"{item} err" for item in range(2_000))


def test_lines_arrive_while_the_task_runs():
    source = r"""
        import contextlib, io, os, pathlib, subprocess
        from support import c_library, wait_for_file, wait_until
        import flexiq_mp as fq

        def talk(_):
            print("python")
            os.write(1, b"descriptor \xff\n")
            subprocess.run("echo subprocess", shell=True, check=True)
            c_library().puts(b"native")
            wait_for_file("seen")

        with contextlib.redirect_stdout(io.StringIO()) as out, fq.Executor(workers=1) as executor:
            executor.submit_map(talk, [1])
            wait_until(lambda: "native" in out.getvalue())
            pathlib.Path("seen").touch()
        print(ascii(out.getvalue().replace(os.linesep, "\n")))
    """
    # On Windows a subprocess gets its parent's streams only if they share a console.
    out, _ = run_script(source, **INTERRUPTIBLE)
    assert out.strip() == ascii("python\ndescriptor \ufffd\nsubprocess\nnative\n")


def test_a_stream_that_cannot_take_the_text():
    ascii_only = io.TextIOWrapper(io.BytesIO(), "ascii", newline="\n")
    with contextlib.redirect_stdout(ascii_only):
        fq.map(print, ["é"])
        assert ascii_only.buffer.getvalue() == b"\\xe9\n"
        ascii_only.close()
        assert fq.map(print, ["nobody reads this"]) == [None]


def test_a_flood_waits_for_its_reader():
    import psutil

    source = """
        def flood(_):
            for _ in range(1_500):
                sys.stdout.write(("x" * 99 + "\\n") * 1_000)
        fq.map(flood, [1])
    """
    with start_script(PRELUDE + source, text=False) as process:
        received = largest = 0
        while data := process.stdout.read1(16_384):
            received += len(data)
            if received < 140_000_000 and received % 1_000_000 < len(data):
                largest = max(largest, psutil.Process(process.pid).memory_info().rss)
    assert (process.returncode, received) == (0, 1_500_000 * (99 + len(os.linesep)))
    assert 0 < largest < 80_000_000


def test_records_go_once_to_the_callers_handlers_at_its_levels(caplog, capsys):
    def talk(item):
        log = logging.getLogger("model")
        log.debug("debug %s", item)
        log.info("info %s", item, extra={"shape": [2, 3], "odd": sys})
        try:
            raise KeyError(item)
        except KeyError:
            logging.exception("failed")

    with caplog.at_level(logging.INFO, "model"):
        fq.map(talk, [7])
    info, error = caplog.records
    assert (info.getMessage(), info.name, info.funcName) == ("info 7", "model", "talk")
    assert info.shape == [2, 3] and info.odd == repr(sys) and info.process != os.getpid()
    assert "KeyError: 7" in error.exc_text
    caplog.clear()
    fq.map(talk, [8])
    assert caplog.messages == ["failed"]
    assert capsys.readouterr() == ("", "")


def test_long_records_stay_records(caplog, capsys):
    sizes = [20_000] * 300 + [3_000_000]
    fq.map(lambda size: logging.warning("x" * size), sizes, workers=2)
    assert sorted(map(len, caplog.messages))[:-1] == sizes[:-1]
    assert max(caplog.messages, key=len).endswith("(2,936,000 more characters)")
    assert not any(capsys.readouterr())


def test_a_module_that_sets_up_logging_on_import():
    Path("model.py").write_text(
        "import logging\n"
        "log = logging.getLogger('model')\n"
        "log.setLevel('INFO')\n"
        "log.propagate = False\n"
        "log.addHandler(logging.StreamHandler())\n"
        "log.addHandler(logging.FileHandler('model.log'))\n"
        "def fit(item): log.debug('fit %s', item)\n"
    )
    source = " import model; model.log.setLevel('DEBUG'); fq.map(model.fit, [1])"
    assert run_script(PRELUDE + source) == ("", "fit 1\n")
    assert notes("model.log") == ["fit 1"]


def library_with_a_logger_class():
    """It sets itself up as astropy does, which fails if its logger has been made before."""
    Path("site-packages").mkdir()
    Path("site-packages/stars.py").write_text(
        "import logging\n"
        "class Log(logging.Logger):\n"
        "    def set_up(self): self.setLevel('INFO')\n"
        "logging.setLoggerClass(Log)\n"
        "log = logging.getLogger('stars')\n"
        "logging.setLoggerClass(logging.Logger)\n"
        "log.set_up()\n"
    )
    return PRELUDE + "\n        sys.path.append('site-packages')"


@pytest.mark.parametrize("logger", ["stars.log", "log"])
def test_a_library_makes_its_own_logger_in_a_worker(logger):
    source = f"""
        import stars
        from stars import log
        fq.map(lambda item: logging.getLogger("other").info("nothing"), [0], workers=1)
        print(*fq.map(lambda item: type({logger}).__name__, [0], workers=1))
    """
    assert run_script(library_with_a_logger_class() + source) == ("Log\n", "")


def test_a_record_from_a_library_that_only_a_worker_has_imported():
    source = """
        fq.map(lambda item: __import__("stars").log.warning("twinkle"), [0])
        import stars
    """
    assert run_script(library_with_a_logger_class() + source) == ("", "twinkle\n")


def test_a_disabled_logger_does_not_silence_those_below_it():
    source = """
        logging.getLogger("app").disabled = True
        fq.map(lambda item: logging.getLogger("app.job").warning("heard"), [0])
    """
    assert run_script(PRELUDE + source) == ("", "heard\n")


def test_the_level_of_a_logger_holds_below_it_and_only_for_its_call():
    source = """
        def levels(item):
            below = logging.getLogger("app.part.piece")
            return below.isEnabledFor(15), item and logging.getLogger("app").level
        logging.getLogger("app").setLevel(15)
        print(*fq.map(levels, [0], workers=1))
        logging.getLogger("app").setLevel(25)
        print(*fq.map(levels, [0, 1], workers=1))
    """
    assert run_script(PRELUDE + source) == ("(True, 0)\n(False, 0) (False, 25)\n", "")


def test_a_caller_without_handlers():
    source = """
        def talk(item):
            logging.getLogger("model").info("info %s", item)
            logging.getLogger("model").warning("warning %s", item)
        fq.map(talk, [1])
        set_up = lambda: logging.basicConfig(level="INFO", format="own %(message)s")
        with fq.Executor(workers=1, initializer=set_up) as executor:
            executor.submit_map(talk, [2])
    """
    assert run_script(PRELUDE + source) == ("", "warning 1\nown info 2\nown warning 2\n")


def test_warnings_keep_their_class_in_every_call():
    for _ in range(2):  # The second time, the worker has given this warning before.
        with pytest.warns(ResourceWarning, match="leak") as caught:
            fq.map(lambda _: warnings.warn("leak", ResourceWarning, stacklevel=1), [1], workers=1)
        assert caught.pop(ResourceWarning).filename == __file__


def test_warnings_obey_the_callers_filters():
    Path("old.py").write_text(
        "import warnings\ndef call(): warnings.warn('internal', DeprecationWarning)\n"
    )
    source = """
        import old
        class Drift(UserWarning):
            def __init__(self, *, amount): self.amount = amount
            def __str__(self): return f"by {self.amount}"
        def talk(item):
            old.call()
            warnings.warn(Drift(amount=3))
            warnings.warn("unwanted")
        warnings.filterwarnings("ignore", "unwanted")
        fq.map(talk, range(100), workers=2)
        warnings.simplefilter("ignore", Drift)
        fq.map(talk, range(100), workers=2)
    """
    _, err = run_script(PRELUDE + source)
    assert err.count("Drift: by 3") == 1
    assert "internal" not in err and "unwanted" not in err
