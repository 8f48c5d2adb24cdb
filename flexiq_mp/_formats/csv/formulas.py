"""Tells text that a spreadsheet would run as a formula from numbers, phone numbers and prose."""

import re
import unicodedata

_FULL_WIDTH_SIGNS = "\uff1d\uff0b\uff0d\uff20"
_SIGNS = "=+-@" + _FULL_WIDTH_SIGNS
_CELL = r"\$?[A-Za-z]{1,3}\$?\d{1,7}\b"
_RANGE = rf"(?:{_CELL}:{_CELL}|\$?[A-Z]{{1,3}}:\$?[A-Z]{{1,3}}\b)"
_CALL_OR_LINK = re.compile(
    rf"""
      [^\W\d]\d{{0,3}} (?: \( | \s+\(\s*(?: " | \) | {_RANGE} ) )   # SUM(  LOG10(  sum (A1:A9)
    | (?: [-+@*/&^][A-Za-z][\w.]*+ | \b[A-Z]{{2,}}+ ) \s+\(\s*{_CELL}   # +abs (A1)
    | [-+@*/&^][A-Z][A-Z\d.]++ \s+\(\s*(?: [-\d] | [A-Z]++\s*\( )   # @SUM (1,2)
    | [\w'\]]![\w$']                        # [book]Sheet!A1  cmd|' /C calc'!A0
    | '\#\$?\w                              # 'file:///book.ods'#$Sheet.A1
    | \w\|\s*'                              # cmd|'
    """,
    re.VERBOSE,
)
_OPERAND = re.compile(
    rf"""
      (?P<number> (?:\d++\.?\d*+|\.\d++) (?:[eE][-+]?\d++)? )
    | (?P<reference> {_RANGE} | {_CELL} )
    | (?P<string> "[^"]*+" )
    | (?P<name> [^\W\d]\w*+ )
    """,
    re.VERBOSE,
)
# An expression in which each operand has become the first letter of its kind, and names "w".
_EXPRESSION = re.compile(r"[-+@\s(]++[nrsw](?:[\s)%]*+[-+*/^&=<>]{1,2}+[-+\s(]*+[nrsw])*[\s)%]*")
# Minus and slash are left out, since they also join the parts of phone numbers, dates and ranges.
_CALCULATION = re.compile(r"[ns][\s)%]*[+*^&=<>]")
_HANDLE = re.compile(r"@[\w./-]+")
_AFTER_SEPARATOR = re.compile(rf"[,;\t](?=([\s\0]*+[{re.escape(_SIGNS)}][^,;\t]*+))")
_NUMBER_OR_PHONE = re.compile(r"[-+][\d\s.,()%/-]*")
# A tab or line end may be inside a cell, so it ends a number only if no expression goes on.
_PLAIN_NUMBER = r"[\d. %/-]*+(?:,|\Z|(?<=[\d%])[\t\n][\s\0]*+(?![+*/^&=<>%)]))"
# A sign that may start a cell, and more than a plain number. Each search starts with a literal.
_find_minus, _find_plus, _find_at = (
    re.compile(rf'\{sign}(?<![^\s\0,;"].)(?!{_PLAIN_NUMBER})').search for sign in "-+@"
)


def may_hold_formula(line: str) -> bool:
    """Whether a line might hold a formula. This quick test rules out most lines."""
    return bool(
        "=" in line
        or "(" in line
        or "!" in line
        or "'" in line
        or ("-" in line and _find_minus(line))
        or ("+" in line and _find_plus(line))
        or ("@" in line and _find_at(line))
        or (
            not line.isascii()
            and ("\uff1d" in line or "\uff0b" in line or "\uff0d" in line or "\uff20" in line)
        )
    )


def is_formula(text: str) -> bool:
    """Whether a spreadsheet would run a cell with this text."""
    text = text.replace("\0", "").lstrip()
    if not text or text[0] not in _SIGNS or _NUMBER_OR_PHONE.fullmatch(text):
        return False
    plain = unicodedata.normalize("NFKC", text)
    if plain[0] == "=" or _CALL_OR_LINK.search(text) or _CALL_OR_LINK.search(plain):
        return True
    kinds = _OPERAND.sub(_kind_of, plain)
    if not _EXPRESSION.fullmatch(kinds) or _HANDLE.fullmatch(plain):
        return False
    return "r" in kinds or ("w" not in kinds and _CALCULATION.search(kinds) is not None)


def hides_formula(text: str) -> bool:
    """Whether a spreadsheet that splits the text at another separator would find a formula."""
    if "," not in text and ";" not in text and "\t" not in text:
        return False
    return any(map(is_formula, _AFTER_SEPARATOR.findall(text)))


def _kind_of(operand: re.Match[str]) -> str:
    return "w" if operand.lastgroup == "name" else str(operand.lastgroup)[0]
