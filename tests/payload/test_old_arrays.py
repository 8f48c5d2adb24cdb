"""Format 1 spelled a small array's type by C's letter, whose size is another on Windows."""

import pickle

import numpy as np
import pytest

from flexiq_mp._model.payloads import Payload
from flexiq_mp._pickling import old_arrays


class OldArray:
    def __init__(self, letter, values):
        self.letter, self.values = letter, values

    def __reduce__(self):
        return np.ndarray, (self.values.shape, self.letter, bytearray(self.values.data))


class Unloadable:
    def __reduce__(self):
        return int, ("no number",)


@pytest.fixture(autouse=True)
def as_on_windows(monkeypatch):
    monkeypatch.setattr(old_arrays, "SIZES_DIFFER", True)


@pytest.mark.parametrize("before", [[], ["l", "L"], [*map(str, range(300)), "l"], [Unloadable()]])
@pytest.mark.parametrize("as_snapshots", [False, True])
@pytest.mark.parametrize(("letter", "dtype"), [("l", "i8"), ("L", "u8"), ("l", "i4")])
def test_the_bytes_tell_the_size_of_an_element(link, before, as_snapshots, letter, dtype):
    array = np.arange(6, dtype=dtype).reshape(2, 3)
    values = [*before, OldArray(letter, array)]
    part = ([bytearray(pickle.dumps([each], 5)) for each in values],) if as_snapshots else values
    found = link.caller.unpack_all(Payload(pickle.dumps(part, 5)))[0][-1]
    assert found.dtype == dtype and np.array_equal(found, array)


def test_todays_arrays_keep_the_quick_unpickler(link):
    values = [{"l": np.arange(3), "g": np.ones(2)}, {"l": np.arange(4)}]
    assert not old_arrays.may_occur_in(link.caller.dump(values).data)
