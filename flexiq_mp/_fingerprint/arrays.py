"""Describes NumPy and pandas objects by their content, whatever its layout in memory.

Neither library is imported here. Whoever holds one of their objects has loaded them.
"""

import sys
from hashlib import sha256
from typing import Any

from flexiq_mp._fingerprint.graph import Shape

_CHUNK_BYTES = 1 << 18
_X87_FRACTION_BITS, _X87_BYTES = 63, 10


def array_shape(obj: Any) -> Shape | None:
    """Describe an array, a NumPy scalar, a frame, a series or an index. Others give None."""
    kind = type(obj)
    if numpy := sys.modules.get("numpy"):
        if kind in {numpy.ndarray, numpy.memmap}:
            return _array(obj)
        if issubclass(kind, numpy.generic):
            return Shape("array scalar", [kind, _array(numpy.asarray(obj))])
    if pandas := sys.modules.get("pandas"):
        if issubclass(kind, pandas.DataFrame):
            columns = [_column(column) for _, column in obj.items()]
            return Shape("frame", [obj.columns, *_labels(obj), *columns])
        if issubclass(kind, pandas.Series):
            return Shape("series", [obj.name, *_labels(obj), _column(obj)])
        if issubclass(kind, pandas.Index):
            levels = [_column(obj.get_level_values(level)) for level in range(obj.nlevels)]
            return Shape("index", [list(obj.names), getattr(obj, "freqstr", None), *levels])
    return None


def _array(array: Any) -> Shape:
    dtype = array.dtype
    if dtype.names:  # field by field, because the padding between fields is arbitrary
        fields = [(name, _array(array[name])) for name in dtype.names]
        return Shape("record array", [array.shape, *fields])
    if dtype.hasobject:
        return Shape("object array", [str(dtype), array.shape, array.ravel().tolist()])
    # Types from outside NumPy all have the code of raw bytes.
    code = dtype.name if dtype.kind == "V" else dtype.str
    return Shape("array", [code, array_digest(array), *array.shape])


def array_digest(array: Any) -> bytes:
    """Digest an array's elements in C order."""
    numpy = sys.modules["numpy"]
    digest = sha256()
    flags = ["external_loop", "buffered", "zerosize_ok"]
    length = max(1, min(array.size, _CHUNK_BYTES // max(1, array.itemsize)))
    for chunk in numpy.nditer(array, flags, order="C", buffersize=length):
        if chunk.dtype.kind == "c":
            chunk = numpy.ascontiguousarray(chunk).view(chunk.real.dtype)
        if chunk.dtype.kind == "f" and (missing := numpy.isnan(chunk)).any():
            chunk = chunk.copy()
            chunk[missing] = numpy.nan  # one NaN for its many bit patterns
        if chunk.dtype.char == "g" and numpy.finfo(chunk.dtype).nmant == _X87_FRACTION_BITS:
            chunk = chunk.copy().view("u1").reshape(-1, chunk.itemsize)
            chunk[:, _X87_BYTES:] = 0  # padding, which is arbitrary
        digest.update(chunk.tobytes())
    return digest.digest()


def _labels(table: Any) -> list[Any]:
    extras = {name: getattr(table, name, None) for name in table._metadata}
    return [type(table), table.index, table.attrs, extras]


def _column(column: Any) -> Shape:
    dtype, values = column.dtype, column.array
    if isinstance(dtype, sys.modules["numpy"].dtype):
        return _array(column.to_numpy())
    if dtype.name == "category":
        return Shape("categories", [dtype.categories, dtype.ordered, values.codes])
    if hasattr(values, "asi8"):  # times with a zone, and periods
        return Shape("times", [str(dtype), values.asi8])
    missing = sys.modules["numpy"].asarray(column.isna())
    return Shape("column", [str(dtype), missing, values[~missing].tolist()])
