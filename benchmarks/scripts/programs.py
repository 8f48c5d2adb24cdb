"""Whole programs, from start to exit: cold scripts, and each command."""

import shutil
import subprocess
import sys
from pathlib import Path

from csv_files import digest_of_cells, orders
from harness import WORKERS, Figures, digest, expect, main, shared_file, timed

SQUARES = """\
{imports}

def square(x):
    return x * x

if __name__ == "__main__":
    items = range({size})
    print(list({call}))
"""
IMPORTS_AND_CALLS = {
    "serial": ("", "map(square, items)"),
    "flexiq-mp": ("import flexiq_mp as fq", f"fq.map(square, items, workers={WORKERS})"),
    "Pool": (
        "from multiprocessing import get_context",
        f"(pool := get_context('spawn').Pool({WORKERS})).map(square, items)",
    ),
    "loky": (
        "from loky import get_reusable_executor",
        f"get_reusable_executor({WORKERS}).map(square, items, chunksize=13)",
    ),
    "joblib": (
        "from joblib import Parallel, delayed",
        f"Parallel({WORKERS})(map(delayed(square), items))",
    ),
}
CONVERT = f"""\
def label(row):
    return {{**row, "label": row["name"].upper()}}

if __name__ == "__main__":
    import csv, multiprocessing, sys

    with open(sys.argv[2], newline="") as source, open("out.csv", "w", newline="") as target:
        reader = csv.DictReader(source)
        writer = csv.DictWriter(target, [*reader.fieldnames, "label"])
        writer.writeheader()
        if sys.argv[1] == "serial":
            writer.writerows(map(label, reader))
        else:
            with multiprocessing.get_context("fork").Pool({WORKERS}) as pool:
                writer.writerows(pool.imap(label, reader, 1000))
"""
# No peer has these commands. This is the least that a click program over SQLite can take.
BARE_COMMAND = "import click, sqlite3; sqlite3.connect('job.db').execute('pragma user_version')"
BARE_LISTING = """\
import click, sqlite3, sys
with sqlite3.connect("job.db") as store:
    for row in store.execute("SELECT id, kind, name, state, created_at FROM runs"):
        print(*row)
    if "prune" in sys.argv[1]:
        for table in ("spans", "parcels", "nodes", "runs"):
            store.execute(f"DELETE FROM {table}")
"""
OURS = ["-m", "flexiq_mp"]


def square_most(x):
    if x % 100 == 1:
        raise ValueError(f"cannot square {x}")
    return x * x


def python(*arguments: str | Path, exit_codes: tuple[int, ...] = (0,)) -> tuple[float, str]:
    # A pipe would also wait for the helper processes that some pools leave behind for a moment.
    output = Path("output.txt")
    with output.open("w") as stdout:
        seconds, code = timed(lambda: subprocess.call([sys.executable, *arguments], stdout=stdout))
    if code not in exit_codes:
        sys.exit(code)  # The program's own error is the last thing on stderr.
    return seconds, output.read_text()


def cold_script(tool: str, size: int) -> Figures:
    imports, call = IMPORTS_AND_CALLS[tool]
    Path("script.py").write_text(SQUARES.format(imports=imports, call=call, size=size))
    python("script.py")  # Fills the bytecode and page caches.
    seconds, output = python("script.py")
    return {"seconds": seconds, "answer": digest(output)}


def csv_command(tool: str, size: int, command: str = "csv") -> Figures:
    Path("convert.py").write_text(CONVERT)
    source = orders(size)
    if tool == "flexiq-mp":
        options = ["-o", "out.csv", "--workers", str(WORKERS)]
        seconds, _ = python(*OURS, command, "convert.py:label", source, *options)
    else:
        seconds, _ = python("convert.py", tool, source)
    return {"seconds": seconds, "answer": digest_of_cells(Path("out.csv"))}


def store_command(tool: str, size: int, words: str, prints: str, leaves: str) -> Figures:
    """Runs a command on a store with three runs: `done`, `broken` (1% failed) and `waiting`."""
    if tool != "flexiq-mp":
        return {"seconds": python("-c", BARE_COMMAND)[0]}

    import flexiq_mp as fq

    with fq.Executor("job.db", workers=WORKERS) as executor:
        executor.submit_map(abs, range(size), run_id="done")
        fq.map(square_most, range(size), executor=executor, run_id="broken", on_error="collect")
    client = fq.Client("job.db")
    client.submit_map(abs, range(size), run_id="waiting")
    exit_codes = (0, 1) if "broken" in words else (0,)
    seconds, output = python(*OURS, *words.split(), "--store", "job.db", exit_codes=exit_codes)
    expect(prints in output, f"{prints!r} in the output")
    try:
        state = client.run("waiting").status().state
    except fq.UnknownRunError:
        state = "deleted"
    expect(state == leaves, f"the waiting run to be {leaves}, not {state}")
    return {"seconds": seconds}


def many_runs(tool: str, size: int, words: str) -> Figures:
    """Runs a command that prints a line for each run, on a store with `size` finished runs."""

    def fill(folder: Path) -> None:
        import flexiq_mp as fq

        with fq.Executor(folder / "job.db", workers=WORKERS) as executor:
            for at in range(size):
                executor.submit_map(abs, [at, -at], run_id=f"night-{at}")

    shutil.copytree(shared_file(f"runs-{size}", fill), ".", dirs_exist_ok=True)
    if tool == "flexiq-mp":
        seconds, output = python(*OURS, *words.split(), "--store", "job.db")
    else:
        seconds, output = python("-c", BARE_LISTING, words)
    expect(output.count("night-") == size, f"{size} runs in the output")
    return {"seconds": seconds}


if __name__ == "__main__":
    main(globals())
