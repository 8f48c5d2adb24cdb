"""Kills workers and coordinators at random moments, resumes, and checks what is left.

Usage: python tests/chaos/harness.py --kills 1000 --seed 1

The seed fixes the choice of victims and delays. Where those fall in a job is up to the scheduler.
"""

import argparse
import contextlib
import itertools
import json
import os
import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

TESTS = str(Path(__file__).resolve().parents[1])
sys.path.insert(0, TESTS)

from chaos import jobs  # noqa: E402
from faults import kit  # noqa: E402
from support import KILLED, is_wine, kill, start_python, wait_until  # noqa: E402

import flexiq_mp as fq  # noqa: E402

KILLS_PER_JOB = 40
# Most delays are short. The long ones let a job reach its later stages while kills are left.
DELAYS = (0.01, 0.03, 0.03, 0.06, 0.1, 0.2, 0.6)
SLOWNESS = 5 if is_wine() else 1  # or every kill there would hit a process that is starting
SHARE_OF_COORDINATOR_KILLS = 0.25
PATIENCE_SECONDS = 60 * SLOWNESS
STORE_FILES = {f"job.db{end}" for end in ("", "-owners", "-blobs")}


class Trial:
    """One job in one folder, from its first start to its end."""

    def __init__(self, name, folder, chance, kills, counts):
        self.name = name
        self.folder = folder
        self.chance = chance
        self.kills_left = kills
        self.counts = counts
        self.store = folder / jobs.STORE
        self.seen = {}
        for each in ("markers", "temp"):
            (folder / each).mkdir(parents=True)

    def run(self):
        while (code := self._start_and_torment()) != 0:
            assert code in (KILLED, jobs.GAVE_UP), (self.folder / "stderr").read_text("utf-8")
            self.counts["resumes"] += 1
            self.counts["resumes after an item or a worker ran out of attempts"] += code > 0
            self._check_aftermath()
        assert self._check_aftermath() == set(range(jobs.COUNT))
        assert set(os.listdir(self.store.parent)) <= STORE_FILES
        assert kit.is_intact(self.store)
        assert os.listdir(f"{self.store}-blobs") and not kit.stray_blobs(self.store)
        self._check_store(is_finished=True)
        self.counts[f"{self.name} jobs finished"] += 1
        self.counts["jobs under fire until their end"] += self.kills_left > 0
        self.counts["results checked"] += len(self.seen)

    def _start_and_torment(self):
        (self.folder / jobs.SEEN).write_text("")
        command = ["-c", f"from chaos import jobs; jobs.main({self.name!r})"]
        environment = {"TMPDIR": str(self.folder / "temp")}
        with (
            open(self.folder / "stderr", "w") as stderr,
            start_python(*command, cwd=self.folder, env=environment, stderr=stderr) as job,
        ):
            try:
                job.stdout.readline()
                while self.kills_left and job.poll() is None:
                    time.sleep(SLOWNESS * self.chance.uniform(0, self.chance.choice(DELAYS)))
                    self._kill_something(job)
                return job.wait(PATIENCE_SECONDS)
            finally:
                job.kill()

    def _kill_something(self, job):
        is_coordinator = self.chance.random() < SHARE_OF_COORDINATOR_KILLS
        pick = self.chance.random()
        if is_coordinator:
            with contextlib.suppress(PermissionError):  # On Windows, it has just ended.
                kill(job.pid)
            if job.wait() == KILLED:
                self._count_kill("coordinators killed")
            return
        with contextlib.suppress(psutil.NoSuchProcess, psutil.AccessDenied):
            children = psutil.Process(job.pid).children()
            if workers := [each for each in children if not kit.is_gone(each.pid)]:
                workers[int(pick * len(workers))].kill()
                self._count_kill("workers killed")

    def _count_kill(self, kind):
        self.kills_left -= 1
        self.counts[kind] += 1
        self.counts["kills"] += 1

    def _check_aftermath(self):
        """Gives the items whose results the job's last start saw."""
        wait_until(lambda: not self._processes(), timeout=2 * SLOWNESS)
        assert not os.listdir(self.folder / "temp")
        assert "Traceback" not in (err := (self.folder / "stderr").read_text("utf-8")), err
        whole_lines = (self.folder / jobs.SEEN).read_text().split("\n")[:-1]
        indexes, completed = set(), 0
        for kind, key, content in map(json.loads, whole_lines):
            if kind == "result":
                self._see(key, content)
                indexes.add(key)
            else:
                completed = content
        if len(indexes) < jobs.COUNT and self.store.exists():
            self._check_a_copy(completed)
        return indexes

    def _check_a_copy(self, completed):
        """A copy, so that the next start finds the store as the kill left it."""
        copy = self.folder / "copy"
        shutil.copytree(self.store.parent, copy, copy_function=_copy_or_link)
        assert kit.is_intact(copy / "job.db")
        self._check_store(copy / "job.db", least=completed)
        shutil.rmtree(copy)

    def _check_store(self, path=None, *, least=0, is_finished=False):
        """The store holds every result that anyone has seen."""
        stored = set()
        with fq.Client(path or self.store) as client:
            for run in client.runs():
                status = run.status()
                assert status.state == "completed" if is_finished else status.state.is_final
                node = status.node("task")
                results = run.result("task", on_error="collect") if node.completed else []
                pairs = zip(jobs.FLOOD.get(run.id, range(jobs.COUNT)), results, strict=False)
                if self.name in jobs.UPDATES:
                    pairs = run.completed("task") if node.completed else []
                found = {index: each for index, each in pairs if not isinstance(each, fq.Failure)}
                assert len(found) == (node.completed or 0), f"{run.id} miscounts its results"
                for index, summary in zip(found, jobs.summarize(found.values()), strict=True):
                    self._see(index, summary)
                stored.update(found)
        # What an update has set aside is hidden for now. If it is lost, its stamp will differ.
        lost = self.seen.keys() - stored if is_finished or self.name not in jobs.UPDATES else ()
        assert not lost, f"results were lost: {sorted(lost)}"
        assert len(stored) >= least, "a status counted results that are not in the store"

    def _see(self, index, summary):
        assert summary[0] == jobs.checksum(jobs.value_of(index)), f"result {index} is wrong"
        assert self.seen.setdefault(index, summary) == summary, f"result {index} has changed"

    def _processes(self):
        temp, everyone = str(self.folder / "temp"), psutil.process_iter(["environ"])
        return [each for each in everyone if (each.info["environ"] or {}).get("TMPDIR") == temp]


def _copy_or_link(source, target):
    is_final = "-blobs" in source and f"{os.sep}pack" not in source
    (os.link if is_final else shutil.copyfile)(source, target)


def torment(kills, seed, root, kills_per_job=KILLS_PER_JOB):
    """Run jobs until so many kills have hit, and give the counts. A failed job's folder stays."""
    counts = Counter()
    for number, name in enumerate(itertools.cycle(jobs.JOBS)):
        if counts["kills"] >= kills:
            break
        folder = Path(root, f"{number}-{name}").resolve()
        chance = random.Random(f"{seed} {number}")
        try:
            Trial(name, folder, chance, min(kills_per_job, kills - counts["kills"]), counts).run()
        except Exception as error:
            error.add_note(f"with seed {seed}, in {folder}")
            raise
        shutil.rmtree(folder)
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    began, root = time.monotonic(), tempfile.mkdtemp(prefix="flexiq-mp-chaos-")
    counts = torment(arguments.kills, arguments.seed, root)
    os.rmdir(root)
    for name, count in sorted(counts.items()):
        print(f"{count:>9,}  {name}")
    print(f"Every check passed, in {time.monotonic() - began:.0f} s.")


if __name__ == "__main__":
    main()
