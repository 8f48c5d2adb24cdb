"""KeyboardInterrupt at any moment of a call."""

import importlib
import sys
from pathlib import Path

import pytest
from faults import kit
from support import run_script

import flexiq_mp as fq

INTERRUPTER = Path(__file__).with_name("interrupter.py").read_text()
ROUNDS = 20


@pytest.mark.parametrize("store", ["throw-away", "durable"])
@pytest.mark.parametrize("how", ["map", "imap"])
def test_the_next_call_works_wherever_an_interrupt_struck(how, store):
    out, err = run_script(INTERRUPTER, how, store, ROUNDS)
    from_list, from_iterator = map(int, out.split())
    assert from_list > 0 and from_iterator > 0
    assert "Traceback" not in err, err
    assert store != "durable" or kit.is_intact(".flexiq_mp/store.db")


def test_every_finalizer_copes_with_an_object_that_an_interrupt_left_half_built():
    root = Path(fq.__file__).parent
    other_system = "posix" if sys.platform == "win32" else "windows"
    modules = [
        importlib.import_module(".".join(path.relative_to(root.parent).with_suffix("").parts))
        for path in root.rglob("*.py")
        if other_system not in path.relative_to(root).parts and b" __del__" in path.read_bytes()
    ]
    values = [value for module in modules for value in vars(module).values()]
    classes = {each for each in values if isinstance(each, type) and "__del__" in vars(each)}
    assert len(classes) >= 5
    for each in classes:
        each.__new__(each).__del__()


def test_an_imap_resumes_while_a_traceback_still_holds_the_interrupted_one():
    def consume(stop_at):
        results = fq.imap(abs, range(100), run_id="job")
        for result in results:
            if result == stop_at:
                raise KeyboardInterrupt
        return result

    with pytest.raises(KeyboardInterrupt) as kept:  # as a notebook or a REPL keeps it
        consume(stop_at=5)
    assert consume(stop_at=None) == 99 and kept.traceback


def test_ctrl_c_at_the_end_of_a_with_block_still_waits_for_the_runs_to_stop():
    source = """
        import os, signal, threading
        from faults import kit
        from support import interrupt, note
        import flexiq_mp as fq

        signal.signal(signal.SIGINT, signal.default_int_handler)

        def task(_):
            if kit.is_first_time("once"):
                note("pids", os.getpid())
                kit.hold_the_gil()

        def press_ctrl_c():
            kit.wait_for_numbers("pids", 1)
            interrupt()

        try:
            with fq.Executor("job.db", workers=1) as executor:
                executor.submit_map(task, [0], run_id="job")
                threading.Thread(target=press_ctrl_c).start()
        except KeyboardInterrupt:
            print(kit.is_gone(*kit.numbers("pids")), flush=True)
        print(fq.map(task, [0], store="job.db", run_id="job"))
    """
    assert run_script(source)[0] == "True\n[None]\n"
