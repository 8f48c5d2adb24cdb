"""Prints results as they come, and a summary of each suite."""

import textwrap

from benchmarks.measure import Outcome
from benchmarks.verdicts import best_peer, judge, worst_first
from benchmarks.wording import check_cells, number, timing


def print_case(outcome: Outcome) -> None:
    print(f"\n[{outcome.case.key}] {outcome.case.title}")
    for contender in outcome.case.contenders:
        print(f"  {contender.name:<34}{timing(outcome, contender)}")
        if error := outcome.errors.get(contender.name):
            print(textwrap.indent(error, "    | "))
    for check in outcome.case.checks:
        label, value, spread, must, aim = check_cells(outcome, check)
        parts = [value, spread and f"({spread})", must and f" must {must}", aim and f" aim {aim}"]
        print(f"  > {label}: {' '.join(filter(None, parts))}", flush=True)


def print_ranking(outcomes: list[Outcome]) -> None:
    print("\nOur speed against the best peer, worst first")
    for outcome, finding in worst_first(outcomes):
        us = timing(outcome, outcome.case.contenders[0])
        ratio = number(finding.value)
        print(f"  {ratio:>8}x  {outcome.case.key:<32}{us:<18} against {best_peer(outcome)}")


def print_summary(suite: str, outcomes: list[Outcome], seconds: float) -> None:
    missed = [
        outcome.case.key
        for outcome in outcomes
        if any(
            check.must is not None
            and (found := judge(outcome, check))
            and not found.meets(check.must)
            for check in outcome.case.checks
        )
    ]
    failed = [f"{outcome.case.key} ({name})" for outcome in outcomes for name in outcome.errors]
    print(f"\n{suite}: {len(outcomes)} measured in {seconds:.0f} s")
    print(f"  missed a must: {', '.join(missed) or 'none'}")
    print(f"  failed: {', '.join(failed) or 'none'}", flush=True)
