"""Races flexiq-mp against its peers, checks the answers, and prints ratios with their spread."""

import argparse
import sys
import tempfile
import time
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from benchmarks import against, page, terminal
from benchmarks.cases import OURS, Case, Contender, Suite
from benchmarks.figures import Figures, describe_machine, load
from benchmarks.measure import Bench
from benchmarks.suites import cluster, cores, data, folds, frames, growth, reruns, speed, sweep

SUITES = [
    speed.SUITE,
    growth.SUITE,
    reruns.SUITE,
    data.SUITE,
    folds.SUITE,
    frames.SUITE,
    cores.SUITE,
    cluster.SUITE,
    sweep.SUITE,
]
SUITE_NAMES = [suite.name for suite in SUITES]


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add(
        "names",
        nargs="*",
        metavar="NAME",
        help=f"a suite ({', '.join(SUITE_NAMES)}), a workload (tiny-calls), or a pattern of"
        " workloads, with or without their suite ('speed:csv*', '*-10000'); default: speed",
    )
    repeats = ", ".join(f"{suite.name} {suite.repeats}" for suite in SUITES)
    add("--repeat", type=int, help=f"runs of each contender; slow ones have a cap ({repeats})")
    add("--scale", type=float, default=1.0, help="multiplies every size")
    add("--only", metavar="CONTENDER,...", help="contenders to run, such as flexiq-mp,Pool")
    add("--against", type=Path, metavar="PATH", help="race only flexiq-mp, here and in a checkout")
    add("--timeout", type=float, default=600, help="seconds that one measurement may take")
    add("--save", type=Path, metavar="FILE", help="write every sample to this JSON file")
    add("--docs", action="store_true", help="rewrite the figures in the docs and RESULTS.md")
    add(
        "--render",
        type=Path,
        nargs="+",
        metavar="FILE",
        help="as --docs, from saved files and without measuring; later files replace earlier ones",
    )
    add("--list", action="store_true", help="list the chosen workloads, and run nothing")
    return parser


def matches(name: str, suite: Suite, case: Case) -> bool:
    if name in SUITE_NAMES:
        return name == suite.name
    return fnmatchcase(case.key, name.removeprefix(f"{suite.name}:"))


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
            return f"no suite or workload is called {name!r}; --list shows a suite's workloads"
    if not suites:
        return f"--only {options.only} leaves no contender; ours is called {OURS}"
    if options.scale <= 0 or (options.repeat is not None and options.repeat < 1):
        return "--scale and --repeat must be positive"
    if (options.docs or options.save) and (options.only or options.against):
        return "--docs and --save need every contender, so they exclude --only and --against"
    if options.against and options.only:
        return "--against chooses the contenders itself, so it excludes --only"
    if options.against and not (options.against / "flexiq_mp/__init__.py").is_file():
        return f"{options.against} is not a checkout of flexiq-mp: it has no flexiq_mp package"
    if options.render and (options.names or options.against):
        return "--render measures nothing, so it takes no workloads and excludes --against"
    return None


def measure(suites: list[Suite], options: argparse.Namespace) -> Figures:
    figures = Figures(describe_machine(), options.scale)
    print(figures.machine)
    with tempfile.TemporaryDirectory(prefix="bench-") as folder:
        bench = Bench(Path(folder), options.scale, options.timeout)
        if options.against:
            suites = against.on_both_checkouts(suites, options.against, Path(folder))
        for suite in suites:
            repeats = options.repeat or suite.repeats
            print(f"\n== {suite.name} == repeats: {repeats}, scale: {options.scale:g}", flush=True)
            start = time.monotonic()
            for case in suite.cases:
                figures.outcomes[case.key] = bench.run(case, repeats)
                terminal.print_case(figures.outcomes[case.key])
                if options.save:  # After each case, so that an interrupted run keeps its figures.
                    figures.save(options.save)
            outcomes = [figures.outcomes[case.key] for case in suite.cases]
            terminal.print_summary(suite.name, outcomes, time.monotonic() - start)
            if suite.name == "sweep" and not options.against:
                terminal.print_ranking(outcomes)
    return figures


def main() -> int:
    parser = make_parser()
    options = parser.parse_intermixed_args()
    suites = choose(options.names or ["speed"], options.only)
    if mistake := find_mistake(options, suites):
        parser.error(mistake)
    if options.list:
        for suite in suites:
            print("\n".join(f"{suite.name}:{case.key:<28}{case.title}" for case in suite.cases))
        return 0

    if options.render:
        try:
            figures = load(options.render, [case for suite in SUITES for case in suite.cases])
        except (OSError, ValueError) as error:
            parser.error(f"--render: {error}")
    else:
        figures = measure(suites, options)
    outcomes = list(figures.outcomes.values())
    if options.against:
        against.print_ratios(outcomes)
    if options.docs or options.render:
        page.write_all(figures, SUITES)
    return int(any(outcome.errors for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
