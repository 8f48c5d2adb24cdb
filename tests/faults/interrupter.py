"""Interrupts calls at random moments, and checks after each that the next call works.

Usage: python interrupter.py map|imap throw-away|durable ROUNDS
"""

import faulthandler
import random
import signal
import sys
import threading
import time

import flexiq_mp as fq

ITEMS = [[x, bytes(800_000)] if x == 100 else [x] for x in range(300)]
EXPECTED = [x * x for x in range(300)]
ALARM = getattr(signal, "SIGALRM", signal.SIGINT)
raised = []


def square(item):
    return item[0] ** 2


def interrupt(*_):
    raised.append(KeyboardInterrupt())
    raise raised[-1]


def excuse(unraisable):
    """Python itself drops an interrupt that strikes inside a finalizer."""
    if isinstance(unraisable.exc_value, KeyboardInterrupt):
        raised.clear()
    else:
        sys.__unraisablehook__(unraisable)


def set_alarm(seconds):
    """Gives the function that cancels it."""
    if hasattr(signal, "setitimer"):
        signal.setitimer(signal.ITIMER_REAL, seconds)
        return lambda: signal.setitimer(signal.ITIMER_REAL, 0)
    timer = threading.Timer(seconds, signal.raise_signal, [ALARM])
    timer.start()
    return lambda: (timer.cancel(), timer.join())


def is_interrupted(call, after):
    raised.clear()
    try:
        cancel = set_alarm(after)
        results = call()
        cancel()
    except KeyboardInterrupt:
        return True
    except RuntimeError as error:
        # Python 3.11 itself wraps an interrupt that strikes while an import defines a class.
        if "__set_name__" in str(error) and error.__cause__ in raised:
            return True
        raise
    if raised:
        raise AssertionError("the interrupt was swallowed") from raised[0]
    assert results == EXPECTED
    return False


def main(how, form, store, rounds):
    def call():
        run_id = f"{form}-{number}" if store == "durable" else None
        items = iter(ITEMS) if form == "iter" else ITEMS
        return list(getattr(fq, how)(square, items, run_id=run_id, workers=2))

    signal.signal(ALARM, interrupt)
    sys.unraisablehook = excuse
    chance = random.Random(f"{how} {form} {store}")
    seconds, interrupts = [], 0
    for number in range(-3, int(rounds)):  # noqa: B007
        faulthandler.dump_traceback_later(20, exit=True)
        for _ in range(chance.choice([1, 1, 2]) if len(seconds) >= 3 else 0):
            interrupts += is_interrupted(call, chance.uniform(1e-6, min(seconds[:3])))
        began = time.perf_counter()
        assert call() == EXPECTED
        seconds.append(time.perf_counter() - began)
    print(interrupts)


if __name__ == "__main__":
    for form in ("list", "iter"):
        main(sys.argv[1], form, *sys.argv[2:])
