import contextlib
import os
import re
import subprocess
import textwrap
import time

import pytest
from faults import kit
from support import (
    INTERRUPTIBLE,
    IS_WINDOWS,
    MAX_SCRIPT_SECONDS,
    interrupt,
    run_script,
    start_script,
    wait_for_file,
)

import flexiq_mp as fq
from flexiq_mp._display.progress import Bars

PRELUDE = "import logging, sys, time; import flexiq_mp as fq; from support import *\nif True:"


def on_terminal(source, size=(24, 80), meanwhile=lambda process: None):
    """All that a script writes to a terminal."""
    if IS_WINDOWS:
        return on_a_pipe_that_says_it_is_a_terminal(source, size[1], meanwhile)
    import pty
    import termios

    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, size)
    with start_script(PRELUDE + source, stdout=theirs, stderr=theirs, **INTERRUPTIBLE) as process:
        os.close(theirs)
        written = b""
        try:
            meanwhile(process)
            with contextlib.suppress(OSError):  # Linux's way to say that the other end is closed.
                while data := os.read(ours, 1 << 16):
                    written += data
            assert process.wait() == 0, written
        finally:
            process.kill()
            os.close(ours)
    return written.decode()


def on_a_pipe_that_says_it_is_a_terminal(source, columns, meanwhile):
    """Windows has no pty, and a console keeps only what is left to be seen."""
    pretend = f"""
        sys.stdout.isatty = sys.stderr.isatty = lambda: True
        sys.stdout.reconfigure(line_buffering=True)
        os.get_terminal_size = lambda _: os.terminal_size(({columns}, 24))
    """
    source = textwrap.dedent(pretend) + PRELUDE + source
    options = {"stderr": subprocess.STDOUT, "text": False, **INTERRUPTIBLE}
    with kit.running("import os, sys" + source, **options) as process:
        meanwhile(process)
        written, _ = process.communicate(timeout=MAX_SCRIPT_SECONDS)
    assert process.returncode == 0, written
    return written.decode().removesuffix("\x1b[0m")  # colorama, which tqdm uses, resets colours.


def screen(written):
    """The lines that are left to be seen."""
    lines, row, column = [""], 0, 0
    for piece in re.findall(r"\x1b\[A|\r|\n|[^\r\n\x1b]+|\x1b", written):
        assert piece != "\x1b"
        if piece == "\r":
            column = 0
        elif piece in ("\n", "\x1b[A"):
            row += 1 if piece == "\n" else -1
            lines += [""] * (row == len(lines))
        else:
            lines[row] = (
                lines[row][:column].ljust(column) + piece + lines[row][column + len(piece) :]
            )
            column += len(piece)
    return [line.rstrip() for line in lines if line.strip()]


def test_only_a_call_that_keeps_a_person_waiting_gets_a_bar():
    source = """
        from flexiq_mp._display.progress import Bars
        quick = Bars(None); quick.update("quick", 1, 0, 1); quick.close()
        fq.map(time.sleep, [0.6, 0, "x"], on_error="collect")
    """
    (line,) = screen(on_terminal(source, (24, 60)))
    assert re.fullmatch(r"sleep: 100%\|.*\| 3/3 \[.*, 1 failed\]", line)
    assert len(line) < 60


def test_no_bar_in_a_log_file():
    assert run_script(PRELUDE + " fq.map(time.sleep, [0.6])") == ("", "")


def test_output_does_not_tear_the_bar():
    source = """
        logging.basicConfig(format="%(message)s")
        def talk(item):
            time.sleep(0.01)
            print("out", item)
            print("err", item, file=sys.stderr)
            logging.warning("log %d", item)
        fq.map(talk, range(20), progress="talking")
    """
    *lines, bar = screen(on_terminal(source))
    expected = [f"{kind} {item}" for kind in ("out", "err", "log") for item in range(20)]
    assert sorted(lines) == sorted(expected)
    assert bar.startswith("talking: 100%")


def test_half_a_line_is_not_overwritten():
    source = " fq.map(lambda _: print('half', end=''), [1], progress='x')"
    half, bar = screen(on_terminal(source, (0, 0)))  # as in some containers
    assert half == "half" and bar.startswith("x: 100%")


def test_one_bar_for_each_fan_out():
    source = """
        workflow = fq.Workflow("w").step("seed", list, args=([0.05] * 6,))
        workflow.fan_out("first", time.sleep, after="seed").fan_out("second", str, after="first")
        with fq.Executor(workers=2) as executor:
            executor.submit_workflow(workflow).wait(progress="job")
        print("after")
    """
    first, second, after = screen(on_terminal(source))
    assert re.match(r"job first: 100%.* 6/6 ", first)
    assert re.match(r"job second: 100%.* 6/6 ", second)
    assert after == "after"


def test_it_sits_below_the_programs_own_bar():
    source = """
        from tqdm import tqdm
        for _ in tqdm(range(1), desc="outer"):
            fq.map(print, ["hello"], progress="inner")
    """
    written = on_terminal(source)
    assert "\n\rinner" in written
    assert [line.partition(":")[0] for line in screen(written)] == ["hello", "inner", "outer"]


def test_bars_and_prints_work_after_ctrl_c():
    source = """
        try:
            fq.map(lambda _: (note("started"), time.sleep(60)), [1], progress="first")
        except KeyboardInterrupt:
            fq.map(print, ["hello"], progress="second")
    """

    def press_ctrl_c(process):
        wait_for_file("started")
        interrupt(process.pid)

    first, hello, second = screen(on_terminal(source, meanwhile=press_ctrl_c))
    assert " 0/1 " in first and hello == "hello" and " 1/1 " in second


def test_tqdm_is_imported_only_for_a_bar():
    source = """
        fq.map(lambda _: print("a line", file=sys.stderr), [1])
        assert "tqdm" not in sys.modules
        fq.map(abs, [1], progress=True)
        assert "multiprocessing" not in sys.modules
        import tqdm
        assert tqdm.__version__ and list(tqdm.trange(2)) == [0, 1]
    """
    assert "abs: 100%" in run_script(PRELUDE + source)[1]


def test_it_starts_from_what_was_reused(capsys):
    options = {"run_id": "job", "on_error": "collect", "on_change": "keep"}
    fq.map(lambda item: 1 / (item < 8), range(10), **options)
    fq.map(lambda _: time.sleep(0.15), range(10), progress=True, **options)
    counts = re.findall(r"(\d+)/10 ", capsys.readouterr().err)
    assert (counts[0], counts[-1]) == ("8", "10")


@pytest.mark.parametrize(("total", "shown"), [(10**9, "/1000000000 ["), (None, " items [")])
def test_a_lazy_input(capsys, total, shown):
    results = fq.imap(abs, iter(range(10**9)), total=total, progress=True)
    next(results)
    results.close()
    assert shown in capsys.readouterr().err


def test_a_fraction_gives_the_share_and_the_time_left(capsys, monkeypatch):
    now = [0]
    monkeypatch.setattr("flexiq_mp._display.progress.monotonic", lambda: now[0])
    bars = Bars(True, "row")
    bars.update("in.csv", 1_000, 0, None, fraction=0.25)
    now[0] = 10
    bars.update("in.csv", 3_000, 7, None, fraction=0.5)
    bars.close()
    (line,) = screen(capsys.readouterr().err)
    assert re.fullmatch(r"in.csv:  50%\|.*\| 3000 rows \[00:10<00:20, 200 row/s, 7 failed\]", line)


def test_of_many_bars_the_unfinished_are_shown(capsys):
    bars = Bars(True)
    for number in range(100):
        bars.update(f"step{number}", 1 if number == 5 else 2, 0, 2)
    bars.close()
    names = [line.partition(":")[0] for line in screen(capsys.readouterr().err)]
    assert names == [f"step{number}" for number in (5, *range(91, 100))]


def test_a_label_stays_text(capsys):
    fq.map(abs, [], progress="{n}\x1b[2J\nx")
    (line,) = screen(capsys.readouterr().err)
    assert line.startswith(r"{n}\x1b[2J x: 100%")


def test_a_bad_option():
    with pytest.raises(fq.OptionError, match="progress must be"):
        fq.map(abs, [1], progress=1)
