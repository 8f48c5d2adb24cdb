"""After random edits, a rerun gives a fresh run's answer, and runs just the items that it must."""

import itertools
import os
import random
from collections import Counter
from pathlib import Path

import pytest
from reruns import jobs
from support import MAX_SCRIPT_SECONDS, start_script

from flexiq_mp._pickling import block_writer

FORMS = ["as_list", "as_dicts", "as_lazy_input", "as_submission", "as_csv", "as_workflow"]
FORMS += ["as_flattened"]


def text_of(name):
    return Path("data", name).read_text()


class Folder:
    """The input, and a model of which of its items have a result that holds."""

    def __init__(self, chance):
        self.chance, self.serial = chance, itertools.count()
        os.mkdir("data")
        self.names = [self.new_file() for _ in range(20)]
        self.removed = []
        self.unsure = set()  # A kill may have left these with fewer results than the model has.
        self.results = {}  # by name: the file's text for each result, in the order of their use

    def new_file(self):
        self.change(name := f"f{next(self.serial)}")
        return name

    def change(self, name):
        Path("data", name).write_text("x" * (1 + next(self.serial)))

    def edit(self):
        chance, names = self.chance, self.names
        at = chance.randrange(len(names))
        match chance.choice(
            ["insert", "append", "delete", "return", "swap", "shuffle", "duplicate", "change"]
        ):
            case "insert":
                names.insert(at, self.new_file())
            case "append":
                names.append(self.new_file())
            case "delete" if len(names) > 8:
                self.removed += names[at : at + 4]
                del names[at : at + 4]
            case "return" if self.removed:
                names.insert(at, self.removed.pop(chance.randrange(len(self.removed))))
            case "swap":
                names.append(names.pop(at))
            case "shuffle":
                chance.shuffle(names)
            case "duplicate":
                names.insert(at, chance.choice(names))
            case "change":
                self.change(names[at])

    def save(self):
        """Write the list of the files, and give a fresh run's answer."""
        Path("names").write_text(" ".join(self.names))
        return [{"name": name, "text": text_of(name)} for name in self.names]

    def must_run(self):
        """Take the items that a rerun must run, and note that they then have results."""
        due = Counter()
        for name, count in Counter(self.names).items():
            texts, now = self.results.get(name, []), text_of(name)
            due[name] = count - texts[:count].count(now)
            self.results[name] = [now] * count + texts[count:]
        return +due


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    for name, value in jobs.SMALL_BLOCKS.items():
        monkeypatch.setattr(block_writer, name, value)


@pytest.mark.parametrize("form", FORMS)
def test_a_rerun_runs_exactly_what_it_must(form, capsys):
    folder, before = Folder(random.Random(form)), None
    for _ in range(14):
        expected = folder.save()
        assert getattr(jobs, form)() == expected
        printed = [line.split() for line in capsys.readouterr().out.splitlines()]
        assert Counter(words[1] for words in printed if words[0] == "ran") == folder.must_run()
        if form in ("as_workflow", "as_flattened"):
            values_per_item = 1 + (form == "as_flattened")
            assert printed.count(["gathered"]) == (expected != before)
            assert sum(words[0] == "doubled" for words in printed) <= values_per_item * sum(
                words[0] == "ran" for words in printed
            )
        before = expected
        for _ in range(folder.chance.randrange(4)):
            folder.edit()


@pytest.mark.parametrize(
    "form", ["as_list", "as_lazy_input", "as_csv", "as_workflow", "as_flattened"]
)
def test_a_rerun_is_right_after_a_kill_in_an_update(form, capsys):
    folder = Folder(random.Random(form))
    assert folder.save() == getattr(jobs, form)()
    folder.must_run()
    for writes in folder.chance.sample(range(1, 8), 4):
        due = Counter()
        for is_killed in (True, False):
            for _ in range(3):
                folder.edit()
            expected, due = folder.save(), due + folder.must_run()
            if is_killed:
                with start_script(
                    f"from reruns import jobs; jobs.run_until_killed({form!r}, {writes})"
                ) as job:
                    assert "Traceback" not in job.communicate(timeout=MAX_SCRIPT_SECONDS)[1]
        capsys.readouterr()
        assert getattr(jobs, form)() == expected
        ran = Counter(
            line.split()[1] for line in capsys.readouterr().out.splitlines() if "ran" in line
        )
        assert ran.keys() <= due.keys() | {*folder.unsure}
        folder.unsure |= due.keys()
