"""One job over a folder of files, through each interface. Its tasks print what they do."""

import csv
import itertools
from pathlib import Path

from support import kill

import flexiq_mp as fq
from flexiq_mp._pickling import block_writer
from flexiq_mp._store.database import Store

STORED = {"store": "jobs.db", "run_id": "job"}
SMALL_BLOCKS = {"MAX_VALUES": 6, "_SMALL_COUNT": 2}


def read(item):
    path = Path(item["path"] if isinstance(item, dict) else item)
    fq.depends_on(path)
    print("ran", path.name)
    return {"name": path.name, "text": path.read_text()}


def listed():
    return [Path("data", name) for name in Path("names").read_text().split()]


def double(row):
    print("doubled", row["name"])
    return {**row, "text": row["text"] * 2}


def halve(rows):
    print("gathered")
    return [{**row, "text": row["text"][: len(row["text"]) // 2]} for row in rows]


def as_list():
    return fq.map(read, listed(), **STORED)


def as_dicts():
    return fq.map(read, [{"path": str(path), "n": [1.5]} for path in listed()], **STORED)


def as_lazy_input():
    return list(fq.imap(read, map(str, listed()), **STORED))


def as_submission():
    with fq.Executor("jobs.db", workers=1) as executor:
        return executor.submit_map(read, iter(listed()), run_id="job").result()


def as_csv():
    Path("in.csv").write_text("path,n\n" + "".join(f"{path},1\n" for path in listed()))
    fq.map_csv(read, "in.csv", "out.csv", columns=["name", "text"], **STORED)
    with open("out.csv", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def as_workflow():
    workflow = (
        fq.Workflow("files")
        .step("list", listed)
        .fan_out("read", read, after="list")
        .fan_out("double", double, after="read")
        .fan_in("halve", halve, after="double")
    )
    with fq.Executor("jobs.db", workers=1) as executor:
        return executor.submit_workflow(workflow, run_id="job").result()


def read_parts(path):
    row = read(path)
    return [{**row, "text": ""}, row]


def join_parts(parts):
    assert not any(part["text"] for part in parts[::2])
    return halve(parts[1::2])


def as_flattened():
    """Each file gives two values. One more item fails, and is skipped."""
    workflow = (
        fq.Workflow("files")
        .step("list", lambda: [*listed()[:3], None, *listed()[3:]])
        .fan_out("read", read_parts, after="list", flatten=True, on_error="skip")
        .fan_out("double", double, after="read")
        .fan_in("halve", join_parts, after="double")
    )
    with fq.Executor("jobs.db", workers=0) as executor:
        return executor.submit_workflow(workflow, run_id="job").result()


def run_until_killed(name, writes):
    """Run a job, and die just before one of its commits."""
    vars(block_writer).update(SMALL_BLOCKS)
    attempt, moments = Store._attempt, itertools.count()

    def dying(store, tx, begin, work):
        if "IMMEDIATE" in begin and next(moments) == writes:
            kill()
        return attempt(store, tx, begin, work)

    Store._attempt = dying
    globals()[name]()
