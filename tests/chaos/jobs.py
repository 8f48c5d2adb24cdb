"""The jobs that the chaos harness keeps killing. Each start resumes the one before.

A result is a value and a random stamp, so one that was lost and computed again can be told apart.
"""

import contextlib
import functools
import json
import operator
import os
import random
import sys
import time
import zlib

import flexiq_mp as fq

STORE = "store/job.db"
SEEN = "seen.jsonl"
GAVE_UP = 3  # the exit code when kills have used up an item's attempts, or the workers' starts
COUNT = 1_500
FLOOD = {f"request-{start}": range(start, start + 30) for start in range(0, COUNT, 30)}
THROTTLE = fq.Throttle(parents=2, concurrency_per_parent=2, max_buffered_tasks=40)


def value_of(x):
    if x % 149 == 0:
        return x.to_bytes(4) * 200_000  # a blob
    return x.to_bytes(4) * 70_000 if x % 71 == 0 else x * x  # in a pack, or else in a row


def task(x):
    if x % 61 == 0 and not os.path.exists(marker := f"markers/{x}"):
        open(marker, "w").close()
        raise ConnectionError("the first attempt fails")
    if x % 10 == 0:
        time.sleep(0.004)
    return value_of(x), os.urandom(4).hex()


def checksum(value):
    return zlib.crc32(value) if isinstance(value, bytes) else value


def summarize(results):
    return [[checksum(value), stamp] for value, stamp in results]


def produce():
    return list(range(COUNT))


def report(kind, key, content):
    os.write(_log(), json.dumps([kind, key, content]).encode() + b"\n")


@functools.cache
def _log():
    return os.open(SEEN, os.O_WRONLY | os.O_CREAT | os.O_APPEND)


def report_results(indexes, results):
    for index, summary in zip(indexes, summarize(results), strict=True):
        report("result", index, summary)


def run_map():
    results = fq.map(task, range(COUNT), store=STORE, run_id="job", workers=2, max_retries=1)
    report_results(range(COUNT), results)


def run_imap():
    items = (x for x in range(COUNT))
    results = fq.imap(task, items, store=STORE, run_id="job", workers=2, max_retries=1)
    for index, result in zip(range(COUNT), results, strict=True):
        report_results([index], [result])


def run_workflow():
    workflow = (
        fq.Workflow("chaos")
        .step("produce", produce)
        .fan_out("task", task, after="produce", max_retries=1, retry_delay=0.01)
        .fan_in("summary", summarize, after="task")
    )
    with fq.Executor(STORE, workers=2) as executor:
        run = executor.submit_workflow(workflow, run_id="job")
        while not (status := run.status()).state.is_final:
            report("completed", "job", status.node("task").completed or 0)
            with contextlib.suppress(TimeoutError):
                run.wait(timeout=0.01)
        if run.result() != summarize(results := run.result("task")):
            raise AssertionError("the fan-in did not get the children's recorded results")
    report_results(range(COUNT), results)


def run_flood():
    with fq.Executor(STORE, workers=3, throttle=THROTTLE) as executor:
        runs = [
            executor.submit_map(task, items, run_id=run_id, max_retries=1)
            for run_id, items in FLOOD.items()
        ]
        for run in runs:
            report_results(FLOOD[run.id], run.result())


def edited_inputs():
    """Parts of the input in other orders, and at last the whole of it."""
    chance = random.Random(0)
    for share in (0.3, 0.5, 0.2, 0.8):
        items = sorted(chance.sample(range(COUNT), int(share * COUNT)))
        cut = chance.randrange(len(items))
        yield items[cut:] + items[:cut]
    yield list(range(COUNT))


def run_updates():
    options = {"store": STORE, "run_id": "job", "workers": 2, "max_retries": 1}
    for number, items in enumerate(edited_inputs()):
        results = (
            fq.imap(task, iter(items), **options) if number % 2 else fq.map(task, items, **options)
        )
        for index, result in zip(items, results, strict=True):
            report_results([index], [result])


def read_input():
    with open("input.json") as file:
        return json.load(file)


def run_workflow_updates():
    workflow = (
        fq.Workflow("updates")
        .step("produce", read_input)
        .fan_out("task", task, after="produce", max_retries=1)
        .fan_in("summary", summarize, after="task")
    )
    with fq.Executor(STORE, workers=2) as executor:
        for items in edited_inputs():
            with open("input.json", "w") as file:
                json.dump(items, file)
            run = executor.submit_workflow(workflow, run_id="job")
            if run.result() != summarize(results := run.result("task")):
                raise AssertionError("the fan-in's result is stale")
            report_results(items, results)


def parse(start):
    if start == COUNT:
        raise ValueError("a broken file")
    return range(start, start + 100)


def add_summary(total, result):
    total += summarize([result])
    return total


def join(left, right):
    """Joins two spans. It fails unless each index comes once, and in order."""
    assert left[1] == right[0], (left, right)
    return left[0], right[1]


def run_reduce():
    """Each start runs the broken file again, and so sets the later steps' results aside."""
    workflow = (
        fq.Workflow("fold")
        .step("files", range, args=(0, COUNT + 1, 100))
        .fan_out("records", parse, after="files", flatten=True, on_error="skip")
        .fan_out("task", task, after="records", max_retries=1)
        .reduce("summary", add_summary, after="task", merge=operator.add, initial=[])
    )
    with fq.Executor(STORE, workers=2) as executor:
        run = executor.submit_workflow(workflow, run_id="job")
        if run.result() != summarize(results := run.result("task")):
            raise AssertionError("the total is not that of the children's recorded results")
        options = {"store": "spans.db", "run_id": "spans", "executor": executor}
        total = fq.reduce(lambda n: (n, n + 1), range(400_000), join, merge=join, **options)
    assert total == (0, 400_000), total
    report_results(range(COUNT), results)


UPDATES = {"updates": run_updates, "workflow updates": run_workflow_updates, "reduce": run_reduce}
JOBS = {"map": run_map, "imap": run_imap, "workflow": run_workflow, "flood": run_flood, **UPDATES}


def main(name):
    fq.Executor, fq.map  # noqa: B018  Imported first, so that no kill is spent on imports.
    print("ready", flush=True)
    try:
        JOBS[name]()
    except (fq.WorkerCrashedError, fq.WorkerStartError) as error:
        if ("was killed" if sys.platform == "win32" else "SIGKILL") not in str(error):
            raise
        sys.exit(GAVE_UP)
