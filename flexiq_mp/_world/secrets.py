"""Finds the values that must stay out of a store: those of the environment and of `.env`."""

from __future__ import annotations

import functools
import hashlib
import os
import re
from collections.abc import Mapping

from flexiq_mp._world.settings import current_environment

_SECRET_NAME = re.compile("KEY|TOKEN|SECRET|PASS|CREDENTIAL|AUTH|.PWD", re.IGNORECASE)
# Such a variable does not count for a rerun, since it may be rotated.
CREDENTIAL_NAME = re.compile(r"(?i)(password|secret|api_?key|_token)$")
_MIN_SECRET_LENGTH, _MIN_NAMED_SECRET_LENGTH = 12, 8
# These describe the machine, and turn up in values by chance.
_PUBLIC_NAME = re.compile(
    r"(HOSTNAME|LANG|LANGUAGE|LC_\w+|LOGNAME|OLDPWD|TERM|TZ|USER"
    r"|COMPUTERNAME|PATHEXT|PROCESSOR_\w+|SESSIONNAME|USERDOMAIN\w*|USERNAME)$"
)
_ABSOLUTE_PATH = re.compile(rb"/" if os.sep == "/" else rb"([A-Za-z]:)?[/\\]")
_DOTENV_LINE = re.compile(
    rb"""^[ \t]*(?:export[ \t]+)?(\w+)[ \t]*=[ \t]*(?:"(.*?)"|'(.*?)'|(\S+))""", re.MULTILINE
)


def mask_of(name: str, length: int) -> bytes:
    """What takes the place of a secret in a pickle."""
    return hashlib.shake_128(os.fsencode(name)).hexdigest(length)[:length].encode()


def current_secrets() -> Mapping[str, bytes]:
    """The values that may be secrets, the longest first, by names that a worker knows too."""
    dotenv = b""
    # Some libraries read that file without changing the environment. A pipe might never end.
    if os.access(".env", os.R_OK) and os.path.isfile(".env"):
        with open(".env", "rb") as file:
            dotenv = file.read()
    return _secrets_in(tuple(current_environment().items()), dotenv)


@functools.lru_cache(1)
def _secrets_in(environment: tuple[tuple[str, str], ...], dotenv: bytes) -> dict[str, bytes]:
    from urllib.parse import quote, quote_plus

    values = {name: os.fsencode(value) for name, value in environment}
    for name, *forms in _DOTENV_LINE.findall(dotenv):
        values[f"{name.decode()} in .env"] = b"".join(forms)
    found = {name: value for name, value in values.items() if _may_be_secret(name, value)}
    for name, value in list(found.items()):
        for escape in (quote, quote_plus):  # as a password is written in a URL
            if (escaped := escape(value).encode()) != value:
                found[f"{name} by {escape.__name__}"] = escaped
    return dict(sorted(found.items(), key=lambda pair: -len(pair[1])))


def has_secret_name(text: str) -> bool:
    return _SECRET_NAME.search(text) is not None


def _may_be_secret(name: str, value: bytes) -> bool:
    if has_secret_name(name):
        return len(value) >= _MIN_NAMED_SECRET_LENGTH
    is_public = _ABSOLUTE_PATH.match(value) or _PUBLIC_NAME.match(name)
    return len(value) >= _MIN_SECRET_LENGTH and not is_public
