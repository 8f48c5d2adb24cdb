"""Rewrites a suite's part of the performance page."""

import platform
import re
from importlib.metadata import distributions
from pathlib import Path

import psutil

from benchmarks.measure import Outcome
from benchmarks.verdicts import worst_first
from benchmarks.wording import check_cells, timing

PACKAGES = ("flexiq-mp", "joblib", "loky", "mpire", "dask", "numpy", "pandas", "scikit-learn")


def machine() -> str:
    installed = {package.name: package.version for package in distributions()}
    versions = ", ".join(f"{name} {installed[name]}" for name in PACKAGES if name in installed)
    return (
        f"{platform.system()} on {platform.machine()}, {psutil.cpu_count()} cores,"
        f" {psutil.virtual_memory().total / 2**30:.0f} GiB of memory;"
        f" Python {platform.python_version()}, {versions}"
    )


def table(header: list[str], rows: list[list[str]]) -> str:
    """A Markdown table, without the columns that are empty."""
    used = [column for column in range(len(header)) if any(row[column] for row in rows)]
    lines = [header, ["---"] * len(header), *rows]
    text = "\n".join(f"| {' | '.join(line[column] for column in used)} |" for line in lines)
    return text.replace("MISSED", "**missed**").replace("FAILED", "**failed**")


def timings(outcome: Outcome) -> str:
    contenders = outcome.case.contenders
    return "<br>".join(f"{each.name}: {timing(outcome, each)}" for each in contenders)


def targets_tables(outcomes: list[Outcome]) -> str:
    checks = [
        [*(("", "") if index else (each.case.key, each.case.title)), *check_cells(each, check)]
        for each in outcomes
        for index, check in enumerate(each.case.checks)
    ]
    header = ["Row", "Workload", "Figure", "Value", "Spread", "Must reach", "Aim"]
    seconds = [[each.case.key, timings(each)] for each in outcomes]
    return f"{table(header, checks)}\n\n{table(['Row', 'Median (least to most)'], seconds)}"


def ranking_table(outcomes: list[Outcome]) -> str:
    ranked = [outcome for outcome, _ in worst_first(outcomes)]
    rows = [
        [each.case.title, timings(each), *check_cells(each, each.case.checks[0])[1:3]]
        for each in [outcome for outcome in outcomes if outcome not in ranked] + ranked
    ]
    return table(["Case", "Seconds", "Speed against the best peer", "Spread"], rows)


def section(suite: str) -> re.Pattern[str]:
    return re.compile(f"(?<=<!-- suite:{suite} -->).*?(?=<!-- /suite:{suite} -->)", re.DOTALL)


def rewrite(page: Path, suite: str, outcomes: list[Outcome], method: str) -> None:
    tables = ranking_table(outcomes) if suite == "sweep" else targets_tables(outcomes)
    body = f"\n\n{tables}\n\n{method} Measured on {machine()}.\n\n"
    text = page.read_text(encoding="utf-8")
    page.write_text(section(suite).sub(lambda _: body, text), encoding="utf-8")
