"""The types that calls have. `make lint` checks this with mypy, and nothing runs it."""

from collections.abc import AsyncIterator, Generator, Iterator
from typing import Any, Literal, assert_type

import flexiq_mp as fq


def half(n: int) -> float:
    return n / 2


def repeat(n: int, text: str) -> str:
    return n * text


def digits(n: int) -> Iterator[str]:
    yield from str(n)


async def fetch(n: int, unit: bytes = b"x") -> bytes:
    return n * unit


async def stream(n: int) -> AsyncIterator[int]:
    yield n


def check(on_error: Literal["raise", "collect"]) -> None:
    assert_type(fq.map(half, [1]), list[float])
    assert_type(fq.map(lambda n: n + 1, [1], workers=-1), list[int])
    assert_type(fq.map(lambda n: [n], [1]), list[list[int]])
    assert_type(fq.map(half, [1], on_error="skip"), list[float])
    assert_type(fq.map(half, [1], on_error="collect"), list[float | fq.Failure])
    assert_type(fq.map(half, [1], on_error=on_error), list[float] | list[float | fq.Failure])
    assert_type(fq.map(repeat, [1], ["a"]), list[str])
    assert_type(fq.map(repeat, [1], ["a"], on_error="collect"), list[str | fq.Failure])
    assert_type(fq.map(repeat, [1], kwargs={"text": "a"}), list[str])
    assert_type(fq.map(digits, [1]), list[list[str]])
    assert_type(fq.map(stream, [1], on_error="collect"), list[list[int] | fq.Failure])
    assert_type(fq.map(fetch, [1]), list[bytes])
    assert_type(fq.map(fetch, [1], [b"y"]), list[bytes])
    assert_type(fq.starmap(repeat, [{"n": 1, "text": "a"}]), list[str])
    assert_type(fq.starmap(fetch, [(1,)], on_error="collect"), list[bytes | fq.Failure])
    assert_type(fq.imap(half, [1], ordered=False), Generator[float, None, None])
    assert_type(fq.imap(repeat, [1], "a"), Generator[str, None, None])
    assert_type(fq.imap(fetch, [1], on_error="collect"), Generator[bytes | fq.Failure, None, None])
    assert_type(fq.map(sorted, [1], batch_size=8, on_error="collect"), list[Any])
    # Strict mypy reports these comments if the mistakes go unseen.
    fq.map(half, ["a"])  # type: ignore[arg-type]
    fq.map(half, [1], on_error="ignore")  # type: ignore[call-overload]
