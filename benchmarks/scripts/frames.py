"""A map over pandas frames."""

from typing import Any

import pandas as pd
from harness import Figures, main
from tools import race


def with_total(frame):
    return frame.assign(total=frame["count"] * frame["price"])


def frames(tool: str, size: int, **settings: Any) -> Figures:
    def make() -> list[pd.DataFrame]:
        names = [f"item {row}" for row in range(100)]
        columns = {"name": names, "count": range(100)}
        return [pd.DataFrame({**columns, "price": index / 2}) for index in range(size)]

    def totals(results: list[pd.DataFrame]) -> list[list[float]]:
        return [frame["total"].tolist() for frame in results]

    return race(tool, with_total, make, totals, **settings)


if __name__ == "__main__":
    main(globals())
