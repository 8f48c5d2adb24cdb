"""Turns a case's samples into medians, ratios and verdicts."""

from dataclasses import dataclass
from statistics import median

from benchmarks.cases import BEST_PEER, OURS, SERIAL, Check, speed
from benchmarks.measure import Outcome


@dataclass(frozen=True)
class Finding:
    check: Check
    label: str
    value: float  # The median, or the quotient of two medians.
    low: float  # The spread: the extremes among the turns.
    high: float

    def meets(self, target: float) -> bool:
        return self.value <= target if self.check.at_most else self.value >= target


def series(outcome: Outcome, name: str, figure: str) -> list[float]:
    return [sample[figure] for sample in outcome.samples.get(name, []) if figure in sample]


def best_peer(outcome: Outcome) -> str | None:
    peers = [
        contender.name
        for contender in outcome.case.contenders
        if contender.name != OURS
        and contender.tool not in (OURS, SERIAL)
        and series(outcome, contender.name, "seconds")
    ]
    return min(peers, key=lambda name: median(series(outcome, name, "seconds")), default=None)


def judge(outcome: Outcome, check: Check) -> Finding | None:
    """None if a contender that the check needs failed or was left out."""
    name, figure = check.figure
    label = check.label
    if name == BEST_PEER and (peer := best_peer(outcome)):
        name, label = peer, f"{label} ({peer})"
    tops = series(outcome, name, figure)
    bottoms = series(outcome, *check.over) if check.over else [1.0]
    if not tops or not bottoms:
        return None
    if check.floor is not None:
        tops, bottoms = ([max(value, check.floor) for value in side] for side in (tops, bottoms))
    tops = [top * check.factor for top in tops]
    turns = range(max(len(tops), len(bottoms)))
    quotients = [tops[turn % len(tops)] / bottoms[turn % len(bottoms)] for turn in turns]
    return Finding(check, label, median(tops) / median(bottoms), min(quotients), max(quotients))


def against_best_peer(outcomes: list[Outcome]) -> list[tuple[Outcome, Finding]]:
    findings = [(outcome, judge(outcome, speed(BEST_PEER))) for outcome in outcomes]
    return [(outcome, finding) for outcome, finding in findings if finding]


def worst_first(outcomes: list[Outcome]) -> list[tuple[Outcome, Finding]]:
    return sorted(against_best_peer(outcomes), key=lambda pair: pair[1].value)
