"""Writes figures into the README, the performance page with its chart, and RESULTS.md."""

import re
from pathlib import Path
from statistics import median

from benchmarks.cases import OURS, ROOT, Suite, speed
from benchmarks.figures import Figures
from benchmarks.measure import Outcome
from benchmarks.verdicts import judge, series
from benchmarks.wording import check_cells, ratio, timing

README = ROOT / "README.md"
PERFORMANCE = ROOT / "docs/performance.md"
RESULTS = ROOT / "benchmarks/RESULTS.md"

# The performance page's workloads, each with its contender from the standard library.
HEADLINES = {
    "items-10ms": "Pool.map",
    "trivial-items": "Pool.map",
    "csv": "Pool.imap",
    "arrays-in-out": "Pool.map",
    "captured-array": None,  # A Pool that is forked after the array exists would inherit it.
    "futures": "ProcessPoolExecutor",
    "joblib-grid": None,
    "small-dicts": "Pool.map",
    "tiny-calls": "Pool.map",
    "cold-start": "Pool (spawn)",
}
# The second table's workloads, each with its tuned contender and its library.
DATA = {
    "rows-orders": ("tuned Pool", "pandas"),
    "rows-trips": ("tuned Pool", "pandas"),
    "engine-orders": (None, "pandas"),
    "values-reviews": ("tuned Pool", "pandas"),
    "values-essays": ("tuned Pool", "pandas"),
    "groups-customers": ("tuned Pool", "pandas"),
    "jsonl-a": ("tuned Pool", "dask.bag"),
    "parquet-a": ("tuned Pool", "Dask"),
    "parquet-c": ("tuned Pool", "Dask"),
    "light-csv-a": (None, "serial"),
    "light-csv-b": (None, "serial"),
    "word-count-a": ("tuned Pool", "dask.bag"),
    "pipeline-a": ("tuned Pool", "dask.bag"),
}
NOT_IN_README = ("captured-array", "joblib-grid")


def table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def speed_against(outcome: Outcome, peer: str | None) -> str:
    if peer not in (contender.name for contender in outcome.case.contenders):
        return ""
    found = judge(outcome, speed(peer))
    return ratio(found.value) if found else "failed"


def headline_table(outcomes: list[Outcome]) -> str:
    rows = []
    for outcome in outcomes:
        seconds = series(outcome, OURS, "seconds")
        standard = HEADLINES[outcome.case.key]
        rows.append(
            [
                outcome.case.title,
                f"{median(seconds):.2f} s" if seconds else "failed",
                f"{speed_against(outcome, standard)} `{standard}`" if standard else "",
                speed_against(outcome, "joblib"),
            ]
        )
    return table(["Workload", "Time", "Against the standard library", "Against joblib"], rows)


def data_table(outcomes: list[Outcome]) -> str:
    rows = []
    for outcome in outcomes:
        seconds, (tuned, other) = series(outcome, OURS, "seconds"), DATA[outcome.case.key]
        time = f"{median(seconds):.2f} s" if seconds else "failed"
        usual = f"{speed_against(outcome, other)} {other.replace('serial', 'the plain loop')}"
        rows.append([outcome.case.title, time, speed_against(outcome, tuned), usual])
    return table(["Workload", "Time", "Against a tuned `Pool`", "Against the usual way"], rows)


def results_table(outcomes: list[Outcome]) -> str:
    rows = []
    for outcome in outcomes:
        case = outcome.case
        times = [f"{each.name}: {timing(outcome, each)}" for each in case.contenders]
        figures = [": ".join(check_cells(outcome, check)[:2]) for check in case.checks]
        rows.append([f"`{case.key}`<br>{case.title}", "<br>".join(times), "<br>".join(figures)])
    return table(["Workload", "Median time (least to most)", "Figures"], rows)


def conditions(figures: Figures, outcomes: list[Outcome]) -> str:
    runs = max((len(samples) for each in outcomes for samples in each.samples.values()), default=0)
    count = "One run each" if runs == 1 else f"Medians of up to {runs} runs"
    scaled = "" if figures.scale == 1 else f" Sizes are {figures.scale:g} times those named."
    return f"{count}, on {figures.machine}.{scaled}"


def write_section(page: Path, name: str, body: str) -> None:
    """Replaces what stands between a section's markers, or adds the section at the page's end."""
    start, end = f"<!-- figures:{name} -->", f"<!-- /figures:{name} -->"
    section = f"{start}\n\n{body}\n\n{end}"
    text = page.read_text(encoding="utf-8")
    text, found = re.subn(f"{start}.*?{end}", lambda _: section, text, flags=re.DOTALL)
    page.write_text(text if found else f"{text}\n{section}\n", encoding="utf-8")


def write_headlines(figures: Figures, outcomes: list[Outcome]) -> None:
    from benchmarks import chart  # Only this needs matplotlib, which is slow to import.

    body = f"{headline_table(outcomes)}\n\n{conditions(figures, outcomes)}"
    write_section(PERFORMANCE, "headlines", body)
    chart.draw(outcomes, PERFORMANCE.with_suffix(".svg"))
    shown = [each for each in outcomes if each.case.key not in NOT_IN_README]
    write_section(README, "headlines", headline_table(shown))


def write_all(figures: Figures, suites: list[Suite]) -> None:
    """Rewrites each table whose workloads were all measured, and says which it left."""

    def complete(what: str, keys: list[str]) -> list[Outcome]:
        found = [figures.outcomes[key] for key in keys if key in figures.outcomes]
        if len(found) < len(keys):
            print(f"Left {what}: {len(found)} of {len(keys)} workloads were measured")
            return []
        print(f"Writing {what}")
        return found

    if outcomes := complete("the README's table and the performance page", list(HEADLINES)):
        write_headlines(figures, outcomes)
    if outcomes := complete("the table of frames and files", list(DATA)):
        body = f"{data_table(outcomes)}\n\n{conditions(figures, outcomes)}"
        write_section(PERFORMANCE, "data", body)
    for suite in suites:
        if outcomes := complete(f"{suite.name} in RESULTS.md", [case.key for case in suite.cases]):
            parts = [f"## {suite.title}", results_table(outcomes), conditions(figures, outcomes)]
            write_section(RESULTS, suite.name, "\n\n".join(parts))
