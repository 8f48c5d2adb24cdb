"""Writes a 64-bit DLL without code, whose one function is forwarded to another DLL's.

Usage: python forwarding_dll.py PATH FUNCTION DLL.FUNCTION
"""

import struct
import sys
from pathlib import Path

PAGE = 0x1000  # the size of the headers and of the one section, in the file and in memory


def export_section(dll: str, function: str, target: str) -> bytes:
    """An export whose address lies inside this section is read as the name of its target."""
    tables = PAGE + 40  # after the directory: of addresses, of names and of ordinals
    dll_at = tables + 10
    function_at = dll_at + len(dll) + 1
    target_at = function_at + len(function) + 1
    directory = struct.pack("<12x7I", dll_at, 1, 1, 1, tables, tables + 4, tables + 8)
    entries = struct.pack("<IIH", target_at, function_at, 0)
    return directory + entries + f"{dll}\0{function}\0{target}\0".encode()


def headers() -> bytes:
    dos = struct.pack("<2s58xI", b"MZ", 64)
    file = struct.pack("<4sHH12xHH", b"PE", 0x8664, 1, 240, 0x2022)  # x86-64, one section, a DLL
    optional = struct.pack("<H22xQII", 0x20B, 0x1_8000_0000, PAGE, PAGE)  # base and alignments
    optional += struct.pack("<H6xH6xII4xHH36xI", 6, 6, 2 * PAGE, PAGE, 3, 0x140, 16)
    directories = struct.pack("<II120x", PAGE, PAGE)  # The first is the exports.
    section = struct.pack("<8s4I12xI", b".edata", PAGE, PAGE, PAGE, PAGE, 0x4000_0040)
    return dos + file + optional + directories + section


if __name__ == "__main__":
    path = Path(sys.argv[1])
    parts = headers(), export_section(path.name, *sys.argv[2:])
    path.write_bytes(b"".join(part.ljust(PAGE, b"\0") for part in parts))
