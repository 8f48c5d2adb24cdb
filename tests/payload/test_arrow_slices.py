"""Slices of a larger Arrow buffer."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from flexiq_mp._pickling.serializer import Serializer

COUNT = 100_000
NUMBERS = pa.array(np.arange(COUNT), mask=np.arange(COUNT) % 7 == 0)
WORDS = pa.array([f"a word of some length {n}" for n in range(COUNT)])
WHOLES = {
    "array": lambda: NUMBERS,
    "string views": lambda: WORDS.cast(pa.string_view()),
    "lists": lambda: pa.ListArray.from_arrays(np.arange(COUNT + 1), WORDS),
    "structs": lambda: pa.StructArray.from_arrays([NUMBERS, WORDS], ["n", "w"]),
    "dictionary": lambda: pa.array(["a", "b"] * (COUNT // 2)).dictionary_encode(),
    "chunked": lambda: pa.chunked_array([WORDS[:5003], WORDS]),
    "batch": lambda: pa.record_batch({"n": NUMBERS, "w": WORDS}),
    "table": lambda: pa.table({"n": NUMBERS, "w": WORDS}, metadata={"unit": "m"}),
    "frame": lambda: pa.table({"n": NUMBERS, "w": WORDS}).to_pandas(types_mapper=pd.ArrowDtype),
}


@pytest.mark.parametrize("whole", WHOLES.values(), ids=WHOLES)
def test_an_arrow_slice_costs_its_own_size(whole):
    piece = whole()[5001:5101]
    payload = Serializer.caller().dump(piece)
    assert payload.size < 10_000
    assert Serializer.caller().load(payload).equals(piece)
