"""Checks the options of file jobs before any work starts. Each check returns the value to use."""

import io
from collections import Counter
from collections.abc import Collection, Set

from flexiq_mp.errors import OptionError


def checked_flag(option: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise OptionError(f"{option} must be True or False, not {value!r}.")
    return value


def checked_names(option: str, value: object) -> list[str]:
    is_ordered = isinstance(value, type({}.keys())) or not isinstance(value, Set)
    names = list(value) if isinstance(value, Collection) and is_ordered else []
    if isinstance(value, str) or not names or not all(isinstance(name, str) for name in names):
        raise OptionError(f"{option} must be a list of column names, not {value!r}.")
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise OptionError(f"{option} names {repeated[0]!r} more than once.")
    return names


def checked_header(option: str, value: object) -> bool | list[str]:
    return value if isinstance(value, bool) else checked_names(option, value)


def checked_delimiter(option: str, value: object) -> str:
    if value == r"\t":  # How a tab is typed on a command line.
        return "\t"
    if not isinstance(value, str) or len(value) != 1 or value in '"\r\n' or value.isalnum():
        raise OptionError(
            f"{option} must be one character other than a letter, digit, quote or line end, "
            f"not {value!r}."
        )
    return value


def checked_encoding(option: str, value: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), encoding=value or "")
    except (LookupError, TypeError, ValueError):
        raise OptionError(f"{option} must name a text encoding, not {value!r}.") from None
    return value


def checked_skip_rows(option: str, value: object) -> int:
    if type(value) is int and value >= 0:
        return value
    raise OptionError(f"{option} must be a whole number, 0 or more, not {value!r}.")
