"""Races flexiq-mp against its peers, checks the answers, and prints ratios with their spread."""

import argparse
import json
import re
import sys
import tempfile
import time
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from benchmarks import page, terminal
from benchmarks.cases import OURS, Case, Contender, Suite
from benchmarks.measure import Bench, Outcome
from benchmarks.suites import cluster, growth, rows, sweep
from benchmarks.wording import check_cells

SUITES = [rows.SUITE, growth.SUITE, cluster.SUITE, sweep.SUITE]


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add(
        "names",
        nargs="*",
        default=["rows"],
        metavar="NAME_OR_ROW",
        help="a suite (rows, growth, dask, sweep), a case (3, 3a, csv-gz), or a pattern of cases,"
        " with or without their suite ('sweep:imap', '*-10000'); default: rows",
    )
    add("--repeat", type=int, help="runs of each contender (default: 5; growth 3; sweep 1)")
    add("--scale", type=float, default=1.0, help="multiplies every size")
    add("--only", metavar="CONTENDER,...", help="contenders to run, such as flexiq-mp,Pool")
    add("--timeout", type=float, default=600, help="seconds that one measurement may take")
    add("--json", type=Path, metavar="FILE", help="write every sample to this file")
    add("--docs", type=Path, metavar="PAGE", help="rewrite each suite's part of this page")
    add("--list", action="store_true", help="list the chosen cases, and run nothing")
    return parser


def matches(name: str, suite: Suite, case: Case) -> bool:
    """A key also answers to its stem: "3" is 3a and 3b, and "csv" is csv-gz and csv-10."""
    if name in (each.name for each in SUITES):
        return name == suite.name
    pattern = name.removeprefix(f"{suite.name}:")
    row = re.sub(r"(?<=\d)[a-z]$", "", case.key)
    return row == pattern or fnmatchcase(case.key, pattern) or fnmatchcase(case.key, f"{pattern}-*")


def is_wanted(contender: Contender, only: str | None) -> bool:
    return only is None or not {contender.name, contender.tool}.isdisjoint(only.split(","))


def choose(names: list[str], only: str | None) -> list[Suite]:
    chosen = []
    for suite in SUITES:
        cases = [
            replace(case, contenders=contenders)
            for case in suite.cases
            if any(matches(name, suite, case) for name in names)
            and (contenders := [each for each in case.contenders if is_wanted(each, only)])
        ]
        if cases:
            chosen.append(replace(suite, cases=cases))
    return chosen


def find_mistake(options: argparse.Namespace, suites: list[Suite]) -> str | None:
    for name in options.names:
        if not choose([name], None):
            return f"no suite or case is called {name!r}; --list shows a suite's cases"
    if not suites:
        return f"--only {options.only} leaves no contender; ours is called {OURS}"
    if options.scale <= 0 or (options.repeat is not None and options.repeat < 1):
        return "--scale and --repeat must be positive"
    if options.docs:
        text = options.docs.read_text(encoding="utf-8") if options.docs.is_file() else ""
        for suite in suites:
            if suite not in SUITES:
                return f"--docs would drop the rest of {suite.name}; run the whole suite"
            if not page.section(suite.name).search(text):
                markers = f"<!-- suite:{suite.name} --> and <!-- /suite:{suite.name} -->"
                return f"{options.docs} needs the markers {markers}"
    return None


def run_suite(bench: Bench, suite: Suite, repeats: int) -> list[Outcome]:
    start = time.monotonic()
    outcomes = []
    for case in suite.cases:
        outcomes.append(bench.run(case, repeats))
        terminal.print_case(outcomes[-1])
    terminal.print_summary(suite.name, outcomes, time.monotonic() - start)
    if suite.name == "sweep":
        terminal.print_ranking(outcomes)
    return outcomes


def method(repeats: int, scale: float) -> str:
    runs = "One run" if repeats == 1 else f"Median of {repeats} runs unless noted"
    reduced = "" if scale == 1 else f" Sizes are {scale:g} times those named."
    return f"{runs}, each in a fresh process.{reduced}"


def as_json(outcome: Outcome) -> dict[str, object]:
    checks = [check_cells(outcome, check) for check in outcome.case.checks]
    return {"samples": outcome.samples, "errors": outcome.errors, "checks": checks}


def write_docs(path: Path, suite: Suite, outcomes: list[Outcome], how: str) -> None:
    page.rewrite(path, suite.name, outcomes, how)
    if suite.name == "rows":
        from benchmarks import chart  # Only this needs matplotlib, which is slow to import.

        chart.draw(outcomes, path.with_suffix(".svg"))


def main() -> int:
    parser = make_parser()
    options = parser.parse_intermixed_args()
    suites = choose(options.names, options.only)
    if mistake := find_mistake(options, suites):
        parser.error(mistake)
    if options.list:
        for suite in suites:
            print("\n".join(f"{suite.name}:{case.key:<26}{case.title}" for case in suite.cases))
        return 0

    print(page.machine())
    results = {}
    failed = False
    with tempfile.TemporaryDirectory(prefix="bench-") as folder:
        bench = Bench(Path(folder), options.scale, options.timeout)
        for suite in suites:
            repeats = options.repeat or suite.repeats
            how = method(repeats, options.scale)
            print(f"\n== {suite.name} == {how}", flush=True)
            outcomes = run_suite(bench, suite, repeats)
            failed |= any(outcome.errors for outcome in outcomes)
            results[suite.name] = {outcome.case.key: as_json(outcome) for outcome in outcomes}
            if options.json:
                whole = {"machine": page.machine(), "scale": options.scale, "suites": results}
                options.json.write_text(json.dumps(whole, indent=1))
            if options.docs:
                write_docs(options.docs, suite, outcomes, how)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
