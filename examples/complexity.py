"""Measures how complex the functions of Python's own standard library are.

It is the common shape of a pipeline: files, then records, then scores, then a summary. Each
function gets its score from a model that an earlier step has fitted, and a file that cannot be
parsed is left out.
"""

import ast
import heapq
import statistics
import sysconfig
import time
from pathlib import Path

import flexiq_mp as fq

LIBRARY = Path(sysconfig.get_path("stdlib"))
BRANCHES = ast.If, ast.IfExp, ast.For, ast.While, ast.ExceptHandler, ast.BoolOp, ast.comprehension

Function = tuple[str, int, int]  # its name, lines and branches
Score = tuple[float, str]


def list_files() -> list[Path]:
    skipped = {"site-packages", "dist-packages", "test", "tests", "encodings"}
    paths = (path.relative_to(LIBRARY) for path in LIBRARY.rglob("*.py"))
    return sorted(path for path in paths if skipped.isdisjoint(path.parts))


def functions_in(path: Path):
    for node in ast.walk(ast.parse((LIBRARY / path).read_bytes())):
        if isinstance(node, ast.FunctionDef):
            branches = sum(isinstance(inner, BRANCHES) for inner in ast.walk(node))
            yield f"{path.as_posix()}: {node.name}", node.end_lineno - node.lineno + 1, branches


def fit(paths: list[Path]) -> float:
    """The usual number of branches in a line, from a sample of the files."""
    _, lines, branches = zip(*(f for path in paths[::40] for f in functions_in(path)), strict=True)
    return statistics.linear_regression(lines, branches, proportional=True).slope


def score(function: Function, usual: float) -> list[Score]:
    name, lines, branches = function
    return [(branches - usual * lines, name)]


def keep_highest(best: list[Score], more: list[Score]) -> list[Score]:
    return heapq.nlargest(5, best + more)


workflow = (
    fq.Workflow("complexity")
    .step("files", list_files)
    .step("usual", fit, args=(fq.result_of("files"),))
    .fan_out("functions", functions_in, after="files", flatten=True, on_error="skip")
    .fan_out(
        "score",
        score,
        after="functions",
        kwargs={"usual": fq.result_of("usual")},
        max_children=None,
    )
    .reduce("highest", keep_highest, after="score", merge=keep_highest, initial=[])
)

started = time.perf_counter()
with fq.Executor() as executor:
    run = executor.submit_workflow(workflow)
    highest, steps = run.result(), run.status().steps
files, functions = steps["functions"].fan_out_count, steps["score"].fan_out_count
print(
    f"Of {functions:,} functions in {files} files, read in {time.perf_counter() - started:.1f} s,"
)
print("these have the most branches for their length:")
for excess, name in highest:
    print(f"  {excess:+4.0f}  {name}")
