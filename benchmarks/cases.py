"""How a suite describes its cases: who runs, on what, and which figures are held to what."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent

OURS = "flexiq-mp"
SERIAL = "serial"
BEST_PEER = "best peer"


@dataclass(frozen=True)
class Contender:
    name: str
    tool: str  # A key of `TOOLS` in scripts/tools.py, or one that the workload knows.
    settings: dict[str, Any] = field(default_factory=dict)
    scale: float = 1  # Of the case's size. Below 1, its seconds are scaled back up.
    repeats: int | None = None  # A cap, for a slow contender.
    import_from: Path | None = None  # A folder whose flexiq_mp replaces the installed one.


@dataclass(frozen=True)
class Check:
    """One contender's figure, or its quotient by another, with the targets that it has."""

    label: str
    figure: tuple[str, str]  # A contender's name, and a figure that its workload returns.
    over: tuple[str, str] | None = None
    must: float | None = None
    aim: float | None = None
    at_most: bool = False
    unit: str = "x"
    factor: float = 1
    floor: float | None = None  # Smaller figures count as this, where their quotient is noise.


@dataclass(frozen=True)
class Case:
    key: str  # Its name on the command line, unique among all suites.
    title: str
    workload: str  # "script.function", in scripts/.
    size: int
    contenders: list[Contender]  # flexiq-mp comes first.
    checks: list[Check]
    options: dict[str, Any] = field(default_factory=dict)  # For all contenders, and the serial run.
    least_size: int = 4  # What `--scale` leaves at least.


@dataclass(frozen=True)
class Suite:
    name: str
    title: str
    repeats: int
    cases: list[Case]


def contender(
    name: str, tool: str = "", *, scale: float = 1, repeats: int | None = None, **settings: Any
) -> Contender:
    return Contender(name, tool or name, settings, scale, repeats)


def ours(tool: str = OURS, **settings: Any) -> Contender:
    return contender(OURS, tool, **settings)


def speed(peer: str, must: float | None = None, aim: float | None = None) -> Check:
    """How many times as fast as `peer` we are."""
    return Check(f"speed against {peer}", (peer, "seconds"), (OURS, "seconds"), must, aim)


def efficiency(must: float, aim: float | None = None) -> Check:
    """Our speed, as a share of twice the serial speed."""
    seconds = (SERIAL, "seconds"), (OURS, "seconds")
    return Check("parallel efficiency", *seconds, must, aim, unit="%", factor=100 / 2)


def cores(must: float | None = None, aim: float | None = None) -> Check:
    """How many cores the caller can feed, for a workload that uses `harness.cores_fed`."""
    return Check("cores that the caller can feed", (OURS, "cores"), must=must, aim=aim, unit="")


def amount(label: str, name: str, figure: str, unit: str, limit: float | None = None) -> Check:
    return Check(label, (name, figure), must=limit, at_most=True, unit=unit)
