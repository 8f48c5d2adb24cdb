"""KeyboardInterrupt at any moment of a call."""

from pathlib import Path

import pytest
from faults import kit
from support import run_script

INTERRUPTER = Path(__file__).with_name("interrupter.py").read_text()
ROUNDS = 30


@pytest.mark.parametrize("store", ["throw-away", "durable"])
@pytest.mark.parametrize("form", ["list", "iter"])
@pytest.mark.parametrize("how", ["map", "imap"])
def test_the_next_call_works_wherever_an_interrupt_struck(how, form, store):
    out, err = run_script(INTERRUPTER, how, form, store, ROUNDS)
    assert int(out) > 0
    assert "Traceback" not in err, err
    assert store != "durable" or kit.is_intact(".flexiq_mp/store.db")
