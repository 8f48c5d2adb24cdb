"""What one calling process can feed, for machines with more cores than this one has."""

from benchmarks.cases import OURS, Case, Check, Suite, cores, ours

WORKERS = 128
BUSY = Check("share of ideal speed", (OURS, "busy"), must=95, aim=98, unit="%")

CASES = [
    Case(
        "cores-large-results",
        "200 results of 8 MB, with a store file",
        "many_cores.large_results",
        200,
        [ours()],
        [Check("for each CPU second of the caller", (OURS, "rate"), must=4000, unit=" MB")],
    ),
    Case(
        "cores-10ms",
        f"100,000 items that sleep 10 ms, on {WORKERS} workers, with a store file",
        "many_cores.sleepers",
        100_000,
        [ours(workers=WORKERS, repeats=1)],
        [cores(400, 1000), BUSY],
    ),
    Case(
        "cores-10ms-shared",
        "The same, while another run stores 50 results of 8 MB",
        "many_cores.sleepers",
        100_000,
        [ours(workers=WORKERS, large_results=50, repeats=1)],
        [BUSY],
    ),
]

SUITE = Suite("cores", "Many cores", 3, CASES)
